use crate::quantization::Declared;
use crate::tensors::{self, Tensor};
use crate::{Config, Error, Generation, Result, Weights, files};
use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

/// A model's configs and the headers of its weight files. No weight is read until it is needed.
#[derive(Debug)]
pub struct Checkpoint {
    folder: PathBuf,
    config: Config,
    generation_config: Config,
    generation: Generation,
    pub(crate) declared: Declared,
    /// `None` for a bare shape.
    pub(crate) tensors: Option<BTreeMap<String, Tensor>>,
}

impl Checkpoint {
    pub fn open(folder: &Path) -> Result<Self> {
        if folder.is_file() {
            return Err(Error::file(folder, "is a file; give the folder of a safetensors model"));
        }
        let weight_files = files::weights_in(folder);
        let config_file = folder.join(files::CONFIG);
        if !config_file.exists() {
            let has_gguf = files::names_in(folder)?.iter().any(|name| name.ends_with(".gguf"));
            let no_config = Error::file(folder, "has no config.json, so it is not a model");
            return Err(weight_files.err().filter(|_| has_gguf).unwrap_or(no_config));
        }
        let generation_config = Config::read_if_present(&folder.join("generation_config.json"))?;
        let bare = Self::bare(folder, Config::read(&config_file)?, generation_config)?;
        Ok(Self { tensors: Some(tensors::open_all(folder, &weight_files?)?), ..bare })
    }

    /// A bare shape: any tensor that a family asks for is drawn at random, in the config's
    /// quantization.
    pub fn random(config_file: &Path) -> Result<Self> {
        let folder = config_file.parent().unwrap_or(config_file);
        Self::bare(folder, Config::read(config_file)?, Config::parse(config_file, "{}")?)
    }

    fn bare(folder: &Path, config: Config, generation_config: Config) -> Result<Self> {
        Ok(Self {
            folder: folder.into(),
            generation: Generation::read(&config, &generation_config)?,
            declared: Declared::read(&config)?,
            tensors: None,
            config,
            generation_config,
        })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    pub fn config(&self) -> &Config {
        &self.config
    }

    pub fn generation_config(&self) -> &Config {
        &self.generation_config
    }

    pub fn generation(&self) -> &Generation {
        &self.generation
    }

    /// A loader at the top of the tensor names, which has used none of them yet.
    pub fn weights(&self) -> Weights<'_> {
        Weights::new(self)
    }
}
