//! Finds a model by name, in a cache that Hugging Face's own tools share, or on the hub.

mod cache;
mod client;
mod download;
mod name;
mod update;

use crate::{Config, Progress, Result, files};
use cache::Repository;
use name::ModelName;
use std::path::{Path, PathBuf};
use std::time::Duration;
use update::Update;

pub use cache::CachedModel;

/// Where models come from, and where they are kept.
#[derive(Clone)]
pub struct Hub {
    pub cache: PathBuf,
    pub endpoint: String,
    pub token: Option<String>,
    pub offline: bool,
    /// The longest silence on a connection.
    pub timeout: Duration,
    /// Sees a model's config before its weights are downloaded, and may refuse it.
    pub screen: fn(&Config) -> Result<()>,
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
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()),
            token: token
                .map(|token| token.trim().into())
                .filter(|token: &String| !token.is_empty()),
            offline: variable("HF_HUB_OFFLINE")
                .or(variable("TRANSFORMERS_OFFLINE"))
                .is_some_and(is_on),
            timeout: Duration::from_secs(seconds.filter(|&s| s > 0).unwrap_or(30).into()),
            screen: |_| Ok(()),
        }
    }

    /// The folder of a model that is given as a folder or as `owner/name[@revision]`. A model that
    /// is already in the cache needs no network.
    pub fn resolve(&self, model: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        if Path::new(model).exists() {
            return Ok(model.into());
        }
        let name = ModelName::parse(model)?;
        let repository = Repository::new(&self.cache, &name);
        match repository.usable_snapshot(&name.revision) {
            Some(snapshot) if !repository.awaits_tokenizer(&snapshot) => Ok(snapshot),
            _ => self.pull(model, progress),
        }
    }

    /// As [`Hub::resolve`], but asks the hub whether there is a newer revision.
    pub fn pull(&self, model: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        if Path::new(model).exists() {
            return Ok(model.into());
        }
        let name = ModelName::parse(model)?;
        let cached = Repository::new(&self.cache, &name).usable_snapshot(&name.revision);
        match (Update::begin(self, &name), cached) {
            (Ok(mut update), _) => {
                let weights = update.choose_weights(self.screen)?;
                update.finish(&weights, progress)
            }
            (Err(_), Some(snapshot)) if self.offline => Ok(snapshot),
            (Err(error), Some(snapshot)) => {
                tracing::warn!("{error}; using the copy on disk");
                Ok(snapshot)
            }
            (Err(error), None) => Err(error),
        }
    }

    /// A folder with a hub model's tokenizer and its other small files, but perhaps no weights.
    pub fn resolve_tokenizer(&self, model: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        let name = ModelName::parse(model)?;
        let repository = Repository::new(&self.cache, &name);
        let cached = repository.snapshot_of(&name.revision);
        match cached.filter(|snapshot| snapshot.join(files::TOKENIZER).exists()) {
            Some(snapshot) => Ok(snapshot),
            None => Update::begin(self, &name)?.finish(&[], progress),
        }
    }

    /// The complete models in the cache, by name.
    pub fn list(&self) -> Result<Vec<CachedModel>> {
        cache::list(&self.cache)
    }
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
        assert_eq!((plain.token.as_deref(), plain.offline), (Some("saved"), false));

        variables
            .splice(0..0, [("HF_HUB_CACHE", "/c"), ("HF_TOKEN", "t"), ("HF_HUB_OFFLINE", "ON")]);
        let overridden = hub(&variables);
        assert_eq!(overridden.cache, Path::new("/c"));
        assert_eq!((overridden.token.as_deref(), overridden.offline), (Some("t"), true));
    }
}
