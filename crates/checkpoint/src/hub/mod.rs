//! Finds a model by name, in a cache that Hugging Face's own tools share, or on the hub.

mod cache;
mod client;
mod download;
mod name;

use crate::{Config, Error, Progress, Result, files};
use cache::Repository;
use client::Client;
use name::ModelName;
use std::path::{Path, PathBuf};
use std::time::Duration;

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
        let repository = Repository::new(&self.cache, &name);
        let cached = repository.usable_snapshot(&name.revision);
        if self.offline {
            let cache = self.cache.display();
            let problem =
                format!("it is not in {cache}, or only partly, and HF_HUB_OFFLINE is set");
            return cached.ok_or_else(|| name.error(problem));
        }
        let client = Client::new(self, &name);
        match (client.listing(), cached) {
            (Ok(listing), _) => self.download(&client, &repository, &listing, progress),
            (Err(error), Some(snapshot)) => {
                tracing::warn!("{error}; using the copy on disk");
                Ok(snapshot)
            }
            (Err(error), None) => Err(error),
        }
    }

    /// The complete models in the cache, by name.
    pub fn list(&self) -> Result<Vec<CachedModel>> {
        cache::list(&self.cache)
    }

    fn download(
        &self,
        client: &Client,
        repository: &Repository,
        listing: &client::Listing,
        progress: &dyn Fn(Progress),
    ) -> Result<PathBuf> {
        let (names, commit) = (&listing.files, &listing.commit);
        let snapshot = repository.snapshot(commit);
        let lacks = |problem: String| client.name.error(format!("the repository {problem}"));
        // The config and the index say whether anything more is worth fetching, and what.
        let mut fetched = Vec::new();
        let mut read_first = |file: &str| {
            let path = snapshot.join(file);
            if !names.contains(file) || path.exists() {
                return Config::read_if_present(&path);
            }
            let remote = client.describe(commit, file)?;
            let blob = download::fetch(client, repository, &remote, &|_| {})?;
            fetched.push(remote);
            let text =
                std::fs::read_to_string(&blob).map_err(|cause| Error::Io { path: blob, cause })?;
            Config::parse(&Path::new(&client.name.repository).join(file), &text)
        };
        let config = read_first(files::CONFIG)?;
        let indexed = files::indexed_files(&read_first(files::INDEX)?)?;
        let weights = files::choose_weights(names, indexed).map_err(lacks)?;
        if !names.contains(files::CONFIG) {
            return Err(lacks("has no config.json".into()));
        }
        (self.screen)(&config)?;

        let wanted = files::COMPANIONS.into_iter().chain(weights.iter().map(String::as_str));
        let missing = wanted.filter(|&file| names.contains(file) && !snapshot.join(file).exists());
        let remotes =
            missing.map(|file| client.describe(commit, file)).collect::<Result<Vec<_>>>()?;
        let (mut before, total) = (0, remotes.iter().map(|remote| remote.size).sum());
        for remote in &remotes {
            let report = |done| progress(Progress { done: before + done, total });
            download::fetch(client, repository, remote, &report)?;
            before += remote.size;
        }
        // Weights are linked last, so that a snapshot that has them has everything.
        for remote in fetched.iter().chain(&remotes) {
            repository.link(commit, &remote.file, &remote.blob)?;
        }
        if !names.contains(files::TOKENIZER) {
            repository.note_no_tokenizer(commit)?;
        }
        repository.set_revision(&client.name.revision, commit)?;
        Ok(snapshot)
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
