//! A folder that appears whole or not at all.

use crate::error::AtPath;
use crate::{Error, Result};
use std::fs::{self, File};
use std::path::{Path, PathBuf};

/// A hidden folder beside the target, removed unless it is published. One that a killed process
/// left behind is emptied by the next attempt.
pub(super) struct Staging {
    pub folder: PathBuf,
    target: PathBuf,
    published: bool,
    _lock: File,
}

impl Staging {
    pub fn begin(target: &Path) -> Result<Self> {
        expect_free(target)?;
        let name =
            target.file_name().ok_or_else(|| Error::file(target, "cannot name a new folder"))?;
        let folder = target.with_file_name(format!(".{}.partial", name.display()));
        fs::create_dir_all(&folder).at(target)?;
        let lock = File::open(&folder).at(&folder)?;
        if let Err(fs::TryLockError::WouldBlock) = lock.try_lock() {
            return Err(Error::file(target, "is being written by another process"));
        }
        for stale in fs::read_dir(&folder).at(&folder)?.flatten() {
            let path = stale.path();
            let is_folder = stale.file_type().at(&path)?.is_dir();
            if is_folder { fs::remove_dir_all(&path) } else { fs::remove_file(&path) }.at(&path)?;
        }
        Ok(Self { folder, target: target.into(), published: false, _lock: lock })
    }

    pub fn publish(mut self) -> Result<()> {
        expect_free(&self.target)?;
        fs::rename(&self.folder, &self.target).at(&self.target)?;
        self.published = true;
        Ok(())
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        if !self.published
            && let Err(cause) = fs::remove_dir_all(&self.folder)
        {
            tracing::warn!("cannot remove {}: {cause}", self.folder.display());
        }
    }
}

fn expect_free(target: &Path) -> Result<()> {
    match target.symlink_metadata() {
        Ok(_) => {
            Err(Error::file(target, "already exists; choose another name, or remove it first"))
        }
        Err(_) => Ok(()),
    }
}
