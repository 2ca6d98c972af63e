//! One model's subfolder: its key, and the names and sizes of its entries.

use super::DiskCache;
use super::block::{Entry, Kind, VERSION};
use super::folder::{Folder, KEY_DIGITS};
use crate::cache::{Layout, PoolUse, PrefixName};
use kiln_program::op::Op;
use kiln_program::transfer::UnitLayout;
use kiln_program::{Limits, Network, PAGE_TOKENS};
use sha2::{Digest, Sha256};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

/// One model's share of a [`DiskCache`]. Clones share its totals.
#[derive(Clone, Debug)]
pub struct DiskModel {
    cache: DiskCache,
    pub(super) label: String,
    weights: [u8; 32],
    stats: Arc<Mutex<DiskStats>>,
}

/// Totals since the model was loaded.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskStats {
    /// Prompts of which a part was restored.
    pub hits: u64,
    /// Prompts of which the disk had no more than memory, or nothing that was quicker to read.
    pub misses: u64,
    /// The tokens of the pages that were read.
    pub restored_tokens: u64,
    /// From the start of each restore to its end.
    pub restore_time: Duration,
    /// Read from entries.
    pub read_bytes: u64,
    /// Written to entries.
    pub written_bytes: u64,
    /// Of recurrent state and sliding windows.
    pub written_snapshots: u64,
}

impl std::ops::Add for DiskStats {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            hits: self.hits + other.hits,
            misses: self.misses + other.misses,
            restored_tokens: self.restored_tokens + other.restored_tokens,
            restore_time: self.restore_time + other.restore_time,
            read_bytes: self.read_bytes + other.read_bytes,
            written_bytes: self.written_bytes + other.written_bytes,
            written_snapshots: self.written_snapshots + other.written_snapshots,
        }
    }
}

impl DiskModel {
    pub(super) fn new(cache: DiskCache, label: &str, weights: [u8; 32]) -> Self {
        Self { cache, label: label.into(), weights, stats: Arc::default() }
    }

    pub fn stats(&self) -> DiskStats {
        *self.totals()
    }

    pub(super) fn totals(&self) -> MutexGuard<'_, DiskStats> {
        self.stats.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) struct Shelf {
    pub model: DiskModel,
    /// A hash of all that decides an entry's bytes, beside its prefix.
    pub key: [u8; 32],
    pub path: PathBuf,
    pub units: UnitLayout,
    pub layout: Layout,
}

impl Shelf {
    pub fn new(model: DiskModel, network: &Network, limits: &Limits, units: UnitLayout) -> Self {
        let layout = Layout::new(network, limits);
        let mut hash = Sha256::new_with_prefix(model.weights);
        // A release may correct what a model computes.
        let versions = (VERSION, env!("CARGO_PKG_VERSION"));
        let shapes = (&layout.pools, &network.caches, &network.states);
        hash.update(format!("{versions:?} {units:?} {:?} {shapes:?}", limits.kv_format));
        // The length of the context can change these.
        for node in network.programs.iter().flat_map(|program| &program.nodes) {
            if let Op::StoreKv(op) = &node.op {
                hash.update(format!("{:?}", op.rope));
            }
        }
        let key: [u8; 32] = hash.finalize().into();
        let path = model.cache.0.path.join(hexadecimal(&key[..KEY_DIGITS / 2]));
        Self { model, key, path, units, layout }
    }

    pub fn folder(&self) -> &Folder {
        &self.model.cache.0
    }

    /// `None` if every layer has a window or a state.
    pub fn page(&self, name: PrefixName) -> Option<Entry> {
        let whole = self.pools().filter(|(usage, _)| *usage == PoolUse::Whole);
        let bytes = whole.map(|(_, bytes)| bytes).sum();
        (bytes > 0).then_some(Entry { name, kind: Kind::Page, bytes })
    }

    /// After so many pages. `None` if pages are enough to resume from.
    pub fn snapshot(&self, name: PrefixName, depth: usize) -> Option<Entry> {
        let windows = self.pools().filter(|(usage, _)| usage.is_window());
        let windows =
            windows.map(|(usage, bytes)| (depth - usage.first_page(depth * PAGE_TOKENS)) * bytes);
        let bytes = windows.sum::<usize>() + self.units.slot_bytes;
        (bytes > 0).then_some(Entry { name, kind: Kind::Snapshot, bytes })
    }

    pub fn path_of(&self, entry: &Entry) -> PathBuf {
        self.path.join(format!("{}.{}", hexadecimal(&entry.name.0), entry.kind.extension()))
    }

    /// Whether there is a file of the right length.
    pub fn has(&self, entry: &Entry) -> bool {
        let file = self.path_of(entry).symlink_metadata();
        file.is_ok_and(|file| file.is_file() && file.len() == entry.file_bytes())
    }

    fn pools(&self) -> impl Iterator<Item = (PoolUse, usize)> {
        self.layout.pools.iter().copied().zip(self.units.page_bytes.iter().copied())
    }
}

fn hexadecimal(bytes: &[u8]) -> String {
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.filter_map(|digit| char::from_digit(digit.into(), 16)).collect()
}
