//! A tier on disk under the prefix cache. Whatever goes wrong with it is a miss.
//!
//! An entry is a page or a snapshot, in a file that is named for its prefix. The files are the only
//! record, so servers that share a folder need no lock. Threads do all reading and writing. The
//! engine's thread copies between their few buffers and the backend, between steps.

mod block;
mod folder;
mod reader;
mod restore;
mod save;
mod shelf;
mod writer;

pub use folder::{DiskCache, DiskLimits, DiskUsage};
pub(crate) use restore::Outcome;
pub use shelf::{DiskModel, DiskStats};

use crate::StartError;
use crate::cache::{Cache, Layout};
use block::BLOCK_BYTES;
use kiln_program::transfer::STAGING_BUFFERS;
use kiln_program::{Backend, Limits, Network, PAGE_TOKENS, Result};
use restore::{READ_BUFFERS, Restorer};
use save::Saver;
use shelf::Shelf;
use std::sync::Arc;
use std::time::{Duration, Instant};

/// A shorter prompt is computed sooner than it is found.
const FEWEST_PAGES: usize = 4;

/// How often an idle engine looks whether a thread is done.
const POLL: Duration = Duration::from_millis(1);

/// How long an engine that stops goes on writing.
const FLUSH_TIME: Duration = Duration::from_secs(30);

pub(crate) struct DiskTier {
    pub saver: Saver,
    pub restorer: Restorer,
}

impl DiskTier {
    /// `None` if the cache holds nothing that lasts, or the backend cannot give it out.
    pub fn open(
        model: DiskModel,
        backend: &mut dyn Backend,
        network: &Network,
        limits: &Limits,
        cache: &Cache,
    ) -> Result<Option<Self>, StartError> {
        let lasts = cache.shares_prefixes() && cache.sources.total() == 0;
        let Some(transfers) = backend.transfers().filter(|_| lasts) else { return Ok(None) };
        let buffer_bytes = buffer_bytes(network);
        transfers.open(buffer_bytes).map_err(StartError::Transfers)?;
        let shelf = Arc::new(Shelf::new(model, network, limits, transfers.layout()));
        Ok(Some(Self {
            saver: Saver::start(shelf.clone(), buffer_bytes, limits)?,
            restorer: Restorer::start(shelf, buffer_bytes)?,
        }))
    }

    /// The memory that a tier takes, with the backend's share.
    pub fn host_bytes(network: &Network, limits: &Limits) -> usize {
        /// A page's name and units, in the lists of a lookup and a restore.
        const PAGE_RECORD_BYTES: usize = 160;
        if Layout::new(network, limits).reads_a_source() {
            return 0;
        }
        (READ_BUFFERS + 1 + STAGING_BUFFERS) * buffer_bytes(network)
            + Saver::host_bytes(limits)
            + limits.sequences * limits.context.div_ceil(PAGE_TOKENS) * PAGE_RECORD_BYTES
    }

    /// When it next has something to do.
    pub fn next_turn(&self) -> Option<Instant> {
        let reading = self.restorer.is_reading().then(|| Instant::now() + POLL / 10);
        reading.into_iter().chain(self.saver.next_turn()).min()
    }

    /// Writes what was waiting for its conversation to go idle.
    pub fn flush(&mut self, cache: &Cache, backend: &mut dyn Backend) -> Result<()> {
        let Some(transfers) = backend.transfers() else { return Ok(()) };
        self.saver.flush(cache, transfers, Instant::now() + FLUSH_TIME)
    }
}

/// A few pages: enough to stream well, and in proportion to a small model's memory.
fn buffer_bytes(network: &Network) -> usize {
    let numbers: usize = network.caches.iter().map(|cache| 2 * cache.heads * cache.key_width).sum();
    let page_bytes = PAGE_TOKENS * numbers * size_of::<u16>();
    (4 * page_bytes).next_multiple_of(BLOCK_BYTES).clamp(BLOCK_BYTES, 16 * BLOCK_BYTES)
}
