//! Finds a model by name: in a cache that Hugging Face's own tools share, in LM Studio's or
//! Ollama's store, or on the hub.

mod cache;
mod client;
mod download;
mod name;
mod stores;
mod update;
mod variant;

use crate::{Config, Error, Package, Progress, Result, files};
use cache::Repository;
use name::ModelName;
use std::collections::HashSet;
use std::path::{Path, PathBuf};
use std::time::Duration;
use update::Update;

pub use client::Connection;
pub use stores::{CachedModel, Store};
pub use update::Screen;

const PIECE_BYTES: u64 = 8 << 20;
/// How alike a name must be to be suggested, from 0 to 1.
const NEAR_MISS: f64 = 0.8;

/// Where models come from, and where they are kept.
#[derive(Clone)]
pub struct Hub {
    pub cache: PathBuf,
    /// The folders in which LM Studio may keep models.
    pub lm_studio: Vec<PathBuf>,
    pub ollama: PathBuf,
    pub connection: Connection,
    pub offline: bool,
    pub screen: Screen,
}

impl Hub {
    /// Follows the environment variables of `huggingface_hub`.
    pub fn from_env() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    fn from_variables(lookup: impl Fn(&str) -> Option<String>) -> Self {
        let variable = |name| lookup(name).filter(|value| !value.trim().is_empty());
        let user_home = std::env::home_dir().unwrap_or_default();
        let path = |name| {
            let path = PathBuf::from(variable(name)?);
            Some(path.strip_prefix("~").map_or(path.clone(), |rest| user_home.join(rest)))
        };
        let caches = path("XDG_CACHE_HOME").unwrap_or(user_home.join(".cache"));
        let home = path("HF_HOME").unwrap_or(caches.join("huggingface"));
        let saved_token =
            || std::fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or(home.join("token"))).ok();
        let token =
            variable("HF_TOKEN").or(variable("HUGGING_FACE_HUB_TOKEN")).or_else(saved_token);
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&&*value.to_lowercase());
        let seconds = variable("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|text| text.parse::<u32>().ok());
        Self {
            cache: path("HF_HUB_CACHE")
                .or(path("HUGGINGFACE_HUB_CACHE"))
                .unwrap_or(home.join("hub")),
            lm_studio: lm_studio_folders(&user_home),
            ollama: path("OLLAMA_MODELS").unwrap_or(user_home.join(".ollama/models")),
            connection: Connection {
                endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
                token: token
                    .map(|token| token.trim().into())
                    .filter(|token: &String| !token.is_empty()),
                timeout: Duration::from_secs(seconds.filter(|&s| s > 0).unwrap_or(30).into()),
                piece_bytes: PIECE_BYTES,
            },
            offline: variable("HF_HUB_OFFLINE")
                .or(variable("TRANSFORMERS_OFFLINE"))
                .is_some_and(is_on),
            screen: |_| Ok(()),
        }
    }

    /// Where a model is on this machine, with no network. It is given as a path, as
    /// `owner/name[:TAG][@revision]`, as Ollama names it, or by its name without the owner.
    pub fn find(&self, model: &str) -> Result<Option<PathBuf>> {
        if Path::new(model).exists() {
            return Ok(Some(model.into()));
        }
        let in_ollama = || {
            let names = [model.into(), format!("{model}:latest")];
            let is_named =
                |own: &CachedModel| names.iter().any(|name| own.name.eq_ignore_ascii_case(name));
            stores::ollama(&self.ollama).into_iter().find(is_named).map(|own| own.path)
        };
        let name = match ModelName::parse(model) {
            Ok(name) => name,
            Err(error) => {
                return in_ollama().map_or_else(|| self.find_short(model, error), Ok).map(Some);
            }
        };
        let repository = Repository::new(&self.cache, &name);
        let cached = repository.usable(&name).filter(|path| !repository.awaits_tokenizer(path));
        let in_lm_studio =
            || self.lm_studio.iter().find_map(|folder| stores::find_in_lm_studio(folder, &name));
        Ok(cached.or_else(in_lm_studio).or_else(in_ollama))
    }

    /// The one model on disk that has this name after its owner's, perhaps with a tag more.
    fn find_short(&self, model: &str, unknown: Error) -> Result<PathBuf> {
        let (models, wanted) = (self.list()?, model.to_lowercase());
        let short = |own: &CachedModel| {
            own.name.split_once('/').map_or(&*own.name, |parts| parts.1).to_lowercase()
        };
        let untagged =
            |own: &CachedModel| short(own).split([':', '@']).next().unwrap_or_default().to_owned();
        let mut fitting: Vec<_> = models.iter().filter(|own| short(own) == wanted).collect();
        if fitting.is_empty() {
            fitting.extend(models.iter().filter(|own| untagged(own) == wanted));
        }
        let likeness = |own: &CachedModel| {
            let like = |name: String| strsim::normalized_damerau_levenshtein(&name, &wanted);
            like(short(own)).max(like(untagged(own)))
        };
        let nearest = models.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
        let problem = match (&fitting[..], nearest.filter(|own| likeness(own) >= NEAR_MISS)) {
            ([only], _) => return Ok(only.path.clone()),
            ([], None) => return Err(unknown),
            ([], Some(near)) => {
                format!("no model on disk has that name; did you mean {}?", near.name)
            }
            _ => format!(
                "it could be any of {}",
                Vec::from_iter(fitting.iter().map(|own| &*own.name)).join(", ")
            ),
        };
        Err(Error::Hub { model: model.into(), problem })
    }

    /// As [`Hub::find`], but downloads what is not here.
    pub fn resolve(&self, model: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        self.find(model)?.map_or_else(|| self.pull(model, progress), Ok)
    }

    /// Opens a model if it is here. Otherwise this is its outline from the hub, which has every
    /// tensor's size and none of its numbers, and no weights are downloaded.
    pub fn describe(&self, model: &str) -> Result<Package> {
        match self.find(model)? {
            Some(path) => Package::open(&path),
            None => Ok(self.begin(&ModelName::parse(model)?)?.choose(self.screen)?.outline),
        }
    }

    /// As [`Hub::resolve`], but asks the hub for a newer revision, and mends damaged files.
    pub fn pull(&self, model: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        let name = match ModelName::parse(model) {
            Ok(name) if !Path::new(model).exists() => name,
            _ => return self.resolve(model, progress),
        };
        match (self.begin(&name), Repository::new(&self.cache, &name).usable(&name)) {
            (Ok(update), _) => update.finish(&update.choose(self.screen)?, progress),
            (Err(_), Some(cached)) if self.offline => Ok(cached),
            (Err(error), Some(cached)) => {
                tracing::warn!("{error}; using the copy on disk");
                Ok(cached)
            }
            (Err(error), None) => Err(error),
        }
    }

    /// A folder with a hub model's tokenizer and its other small files, but perhaps no weights.
    pub fn resolve_tokenizer(&self, model: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        let name = ModelName::parse(model)?;
        let cached = Repository::new(&self.cache, &name).snapshot_of(&name.revision);
        match cached.filter(|snapshot| snapshot.join(files::TOKENIZER).exists()) {
            Some(snapshot) => Ok(snapshot),
            None => self.begin(&name)?.finish_without_weights(progress),
        }
    }

    /// The complete models on this machine, by name. Of two with one name, [`Hub::find`] would
    /// take only the first, so the second is left out.
    pub fn list(&self) -> Result<Vec<CachedModel>> {
        let (mut models, mut names) = (cache::list(&self.cache)?, HashSet::new());
        models.extend(self.lm_studio.iter().flat_map(|folder| stores::lm_studio(folder)));
        models.extend(stores::ollama(&self.ollama));
        models.retain(|model| names.insert(model.name.clone()));
        models.sort_by_key(|model| model.name.to_lowercase());
        Ok(models)
    }

    /// Deletes one of [`Hub::list`]'s models from Hugging Face's cache.
    pub fn remove(&self, model: &CachedModel) -> Result<()> {
        if model.store != Store::HuggingFace {
            let problem = format!("belongs to {}; remove it there", model.store);
            return Err(Error::file(&model.path, problem));
        }
        Repository::new(&self.cache, &ModelName::parse(&model.name)?).remove(&model.path)
    }

    fn begin<'a>(&'a self, name: &'a ModelName) -> Result<Update<'a>> {
        if self.offline {
            let cache = self.cache.display();
            return Err(
                name.error(format!("it is not wholly in {cache}, and HF_HUB_OFFLINE is set"))
            );
        }
        Update::begin(&self.connection, &self.cache, name)
    }
}

