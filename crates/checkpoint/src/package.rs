use crate::quantization::Declared;
use crate::random::GgufMix;
use crate::tensors::Entry;
use crate::weights::Store;
use crate::{Config, Error, Generation, Result, Templates, TokenizerSource, Weights, files, gguf};
use std::path::{Path, PathBuf};

/// Holds an MTP head beside a checkpoint, where other programs do not look.
pub const MTP_FILE: &str = "mtp.safetensors";

/// A model's config, tensors, tokenizer, templates and image processor. Opening one reads the
/// configs and the headers of the weight files; the rest is read when it is asked for.
#[derive(Debug)]
pub struct Package {
    path: PathBuf,
    config: Config,
    generation_config: Config,
    generation: Generation,
    store: Store,
    gguf: Option<gguf::Text>,
}

impl Package {
    /// Opens the folder of a checkpoint, a GGUF file, or a manifest in Ollama's store.
    pub fn open(path: &Path) -> Result<Self> {
        if path.is_file() {
            return Self::of_gguf(path, gguf::open(path)?);
        }
        let (names, weight_files) = (files::names_in(path)?, files::weights_in(path));
        let ggufs = gguf::names::models(&names);
        if let Some(file) = gguf::names::choose(&ggufs, None).filter(|_| weight_files.is_err()) {
            return Self::open(&path.join(file));
        }
        if !names.contains(files::CONFIG) {
            let no_config = Error::file(path, "has no config.json, so it is not a model");
            return Err(weight_files
                .err()
                .filter(|_| names.contains(files::ADAPTER))
                .unwrap_or(no_config));
        }
        if names.contains(files::ADAPTER) {
            tracing::warn!(
                "the LoRA adapter in {} is not applied; merge it with `mlx_lm.fuse`",
                path.display()
            );
        }
        let generation_config = Config::read_if_present(&path.join("generation_config.json"))?;
        let mut package =
            Self::bare(path, Config::read(&path.join(files::CONFIG))?, generation_config)?;
        let tensors = files::open_all(path, &weight_files?)?.into_iter();
        package.store.tensors =
            Some(tensors.map(|(name, tensor)| (name, Entry::Stored(tensor))).collect());
        Ok(package)
    }

    pub(crate) fn of_gguf(path: &Path, model: gguf::Model) -> Result<Self> {
        let mut package = Self::bare(path, model.config, model.generation_config)?;
        let tensors =
            model.tensors.into_iter().map(|(name, tensor)| (name, Entry::Prepared(tensor)));
        package.store.tensors = Some(tensors.collect());
        Ok(Self { gguf: Some(model.text), ..package })
    }

    /// A bare shape: any tensor that a family asks for is drawn at random, in the config's
    /// quantization.
    pub fn random(config_file: &Path) -> Result<Self> {
        Self::shape(Config::read(config_file)?)
    }

    /// As [`Package::random`], from a config that is already read.
    pub fn shape(config: Config) -> Result<Self> {
        let file = config.file().to_owned();
        Self::bare(file.parent().unwrap_or(&file), config, Config::parse(&file, "{}")?)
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
            gguf: None,
        })
    }

    /// The tensors of one more file in its folder, if that is there, with the same config. Their
    /// quantization is the config's, or what it has under `quantization_key`.
    pub fn side_file(&self, name: &str, quantization_key: &str) -> Result<Option<Self>> {
        if !self.path.join(name).is_file() {
            return Ok(None);
        }
        let mut side = Self::bare(&self.path, self.config.clone(), self.generation_config.clone())?;
        if self.config.has(quantization_key) {
            side.store.declared = Declared::read_mlx(&self.config, quantization_key)?;
        }
        let tensors = files::open_all(&self.path, &[name.into()])?.into_iter();
        side.store.tensors =
            Some(tensors.map(|(name, tensor)| (name, Entry::Stored(tensor))).collect());
        Ok(Some(side))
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

    pub fn is_gguf(&self) -> bool {
        self.gguf.is_some()
    }

    /// MLX's copies of Whisper have none.
    pub fn has_tokenizer(&self) -> bool {
        self.is_gguf()
            || [files::TOKENIZER, files::TOKENIZER_PARTS[0]]
                .iter()
                .any(|name| self.path.join(name).exists())
    }

    pub fn tokenizer(&self) -> Result<TokenizerSource> {
        self.gguf.as_ref().map_or_else(|| TokenizerSource::read(&self.path), gguf::Text::tokenizer)
    }

    pub fn templates(&self) -> Result<Templates> {
        self.gguf.as_ref().map_or_else(|| Templates::read(&self.path), gguf::Text::templates)
    }

    /// The settings of its image processor. As in transformers, the newer, nested ones come before
    /// the file of their own.
    pub fn processor(&self) -> Result<Option<Config>> {
        if let Some(gguf) = &self.gguf {
            return Ok(gguf.processor.clone());
        }
        let nesting = Config::read_if_present(&self.path.join("processor_config.json"))?;
        if nesting.has("image_processor") {
            return nesting.section("image_processor").map(Some);
        }
        let own = self.path.join("preprocessor_config.json");
        own.exists().then(|| Config::read(&own)).transpose()
    }
}
