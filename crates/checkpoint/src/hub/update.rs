//! Brings one model of a snapshot up to the commit that its revision has on the hub.

use super::cache::Repository;
use super::client::{Client, Connection, Listing, RemoteFile};
use super::download;
use super::name::ModelName;
use super::variant::{Variant, within};
use crate::error::AtPath;
use crate::gguf::{self, Header, Part, names};
use crate::{Config, Error, Package, Progress, Result, files};
use std::path::{Path, PathBuf};

/// Sees a model without its weights, and may refuse it.
pub type Screen = fn(&Package) -> Result<()>;

/// Tokenizers that Kiln cannot read in place of a `tokenizer.json`.
const OTHER_TOKENIZERS: [&str; 3] = ["tekken.json", "tokenizer.model", "tiktoken.model"];
/// The tags whose files are likeliest to hold only types that Kiln runs.
const PLAIN_TAGS: [&str; 5] = ["Q4_K_M", "Q4_0", "Q5_K_M", "Q6_K", "Q8_0"];

pub(super) struct Update<'a> {
    client: Client<'a>,
    repository: Repository,
    listing: Listing,
    snapshot: PathBuf,
}

/// What is worth fetching.
pub(super) struct Choice {
    /// The model as it will be, but for its weights.
    pub outline: Package,
    variant: Variant,
    /// In the order in which they appear, so that a snapshot that has the last has everything.
    files: Vec<String>,
}

impl<'a> Update<'a> {
    pub fn begin(connection: &'a Connection, cache: &Path, name: &'a ModelName) -> Result<Self> {
        let (client, repository) = (Client::new(connection, name), Repository::new(cache, name));
        let listing = client.listing()?;
        let snapshot = repository.snapshot(&listing.commit);
        Ok(Self { client, repository, listing, snapshot })
    }

    /// Fetches only configs and headers, which say whether more is worth fetching, and what.
    pub fn choose(&self, screen: Screen) -> Result<Choice> {
        let variant = Variant::choose(&self.listing.files, self.client.name.tag.as_deref());
        let variant = variant.map_err(|problem| self.lacks(&problem))?;
        let (outline, files) = match &variant {
            Variant::Checkpoint(start) => self.choose_checkpoint(start, screen)?,
            Variant::Gguf(file) => {
                self.choose_gguf(file, screen).map_err(|error| self.with_advice(error))?
            }
        };
        Ok(Choice { outline, variant, files })
    }

    fn choose_checkpoint(&self, start: &str, screen: Screen) -> Result<(Package, Vec<String>)> {
        let names = within(&self.listing.files, start);
        let indexed = files::indexed_files(&self.read(&format!("{start}{}", files::INDEX))?)?;
        let weights =
            files::choose_weights(&names, indexed).map_err(|problem| self.lacks(&problem));
        let has_tokenizer =
            names.contains(files::TOKENIZER) || names.contains(files::TOKENIZER_PARTS[0]);
        let other =
            OTHER_TOKENIZERS.into_iter().find(|name| !has_tokenizer && names.contains(*name));
        let tokenizer = other
            .map(|name| self.lacks(&format!("has only {name}, and Kiln needs a tokenizer.json")));

        let config = self.read(&format!("{start}{}", files::CONFIG))?;
        let family = match names.contains(files::CONFIG) {
            false => Err(self.lacks("has no config.json")),
            true if !config.has("model_type") => Ok(()),
            true => Package::shape(config.without(&["quantization", "quantization_config"]))
                .and_then(|plain| screen(&plain)),
        };
        let (outline, weights) = match (Package::shape(config), weights, family, tokenizer) {
            (Ok(outline), Ok(weights), Ok(()), None) => (outline, weights),
            (outline, weights, family, tokenizer) => {
                return Err(Error::all([weights.err(), family.err(), outline.err(), tokenizer]));
            }
        };
        let unlisted = Some(crate::MTP_FILE).filter(|file| !weights.iter().any(|it| it == file));
        let configs = [files::CONFIG, files::INDEX]
            .into_iter()
            .chain(unlisted)
            .map(|name| format!("{start}{name}"));
        let small =
            configs.filter(|file| self.listing.files.contains(file)).chain(self.companions(start));
        Ok((outline, small.chain(weights.iter().map(|name| format!("{start}{name}"))).collect()))
    }

