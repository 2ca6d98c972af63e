//! The models that one repository or folder holds: often one, or else one for each quantization.

use crate::files;
use crate::gguf::names;
use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

/// A quantization's folder is at the top, and companions may lie in a folder of that.
const MAX_DEPTH: usize = 3;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Variant {
    /// A checkpoint, by what its files' names start with: nothing, or a folder and a slash.
    Checkpoint(String),
    /// By its first file.
    Gguf(String),
}

impl Variant {
    /// Each, with the tag that names it. A checkpoint at the top needs none.
    pub fn all(files: &BTreeSet<String>) -> Vec<(Option<String>, Self)> {
        let is_weights = |file: &str| file.ends_with(".safetensors") || file.ends_with(".npz");
        let folders = files.iter().filter_map(|file| file.strip_suffix(files::CONFIG));
        let folders =
            folders.filter(|start| start.is_empty() || start.find('/') == Some(start.len() - 1));
        // An embedder's dense layers look like checkpoints.
        let checkpoints = folders.filter(|start| !start.ends_with("_Dense/")).filter(|start| {
            within(files, start).iter().any(|file| is_weights(file) && !file.contains('/'))
        });
        let checkpoints = checkpoints.map(|start| {
            (start.strip_suffix('/').map(String::from), Self::Checkpoint(start.into()))
        });
        let ggufs = names::models(files);
        let ggufs = ggufs
            .iter()
            .map(|file| (Some(names::tag_for(file, &ggufs).into()), Self::Gguf(file.to_string())));
        checkpoints.chain(ggufs).collect()
    }

    /// The error says what there is instead.
    pub fn choose(files: &BTreeSet<String>, tag: Option<&str>) -> Result<Self, String> {
        let all = Self::all(files);
        let is_named = |own: &Option<String>| {
            own.as_deref().map(str::to_ascii_lowercase) == tag.map(str::to_ascii_lowercase)
        };
        if let Some((_, variant)) = all.iter().find(|(own, _)| is_named(own)) {
            return Ok(variant.clone());
        }
        if let Some(file) = names::choose(&names::models(files), tag) {
            return Ok(Self::Gguf(file.into()));
        }
        let tags =
            Vec::from_iter(all.iter().filter_map(|(tag, _)| Some(format!(":{}", tag.as_ref()?))))
                .join(", ");
        match (tag, tags.is_empty()) {
            // What it lacks is found out later, and said more exactly.
            (None, true) => Ok(Self::Checkpoint(String::new())),
            (None, false) => Err(format!("has several models; add one of {tags} to its name")),
            (Some(tag), true) => Err(format!("has no `{tag}`, nor any other tag")),
            (Some(tag), false) => Err(format!("has no `{tag}`; it has {tags}")),
        }
    }

    /// What [`crate::Package::open`] takes.
    pub fn path(&self, root: &Path) -> PathBuf {
        match self {
            Self::Checkpoint(start) if start.is_empty() => root.into(),
            Self::Checkpoint(name) | Self::Gguf(name) => root.join(name.trim_end_matches('/')),
        }
    }

    /// Its own files under `root`, if all of its weights are there.
    pub fn files(&self, root: &Path) -> Option<Vec<PathBuf>> {
        let path = self.path(root);
        let own: Vec<_> = match self {
            Self::Gguf(file) => {
                names::parts(file).into_iter().map(|part| root.join(part)).collect()
            }
            Self::Checkpoint(_) => {
                let mut own = files::names_in(&path).ok()?;
                own.retain(|file| !names::is_gguf(file));
                own.extend(
                    files::weights_in(&path).ok()?.into_iter().chain([files::CONFIG.into()]),
                );
                own.into_iter().map(|file| path.join(file)).collect()
            }
        };
        own.iter().all(|file| file.exists()).then_some(own)
    }
}

/// The files whose names have that start, without it.
pub(super) fn within(files: &BTreeSet<String>, start: &str) -> BTreeSet<String> {
    files.iter().filter_map(|file| file.strip_prefix(start)).map(String::from).collect()
}

/// The files under a folder, by their paths from it. What cannot be read is left out.
pub(super) fn files_under(root: &Path) -> BTreeSet<String> {
    paths_under(root, MAX_DEPTH).into_iter().filter(|path| root.join(path).is_file()).collect()
}

/// All that is up to so many steps below a folder, and not hidden.
pub(super) fn paths_under(root: &Path, depth: usize) -> Vec<String> {
    let entries = std::fs::read_dir(root).into_iter().flatten().flatten();
    let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
    let mut paths = Vec::new();
    for name in names.filter(|name| !name.starts_with('.')) {
        if depth > 1 {
            paths.extend(
                paths_under(&root.join(&name), depth - 1)
                    .iter()
                    .map(|below| format!("{name}/{below}")),
            );
        }
        paths.push(name);
    }
    paths.sort();
    paths
}

/// The model under `root` that a tag names, if it is whole.
pub(super) fn find(root: &Path, tag: Option<&str>) -> Option<PathBuf> {
    let variant = Variant::choose(&files_under(root), tag).ok()?;
    variant.files(root).map(|_| variant.path(root))
}
