//! The prefix cache's folder, and what tells one model's entries from another's.

use crate::{DiskUsage, LoadError};
use kiln_checkpoint::Package;
use kiln_engine::{DiskLimits, DiskModel};
use sha2::{Digest, Sha256};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

/// A folder in which prefix caches outlast their models. Models and processes can share one, and
/// clones share a budget for writing. Whatever goes wrong with it only means that more is computed.
///
/// A model writes the last of it when it is dropped or shut down.
#[derive(Clone, Debug)]
pub struct DiskCache(kiln_engine::DiskCache);

impl DiskCache {
    /// It holds at most so many bytes, by default 20 GB, and leaves 10 GB of the disk free.
    pub fn new(folder: impl Into<PathBuf>, most_bytes: Option<u64>) -> Self {
        let mut limits = DiskLimits::default();
        limits.bytes = most_bytes.unwrap_or(limits.bytes);
        limits.hourly_bytes = limits.hourly_bytes.max(limits.bytes);
        Self(kiln_engine::DiskCache::new(folder.into(), limits))
    }

    /// What it holds for each model.
    pub fn usage(&self) -> io::Result<Vec<DiskUsage>> {
        self.0.usage()
    }

    /// Removes every entry, and returns their bytes.
    pub fn clear(&self) -> io::Result<u64> {
        self.0.clear()
    }
}

/// A model's share of a disk cache, and the state of its files that the share is keyed by.
pub(crate) struct Keyed {
    pub share: DiskModel,
    /// Each package's path and fingerprint.
    sources: Vec<(PathBuf, [u8; 32])>,
}

impl Keyed {
    /// `packages` have the weights that decide what its pages hold.
    pub fn new(cache: Option<&DiskCache>, name: &str, packages: &[&Package]) -> Option<Self> {
        let (cache, paths) = (cache?, packages.iter().map(|package| package.path()));
        let sources: Vec<_> = paths.map(|path| (path.to_owned(), fingerprint(path))).collect();
        let join =
            |left, right| Sha256::new_with_prefix(left).chain_update(right).finalize().into();
        let key = sources.iter().map(|&(_, fingerprint)| fingerprint).reduce(join)?;
        Some(Self { share: cache.0.model(name, key), sources })
    }

    /// Once the weights are read. Otherwise new weights could write under the key of the old.
    pub fn check_unchanged(&self) -> Result<(), LoadError> {
        let changed = self.sources.iter().find(|(path, known)| fingerprint(path) != *known);
        let Some(path) = changed.map(|(path, _)| path.display()) else { return Ok(()) };
        Err(LoadError::unreadable(format!("{path} changed while it was read; load it again")))
    }
}

/// Hashing the weights would double the time of a load. The system sets a file's time of change at
/// every write, and no program can set it back.
fn fingerprint(package: &Path) -> [u8; 32] {
    let within =
        |folder: &Path| folder.read_dir().into_iter().flatten().flatten().map(|it| it.path());
    let mut files: Vec<PathBuf> = if package.is_dir() {
        within(package).flat_map(|path| within(&path).chain([path])).collect()
    } else {
        // Its other parts, and its projector, lie beside it.
        let folder =
            package.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        within(folder).filter(|path| path.extension() == package.extension()).collect()
    };
    let is_read = |kind: &std::ffi::OsStr| {
        ["safetensors", "gguf", "npz", "json"].iter().any(|it| kind.eq_ignore_ascii_case(it))
    };
    files.retain(|path| path.extension().is_some_and(is_read));
    files.sort();
    let mut hash = Sha256::new();
    // The first tells apart models that share a folder.
    for path in package.is_file().then(|| package.to_owned()).into_iter().chain(files) {
        let state = path.metadata().ok().map(|it| {
            (it.ino(), it.len(), it.mtime(), it.mtime_nsec(), it.ctime(), it.ctime_nsec())
        });
        hash.update(format!("{:?} {state:?}\n", path.file_name()));
    }
    hash.finalize().into()
}
