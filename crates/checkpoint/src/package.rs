use crate::quantization::Declared;
use crate::random::GgufMix;
use crate::weights::Store;
use crate::{Config, Error, Generation, Result, Templates, TokenizerSource, Weights, files};
use std::path::{Path, PathBuf};

/// A model's config, tensors, tokenizer, templates and image processor. Opening one reads the
/// configs and the headers of the weight files; the rest is read when it is asked for.
#[derive(Debug)]
pub struct Package {
    path: PathBuf,
    config: Config,
    generation_config: Config,
    generation: Generation,
    store: Store,
}

impl Package {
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
        let mut package = Self::bare(folder, Config::read(&config_file)?, generation_config)?;
        package.store.tensors = Some(files::open_all(folder, &weight_files?)?);
        Ok(package)
    }

    /// A bare shape: any tensor that a family asks for is drawn at random, in the config's
    /// quantization.
    pub fn random(config_file: &Path) -> Result<Self> {
        let folder = config_file.parent().unwrap_or(config_file);
        Self::bare(folder, Config::read(config_file)?, Config::parse(config_file, "{}")?)
    }

    fn bare(path: &Path, config: Config, generation_config: Config) -> Result<Self> {
        Ok(Self {
            path: path.into(),
            generation: Generation::read(&config, &generation_config)?,
            store: Store {
                declared: Declared::read(&config)?,
                gguf_mix: GgufMix::read(&config)?,
                tensors: None,
            },
            config,
            generation_config,
        })
    }

    /// What it was opened from.
    pub fn path(&self) -> &Path {
        &self.path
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
        Weights::new(&self.store)
    }

    pub fn is_quantized(&self) -> bool {
        self.store.declared.default.is_some()
    }

    /// MLX's copies of Whisper have none.
    pub fn has_tokenizer(&self) -> bool {
        [files::TOKENIZER, files::TOKENIZER_PARTS[0]]
            .iter()
            .any(|name| self.path.join(name).exists())
    }

    pub fn tokenizer(&self) -> Result<TokenizerSource> {
        TokenizerSource::read(&self.path)
    }

    pub fn templates(&self) -> Result<Templates> {
        Templates::read(&self.path)
    }

    /// The settings of its image processor. As in transformers, the newer, nested ones come before
    /// the file of their own.
    pub fn processor(&self) -> Result<Option<Config>> {
        let nesting = Config::read_if_present(&self.path.join("processor_config.json"))?;
        if nesting.has("image_processor") {
            return nesting.section("image_processor").map(Some);
        }
        let own = self.path.join("preprocessor_config.json");
        own.exists().then(|| Config::read(&own)).transpose()
    }
}