    fn companions(&self, start: &str) -> Vec<String> {
        let has_tokenizer = self.listing.files.contains(&format!("{start}{}", files::TOKENIZER));
        let parts = files::TOKENIZER_PARTS.into_iter().filter(|_| !has_tokenizer);
        let wanted =
            files::COMPANIONS.into_iter().chain(parts).map(|name| format!("{start}{name}"));
        wanted.filter(|file| self.listing.files.contains(file)).collect()
    }

    fn choose_gguf(&self, file: &str, screen: Screen) -> Result<(Package, Vec<String>)> {
        let mut files = names::parts(file);
        if let Some(missing) = files.iter().find(|part| !self.listing.files.contains(*part)) {
            return Err(self.lacks(&format!("lacks the weight file {missing}")));
        }
        let parts = files.iter().map(|part| self.header(part)).collect::<Result<_>>()?;
        let tower = names::towers(&self.listing.files).first().copied();
        let model = gguf::convert(parts, tower.map(|tower| self.header(tower)))?;
        files.splice(0..0, tower.filter(|_| model.text.processor.is_some()).map(String::from));
        let outline = Package::of_gguf(&self.shown(file), model)?;
        screen(&outline)?;
        Ok((outline, files))
    }

    /// Reads no more of a GGUF file than its start.
    fn header(&self, file: &str) -> Result<Part> {
        let remote = self.client.describe(&self.listing.commit, file)?;
        let (response, _) = self.client.get(&remote.url, 0..remote.size)?;
        let header =
            Header::read(&self.shown(file), response.into_body().into_reader(), remote.size)?;
        Ok(Part { header, file: None })
    }

    /// Where only a file's types are at fault, names one that has none of them.
    fn with_advice(&self, error: Error) -> Error {
        if !matches!(error, Error::Types { .. }) {
            return error;
        }
        let models = names::models(&self.listing.files);
        let runs = |file: &&str| {
            let is_known =
                |part: Part| part.header.tensors.iter().all(|tensor| tensor.format.is_ok());
            names::parts(file).iter().all(|part| self.header(part).is_ok_and(is_known))
        };
        let Some(file) =
            PLAIN_TAGS.iter().filter_map(|tag| names::choose(&models, Some(tag))).find(runs)
        else {
            return error;
        };
        let other = ModelName {
            tag: Some(names::tag_for(file, &models).into()),
            ..self.client.name.clone()
        };
        self.client.name.error(format!("{error}; try {other}"))
    }

    /// Fetches the files that are missing or damaged, and only then shows them in the snapshot.
    pub fn finish(&self, choice: &Choice, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        self.fetch(&choice.files, progress)?;
        if let Variant::Checkpoint(start) = &choice.variant
            && !self.listing.files.contains(&format!("{start}{}", files::TOKENIZER))
        {
            self.repository.note_no_tokenizer(&Path::new(&self.listing.commit).join(start))?;
        }
        Ok(choice.variant.path(&self.snapshot))
    }

    /// Fetches the tokenizer and the other small files alone.
    pub fn finish_without_weights(self, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
        self.fetch(&self.companions(""), progress)?;
        Ok(self.snapshot)
    }

    fn fetch(&self, files: &[String], progress: &dyn Fn(Progress)) -> Result<()> {
        let (Self { client, repository, .. }, commit) = (self, &self.listing.commit);
        let mut remotes: Vec<RemoteFile> = Vec::new();
        for file in files {
            let remote = client.describe(commit, file)?;
            if !download::is_intact(&self.snapshot.join(file), &remote)? {
                remotes.push(remote);
            }
        }
        let (mut before, total) = (0, remotes.iter().map(|remote| remote.size).sum());
        for remote in &remotes {
            let report = |done| progress(Progress { done: before + done, total });
            download::fetch(client, repository, remote, &report)?;
            before += remote.size;
        }
        remotes
            .iter()
            .try_for_each(|remote| repository.link(commit, &remote.file, &remote.blob))?;
        repository.set_revision(&client.name.revision, commit)
    }

    /// A file that the repository lacks has no fields.
    fn read(&self, file: &str) -> Result<Config> {
        if !self.listing.files.contains(file) {
            return Config::parse(&self.shown(file), "{}");
        }
        let remote = self.client.describe(&self.listing.commit, file)?;
        let blob = download::fetch(&self.client, &self.repository, &remote, &|_| {})?;
        Config::parse(&self.shown(file), &std::fs::read_to_string(&blob).at(&blob)?)
    }

    /// A file's name in errors.
    fn shown(&self, file: &str) -> PathBuf {
        Path::new(&self.client.name.repository).join(file)
    }

    fn lacks(&self, problem: &str) -> Error {
        self.client.name.error(format!("the repository {problem}"))
    }
}
