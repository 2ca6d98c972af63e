//! Hugging Face's cache layout.
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH             a file's bytes
//!                    /snapshots/COMMIT/FILE  a link to its blob
//!                    /refs/REVISION          the commit of a branch or tag
//!                    /.no_exist/COMMIT/FILE  the commit has no such file
//! .locks/models--OWNER--NAME/HASH.lock       held while a blob is written
//! ```

use super::name::{MAIN, ModelName, is_plain};
use crate::error::AtPath;
use crate::{Result, files};
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachedModel {
    /// As a command takes it: with the revision, unless that is `main`.
    pub name: String,
    pub folder: PathBuf,
    pub bytes: u64,
}

pub(super) struct Repository {
    root: PathBuf,
    locks: PathBuf,
}

impl Repository {
    pub fn new(cache: &Path, name: &ModelName) -> Self {
        let folder = format!("models--{}", name.repository.replace('/', "--"));
        Self { root: cache.join(&folder), locks: cache.join(".locks").join(folder) }
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn blob(&self, name: &str) -> PathBuf {
        self.root.join("blobs").join(name)
    }

    /// Where the revision's files are, if any have been fetched.
    pub fn snapshot_of(&self, revision: &str) -> Option<PathBuf> {
        let commit = fs::read_to_string(self.root.join("refs").join(revision));
        let commit = commit.as_deref().map_or(revision, str::trim);
        is_plain(commit).then(|| self.snapshot(commit))
    }

    /// The revision's snapshot, if it has a config and all of its weights.
    pub fn usable_snapshot(&self, revision: &str) -> Option<PathBuf> {
        let snapshot = self.snapshot_of(revision)?;
        (snapshot.join(files::CONFIG).exists() && files::weights_in(&snapshot).is_ok())
            .then_some(snapshot)
    }

    /// Whether another tool may have fetched the weights alone.
    pub fn awaits_tokenizer(&self, snapshot: &Path) -> bool {
        let commit = snapshot.file_name().unwrap_or_default();
        !snapshot.join(files::TOKENIZER).exists() && !self.no_tokenizer(commit.as_ref()).exists()
    }

    pub fn note_no_tokenizer(&self, commit: &str) -> Result<()> {
        let marker = self.no_tokenizer(commit.as_ref());
        make_parent(&marker)?;
        fs::write(&marker, "").at(&marker)
    }

    /// Waits until no other process writes that blob. The lock ends with the file.
    pub fn lock(&self, blob: &str) -> Result<File> {
        make_parent(&self.blob(blob))?;
        let path = self.locks.join(format!("{blob}.lock"));
        make_parent(&path)?;
        let file = File::options().create(true).append(true).open(&path).at(&path)?;
        if file.try_lock().is_err() {
            tracing::info!("waiting for another download of the same file");
            file.lock().at(&path)?;
        }
        Ok(file)
    }

    pub fn link(&self, commit: &str, file: &str, blob: &str) -> Result<()> {
        let link = self.snapshot(commit).join(file);
        make_parent(&link)?;
        let _lock = self.lock(blob)?;
        let up = "../".repeat(file.matches('/').count());
        let target = Path::new(&up).join("../../blobs").join(blob);
        // Without links, another process that got here first has moved the blob into place.
        if link.read_link().is_ok_and(|known| known == target) || !self.blob(blob).exists() {
            return Ok(());
        }
        if link.symlink_metadata().is_ok() {
            fs::remove_file(&link).at(&link)?;
        }
        // Some file systems, such as exFAT on an external disk, have no links.
        symlink(target, &link).or_else(|_| fs::rename(self.blob(blob), &link)).at(&link)
    }

    pub fn set_revision(&self, revision: &str, commit: &str) -> Result<()> {
        let path = self.root.join("refs").join(revision);
        if revision == commit || fs::read_to_string(&path).is_ok_and(|known| known == commit) {
            return Ok(());
        }
        make_parent(&path)?;
        let mut builder = tempfile::Builder::new();
        let builder = builder.permissions(fs::Permissions::from_mode(0o666));
        let mut file = builder.tempfile_in(&self.root).at(&self.root)?;
        file.write_all(commit.as_bytes()).at(&path)?;
        file.persist(&path).map(drop).map_err(|failure| failure.error).at(&path)
    }

    fn no_tokenizer(&self, commit: &Path) -> PathBuf {
        self.root.join(".no_exist").join(commit).join(files::TOKENIZER)
    }
}

fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).at(parent))
}

pub(super) fn list(cache: &Path) -> Result<Vec<CachedModel>> {
    let mut models: Vec<CachedModel> = Vec::new();
    for folder in entries(cache)? {
        let Some(repository) = folder.strip_prefix("models--") else { continue };
        let Ok(mut name) = ModelName::parse(&repository.replacen("--", "/", 1)) else { continue };
        let repository = Repository::new(cache, &name);
        // A snapshot goes by the first name that leads to it, and by its commit if none does.
        let [branches, commits] =
            ["refs", "snapshots"].map(|part| entries(&repository.root.join(part)));
        for revision in [MAIN.to_string()].into_iter().chain(branches?).chain(commits?) {
            let snapshot = repository.usable_snapshot(&revision);
            let is_new = |folder: &PathBuf| models.iter().all(|model| model.folder != *folder);
            let Some(folder) = snapshot.filter(is_new) else { continue };
            let sizes =
                files::names_in(&folder)?.into_iter().map(|file| folder.join(file).metadata());
            let bytes = sizes.flatten().map(|metadata| metadata.len()).sum();
            name.revision = revision;
            models.push(CachedModel { name: name.to_string(), folder, bytes });
        }
    }
    models.sort_by_key(|model| model.name.to_lowercase());
    Ok(models)
}

fn entries(folder: &Path) -> Result<Vec<String>> {
    match fs::read_dir(folder) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        entries => {
            let names = entries.at(folder)?.flatten().map(|entry| entry.file_name().into_string());
            Ok(names.flatten().collect())
        }
    }
}
