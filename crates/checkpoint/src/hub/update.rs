//! Brings one snapshot up to the commit that its revision has on the hub.

use super::cache::Repository;
use super::client::{Client, Listing, RemoteFile};
use super::name::ModelName;
use super::{Hub, download};
use crate::error::AtPath;
use crate::{Config, Progress, Result, files};
use std::path::{Path, PathBuf};
use std::slice;

pub(super) struct Update<'a> {
    client: Client<'a>,
    repository: Repository,
    listing: Listing,
    snapshot: PathBuf,
    /// Files whose blobs are here, but that the snapshot does not show yet.
    fetched: Vec<RemoteFile>,
}

impl<'a> Update<'a> {
    pub fn begin(hub: &'a Hub, name: &'a ModelName) -> Result<Self> {
        if hub.offline {
            let cache = hub.cache.display();
            return Err(
                name.error(format!("it is not wholly in {cache}, and HF_HUB_OFFLINE is set"))
            );
        }
        let (client, repository) = (Client::new(hub, name), Repository::new(&hub.cache, name));
        let listing = client.listing()?;
        let snapshot = repository.snapshot(&listing.commit);
        Ok(Self { client, repository, listing, snapshot, fetched: Vec::new() })
    }

    /// Fetches the config and the index, which say whether more is worth fetching, and what.
    pub fn choose_weights(&mut self, screen: fn(&Config) -> Result<()>) -> Result<Vec<String>> {
        let name = self.client.name;
        let lacks = |problem: String| name.error(format!("the repository {problem}"));
        let config = self.read(files::CONFIG)?;
        let indexed = files::indexed_files(&self.read(files::INDEX)?)?;
        let weights = files::choose_weights(&self.listing.files, indexed).map_err(lacks)?;
        if !self.listing.files.contains(files::CONFIG) {
            return Err(lacks("has no config.json".into()));
        }
        if config.has("model_type") {
            screen(&config)?;
        }
        Ok(weights)
    }

    /// Fetches the small files and those weights, and only then shows them in the snapshot.
    pub fn finish(self, weights: &[String], progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        let (Self { client, repository, .. }, commit) = (&self, &self.listing.commit);
        let has_tokenizer = self.listing.files.contains(files::TOKENIZER);
        let parts = files::TOKENIZER_PARTS.into_iter().filter(|_| !has_tokenizer);
        let companions =
            files::COMPANIONS.into_iter().chain(parts).filter(|file| self.is_missing(file));
        // A weight file that was damaged on disk is fetched again.
        let is_unreadable =
            |file: &&String| files::open_all(&self.snapshot, slice::from_ref(file)).is_err();
        let missing = companions.chain(weights.iter().filter(is_unreadable).map(String::as_str));
        let remotes =
            missing.map(|file| client.describe(commit, file)).collect::<Result<Vec<_>>>()?;
        let (mut before, total) = (0, remotes.iter().map(|remote| remote.size).sum());
        for remote in &remotes {
            let report = |done| progress(Progress { done: before + done, total });
            download::fetch(client, repository, remote, &report)?;
            before += remote.size;
        }
        // Weights are linked last, so that a snapshot that has them has everything.
        for remote in self.fetched.iter().chain(&remotes) {
            repository.link(commit, &remote.file, &remote.blob)?;
        }
        if !has_tokenizer {
            repository.note_no_tokenizer(commit)?;
        }
        repository.set_revision(&client.name.revision, commit)?;
        Ok(self.snapshot)
    }

    fn read(&mut self, file: &str) -> Result<Config> {
        if !self.is_missing(file) {
            return Config::read_if_present(&self.snapshot.join(file));
        }
        let remote = self.client.describe(&self.listing.commit, file)?;
        let blob = download::fetch(&self.client, &self.repository, &remote, &|_| {})?;
        self.fetched.push(remote);
        let text = std::fs::read_to_string(&blob).at(&blob)?;
        Config::parse(&Path::new(&self.client.name.repository).join(file), &text)
    }

    fn is_missing(&self, file: &str) -> bool {
        self.listing.files.contains(file) && !self.snapshot.join(file).exists()
    }
}