/// The one that its settings name, its usual one, and its former one.
fn lm_studio_folders(home: &Path) -> Vec<PathBuf> {
    let settings = Config::read(&home.join(".lmstudio/settings.json"));
    let chosen = settings.and_then(|settings| settings.get::<String>("downloadsFolder"));
    let usual = [".lmstudio/models", ".cache/lm-studio/models"].map(|folder| home.join(folder));
    chosen.into_iter().map(PathBuf::from).chain(usual).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hub(variables: &[(&str, &str)]) -> Hub {
        let lookup = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_string());
        Hub::from_variables(lookup)
    }

    #[test]
    fn variables_rank_as_in_huggingface_hub() {
        let home = tempfile::tempdir().unwrap();
        std::fs::write(home.path().join("token"), "saved\n").unwrap();
        let mut variables =
            vec![("HF_HOME", home.path().to_str().unwrap()), ("HF_HUB_OFFLINE", "0")];
        let plain = hub(&variables);
        assert_eq!(plain.cache, home.path().join("hub"));
        assert_eq!((plain.connection.token.as_deref(), plain.offline), (Some("saved"), false));

        variables
            .splice(0..0, [("HF_HUB_CACHE", "/c"), ("HF_TOKEN", "t"), ("HF_HUB_OFFLINE", "ON")]);
        let overridden = hub(&variables);
        assert_eq!(overridden.cache, Path::new("/c"));
        assert_eq!((overridden.connection.token.as_deref(), overridden.offline), (Some("t"), true));
    }
}
