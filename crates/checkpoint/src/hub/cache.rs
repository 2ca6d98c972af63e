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
use super::stores::{CachedModel, Store, models_in};
use super::variant::{self, Variant, files_under};
use crate::error::AtPath;
use crate::{Result, files};
use std::collections::HashSet;
use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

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

    /// The model of that revision and tag, if it has a config and all of its weights.
    pub fn usable(&self, name: &ModelName) -> Option<PathBuf> {
        variant::find(&self.snapshot_of(&name.revision)?, name.tag.as_deref())
    }

    /// Whether another tool may have fetched a checkpoint's weights alone.
    pub fn awaits_tokenizer(&self, model: &Path) -> bool {
        let place = model.strip_prefix(self.root.join("snapshots")).unwrap_or(model);
        model.is_dir()
            && !model.join(files::TOKENIZER).exists()
            && !self.no_tokenizer(place).exists()
    }

    /// `place` is a commit, and perhaps a folder in it.
    pub fn note_no_tokenizer(&self, place: &Path) -> Result<()> {
        let marker = self.no_tokenizer(place);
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

    /// Removes one of its models, but no blob that another has too. The last takes all else along.
    pub fn remove(&self, model: &Path) -> Result<()> {
        let (mut own, mut kept) = (Vec::new(), Vec::new());
        for snapshot in
            entries(&self.root.join("snapshots"))?.iter().map(|commit| self.snapshot(commit))
        {
            for (_, variant) in Variant::all(&files_under(&snapshot)) {
                let side = if variant.path(&snapshot) == model { &mut own } else { &mut kept };
                side.extend(variant.files(&snapshot).into_iter().flatten());
            }
        }
        if kept.is_empty() {
            return fs::remove_dir_all(&self.root).at(&self.root);
        }
        let (kept, blobs): (HashSet<_>, _) =
            (kept.iter().flat_map(fs::canonicalize).collect(), self.blob("").canonicalize());
        for link in own {
            let blob = link.canonicalize().ok().filter(|blob| !kept.contains(blob));
            fs::remove_file(&link).at(&link)?;
            if let Some(blob) =
                blob.filter(|blob| blobs.as_ref().is_ok_and(|blobs| blob.starts_with(blobs)))
            {
                fs::remove_file(&blob).at(&blob)?;
            }
        }
        Ok(())
    }

    fn no_tokenizer(&self, place: &Path) -> PathBuf {
        self.root.join(".no_exist").join(place).join(files::TOKENIZER)
    }
}

fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |parent| fs::create_dir_all(parent).at(parent))
}

pub(super) fn list(cache: &Path) -> Result<Vec<CachedModel>> {
    let (mut models, mut seen) = (Vec::new(), HashSet::new());
    for folder in entries(cache)? {
        let Some(repository) = folder.strip_prefix("models--") else { continue };
        let Ok(mut name) = ModelName::parse(&repository.replacen("--", "/", 1)) else { continue };
        let repository = Repository::new(cache, &name);
        // A snapshot goes by the first name that leads to it, and by its commit if none does.
        let [branches, commits] =
            ["refs", "snapshots"].map(|part| entries(&repository.root.join(part)));
        for revision in [MAIN.to_string()].into_iter().chain(branches?).chain(commits?) {
            let Some(snapshot) =
                repository.snapshot_of(&revision).filter(|snapshot| seen.insert(snapshot.clone()))
            else {
                continue;
            };
            name.revision = revision;
            models.extend(models_in(&snapshot, &name, Store::HuggingFace));
        }
    }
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
