//! The folder that all models and servers share, and the limits on what goes into it.
//!
//! It has a subfolder for each model's key, with a label and the entries. A file's time of change
//! is its last use.

use super::DiskModel;
use std::collections::{BTreeMap, BinaryHeap};
use std::fmt::Display;
use std::fs::{self, DirEntry};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant, SystemTime};

pub(super) const LABEL_FILE: &str = "model";
pub(super) const PARTIAL_SUFFIX: &str = ".partial";

/// The hexadecimal digits in the name of a model's subfolder.
pub(super) const KEY_DIGITS: usize = 32;

/// The most files that one look through the folder lists for removal, which bounds its memory.
const OLDEST_LISTED: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DiskLimits {
    /// For all models together.
    pub bytes: u64,
    /// So much of the disk stays free.
    pub free_bytes: u64,
    /// What one process may write in an hour.
    pub hourly_bytes: u64,
    /// A conversation that is quiet for this long has its latest state written.
    pub idle: Duration,
}

impl Default for DiskLimits {
    fn default() -> Self {
        const GB: u64 = 1_000_000_000;
        let idle = Duration::from_secs(60);
        Self { bytes: 20 * GB, free_bytes: 10 * GB, hourly_bytes: 20 * GB, idle }
    }
}

/// Clones share it. Nothing touches the disk until an engine uses it.
#[derive(Clone, Debug)]
pub struct DiskCache(pub(super) Arc<Folder>);

/// What the folder holds for one model, under any of its keys.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskUsage {
    /// The name that it was first loaded by.
    pub model: String,
    /// Rounded up to the disk's blocks.
    pub bytes: u64,
    /// Of 16 tokens each.
    pub pages: u64,
    /// Of recurrent state and sliding windows.
    pub snapshots: u64,
}

#[derive(Debug)]
pub(super) struct Folder {
    pub path: PathBuf,
    pub limits: DiskLimits,
    account: Mutex<Account>,
    has_warned: AtomicBool,
}

#[derive(Debug)]
struct Account {
    /// What may be written before the folder is measured again, since others write to it too.
    unmeasured_room: u64,
    /// What is left of the hourly budget, which fills evenly, and when that was.
    allowance: f64,
    allowed_at: Instant,
}

impl DiskCache {
    pub fn new(path: PathBuf, limits: DiskLimits) -> Self {
        let allowance = limits.hourly_bytes as f64;
        let account = Account { unmeasured_room: 0, allowance, allowed_at: Instant::now() }.into();
        Self(Arc::new(Folder { path, limits, account, has_warned: false.into() }))
    }

    /// The share of one model. `weights` must change whenever anything does that they compute.
    pub fn model(&self, label: &str, weights: [u8; 32]) -> DiskModel {
        DiskModel::new(self.clone(), label, weights)
    }

    pub fn usage(&self) -> io::Result<Vec<DiskUsage>> {
        let mut models = BTreeMap::<String, DiskUsage>::new();
        for subfolder in self.0.subfolders()? {
            let label = fs::read_to_string(subfolder.join(LABEL_FILE));
            let model = label.unwrap_or_else(|_| "unknown".into());
            let usage =
                models.entry(model.clone()).or_insert(DiskUsage { model, ..<_>::default() });
            for File { path, bytes, .. } in files(&subfolder) {
                usage.bytes += bytes;
                usage.pages += u64::from(path.extension().is_some_and(|it| it == "page"));
                usage.snapshots += u64::from(path.extension().is_some_and(|it| it == "snapshot"));
            }
        }
        Ok(models.into_values().filter(|usage| usage.bytes > 0).collect())
    }

    /// Removes every entry, and returns their bytes. Servers that are running only miss them.
    pub fn clear(&self) -> io::Result<u64> {
        let mut freed = 0;
        for subfolder in self.0.subfolders()? {
            for File { path, bytes, .. } in files(&subfolder) {
                freed += remove(&path).map(|()| bytes)?;
            }
            remove(&subfolder.join(LABEL_FILE))?;
            // It stays if it holds anything else.
            fs::remove_dir(&subfolder).ok();
        }
        Ok(freed)
    }
}

