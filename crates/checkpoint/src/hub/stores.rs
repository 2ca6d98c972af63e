//! The models that are on this machine: in Hugging Face's cache, and in other programs' stores.

use super::name::ModelName;
use super::variant::{self, Variant, files_under, paths_under};
use crate::gguf::ollama::Manifest;
use std::fmt;
use std::path::{Path, PathBuf};

const OLLAMA_REGISTRY: &str = "registry.ollama.ai/";

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CachedModel {
    /// As a command takes it: with its tag, and with the revision unless that is `main`.
    pub name: String,
    /// What [`crate::Package::open`] takes.
    pub path: PathBuf,
    pub bytes: u64,
    pub store: Store,
}

/// Whose a model's files are. Kiln changes only Hugging Face's cache.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Store {
    HuggingFace,
    LmStudio,
    Ollama,
}

impl fmt::Display for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::HuggingFace => "huggingface",
            Self::LmStudio => "lmstudio",
            Self::Ollama => "ollama",
        })
    }
}

fn total_bytes(files: impl IntoIterator<Item = PathBuf>) -> u64 {
    files.into_iter().flat_map(|file| file.metadata()).map(|metadata| metadata.len()).sum()
}

/// The whole models among the files of one repository.
pub(super) fn models_in(root: &Path, name: &ModelName, store: Store) -> Vec<CachedModel> {
    let describe = |(tag, variant): (Option<String>, Variant)| {
        let (name, bytes) =
            (ModelName { tag, ..name.clone() }.to_string(), total_bytes(variant.files(root)?));
        Some(CachedModel { name, path: variant.path(root), bytes, store })
    };
    Variant::all(&files_under(root)).into_iter().filter_map(describe).collect()
}

/// LM Studio has each repository's files in the folder `owner/name`.
pub(super) fn lm_studio(folder: &Path) -> Vec<CachedModel> {
    let names = paths_under(folder, 2).into_iter().filter_map(|path| ModelName::parse(&path).ok());
    names
        .flat_map(|name| models_in(&folder.join(&name.repository), &name, Store::LmStudio))
        .collect()
}

pub(super) fn find_in_lm_studio(folder: &Path, name: &ModelName) -> Option<PathBuf> {
    variant::find(&folder.join(&name.repository), name.tag.as_deref()).filter(|_| name.is_main())
}

/// Each is named as `ollama list` names it.
pub(super) fn ollama(store: &Path) -> Vec<CachedModel> {
    let manifests = store.join("manifests");
    let describe = |place: String| {
        let path = manifests.join(&place);
        let manifest = Manifest::read(&path).ok()??;
        let weights = manifest.blob("model").filter(|blob| blob.exists())?;
        let (name, tag) = place.rsplit_once('/')?;
        let name = name
            .strip_prefix(OLLAMA_REGISTRY)
            .map_or(name, |own| own.trim_start_matches("library/"));
        let bytes = total_bytes([weights].into_iter().chain(manifest.blob("projector")));
        Some(CachedModel { name: format!("{name}:{tag}"), path, bytes, store: Store::Ollama })
    };
    paths_under(&manifests, 4).into_iter().filter_map(describe).collect()
}