impl Folder {
    /// The first fault is a warning. Those after it would only repeat that the cache misses.
    pub fn report(&self, fault: impl Display) {
        let path = self.path.display();
        if self.has_warned.swap(true, Ordering::Relaxed) {
            tracing::debug!("the disk cache in {path}: {fault}");
        } else {
            tracing::warn!("the disk cache in {path}: {fault}; what it misses is computed");
        }
    }

    /// What is left after making room. One save fits into it, so that it never evicts its own start.
    pub fn lasting_bytes(&self) -> u64 {
        self.limits.bytes - self.limits.bytes / 8
    }

    /// Charges a new file to the budget, and removes the least recently used to make room for it.
    pub fn admit(&self, file_bytes: u64) -> io::Result<()> {
        let DiskLimits { bytes: limit, free_bytes, hourly_bytes, .. } = self.limits;
        let (bytes, hourly) = (on_disk(file_bytes), hourly_bytes as f64);
        let mut account = self.account.lock().unwrap_or_else(PoisonError::into_inner);
        let since = std::mem::replace(&mut account.allowed_at, Instant::now()).elapsed();
        account.allowance = hourly.min(account.allowance + hourly * since.as_secs_f64() / 3600.0);
        if account.allowance < bytes as f64 {
            return Err(io::Error::other("this hour's budget for writing is spent"));
        }
        let shortfall = || -> io::Result<u64> {
            let disk = rustix::fs::statvfs(&self.path)?;
            Ok(free_bytes.saturating_add(bytes).saturating_sub(disk.f_bavail * disk.f_frsize))
        };
        if account.unmeasured_room < bytes || shortfall()? > 0 {
            // Four servers can each fill their room before any of them measures.
            let room = limit / 32;
            let most = self.lasting_bytes().min(limit.saturating_sub(bytes));
            let missing = shortfall()?;
            self.shrink(most, if missing > 0 { missing + room } else { 0 })?;
            account.unmeasured_room = room;
        }
        if shortfall()? > 0 {
            let free = free_bytes as f64 / 1e9;
            return Err(io::Error::other(format!("writing would leave under {free:.0} GB free")));
        }
        account.unmeasured_room = account.unmeasured_room.saturating_sub(bytes);
        account.allowance -= bytes as f64;
        Ok(())
    }

    /// Removes the oldest files until at most `most` bytes are left, and `owed` bytes have gone.
    fn shrink(&self, most: u64, mut owed: u64) -> io::Result<()> {
        loop {
            let (mut total, mut oldest) = (0, BinaryHeap::new());
            for file in self.subfolders()?.iter().flat_map(|subfolder| files(subfolder)) {
                total += file.bytes;
                oldest.push(file);
                if oldest.len() > OLDEST_LISTED {
                    oldest.pop();
                }
            }
            for File { path, bytes, .. } in oldest.into_sorted_vec() {
                if total <= most && owed == 0 {
                    return Ok(());
                }
                remove(&path)?;
                (total, owed) = (total - bytes, owed.saturating_sub(bytes));
            }
            if total == 0 {
                return Ok(());
            }
        }
    }

    fn subfolders(&self) -> io::Result<Vec<PathBuf>> {
        let is_ours = |entry: &DirEntry| {
            let name = entry.file_name().into_encoded_bytes();
            name.len() == KEY_DIGITS && name.iter().all(u8::is_ascii_hexdigit)
        };
        match fs::read_dir(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Vec::new()),
            entries => Ok(entries?.flatten().filter(is_ours).map(|entry| entry.path()).collect()),
        }
    }
}

#[derive(PartialEq, Eq, PartialOrd, Ord)]
struct File {
    used: SystemTime,
    path: PathBuf,
    bytes: u64,
}

/// The entries, and what writers have left unfinished. Others may be removing them meanwhile.
fn files(subfolder: &Path) -> impl Iterator<Item = File> + use<> {
    fs::read_dir(subfolder).into_iter().flatten().flatten().filter_map(|entry| {
        let (name, metadata) = (entry.file_name().into_string().ok()?, entry.metadata().ok()?);
        let is_ours = [".page", ".snapshot", PARTIAL_SUFFIX].iter().any(|end| name.ends_with(end));
        let (used, bytes) = (metadata.modified().ok()?, on_disk(metadata.len()));
        (is_ours && metadata.is_file()).then(|| File { used, path: entry.path(), bytes })
    })
}

pub(super) fn on_disk(file_bytes: u64) -> u64 {
    file_bytes.max(1).next_multiple_of(4096)
}

fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
