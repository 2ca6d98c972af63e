//! llama.cpp's files, read where they lie.
//!
//! The reader undoes all that the converter changed. A family sees the config and the tensors of a
//! Hugging Face checkpoint, and the chat crate a `tokenizer.json`.

mod architectures;
mod header;
pub(crate) mod names;
pub(crate) mod ollama;
mod settings;
mod tensors;
mod towers;
mod types;
mod vocabulary;

pub(crate) use header::Header;

use crate::error::AtPath;
use crate::tensors::{Prepared, WeightFile};
use crate::{Config, Error, Result, Templates, TokenizerSource, files};
use architectures::Architecture;
use ollama::Manifest;
use settings::Conversion;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;
use tensors::Tensors;
use vocabulary::Tokens;

/// One file. Before it is downloaded, there is only its header.
pub(crate) struct Part {
    pub header: Header,
    pub file: Option<Arc<WeightFile>>,
}

impl Part {
    fn open(path: &Path) -> Result<Self> {
        let file = WeightFile::open(path)?;
        let header = Header::read(path, &file.file, file.file.metadata().at(path)?.len())?;
        Ok(Self { header, file: Some(file) })
    }
}

/// A model in the canonical layout.
pub(crate) struct Model {
    pub config: Config,
    pub generation_config: Config,
    pub tensors: BTreeMap<String, Prepared>,
    pub text: Text,
}

/// What a package needs of a GGUF model beyond its configs and tensors.
#[derive(Debug)]
pub(crate) struct Text {
    header: Header,
    pub processor: Option<Config>,
}

impl Text {
    pub fn tokenizer(&self) -> Result<TokenizerSource> {
        tokenizer(&self.header)
    }

    pub fn templates(&self) -> Result<Templates> {
        vocabulary::templates(&self.header.fields)
    }
}

fn tokenizer(header: &Header) -> Result<TokenizerSource> {
    Tokens::of(header)?.source()
}

/// By its name, or by its first bytes.
pub fn is_gguf(path: &Path) -> bool {
    let mut magic = [0; 4];
    let read = File::open(path).and_then(|mut file| file.read_exact(&mut magic));
    names::is_gguf(&path.to_string_lossy()) || read.is_ok() && &magic == b"GGUF"
}

/// The tokenizer of a GGUF file, which need not hold any weights.
pub fn read_tokenizer(path: &Path) -> Result<TokenizerSource> {
    tokenizer(&Part::open(path)?.header)
}

/// Opens a file with its other parts and its tower, or a manifest of Ollama's.
pub(crate) fn open(path: &Path) -> Result<Model> {
    if let Some(manifest) = Manifest::read(path)? {
        return open_ollama(path, &manifest);
    }
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let open = |part: String| match path.with_file_name(&part) {
        beside if part != name && !beside.exists() => {
            Err(Error::file(path, format!("is split, and its part {part} is missing")))
        }
        beside => Part::open(&beside),
    };
    let parts = names::parts(&name).into_iter().map(open).collect::<Result<Vec<_>>>()?;
    let tower = find_tower(path, &parts[0].header.fields);
    convert(parts, tower)
}

fn open_ollama(path: &Path, manifest: &Manifest) -> Result<Model> {
    let refuse = |problem| Err(Error::file(path, problem));
    let Some(blob) = manifest.blob("model") else {
        return refuse(
            "names no GGUF file; Kiln runs neither Ollama's cloud models nor its MLX ones",
        );
    };
    if manifest.blob("adapter").is_some() {
        return refuse("adds a LoRA adapter to its model, which must first be merged into it");
    }
    let tower = manifest.blob("projector").map(|tower| Part::open(&tower));
    let mut model = convert(vec![Part::open(&blob)?], tower)?;
    if let Some(parameters) = manifest.blob("params") {
        let (parameters, mut fields) =
            (Config::read(&parameters)?, model.generation_config.fields().clone());
        for (key, value) in parameters.fields() {
            let key = if key == "repeat_penalty" { "repetition_penalty" } else { key };
            fields.insert(key.into(), value.clone());
        }
        model.generation_config = Config::from_fields(parameters.file(), fields);
    }
    Ok(model)
}

/// An `mmproj` file in the model's folder, or above it if that is named for the quantization.
/// Among the files of several models, only one that bears this model's name is its tower.
fn find_tower(path: &Path, fields: &Config) -> Option<Result<Part>> {
    let path = std::path::absolute(path).ok()?;
    let (own_name, tag) = names::name_and_tag(path.file_name()?.to_str()?);
    let mut folders = vec![path.parent()?];
    folders
        .extend(folders[0].parent().filter(|_| tag.is_some_and(|tag| folders[0].ends_with(tag))));
    let title = |fields: &Config| fields.get::<String>("general.name").ok();
    folders.into_iter().find_map(|folder| {
        let files = files::names_in(folder).ok()?;
        let is_alone =
            names::models(&files).iter().all(|file| names::name_and_tag(file).0 == own_name);
        let mut towers =
            names::towers(&files).into_iter().map(|file| Part::open(&folder.join(file)));
        towers.find(|tower| {
            is_alone
                || tower.as_ref().is_ok_and(|tower| {
                    title(fields).is_some() && title(&tower.header.fields) == title(fields)
                })
        })
    })
}

/// A tower that cannot be used leaves a text model, and a warning.
pub(crate) fn convert(mut parts: Vec<Part>, tower: Option<Result<Part>>) -> Result<Model> {
    let header = &parts[0].header;
    let (fields, path) = (&header.fields, header.fields.file());
    check_kind(&parts)?;
    let infos = || parts.iter().flat_map(|part| &part.header.tensors);
    let (architecture, tokens) = (Architecture::of(fields), Tokens::of(header));
    let types = tensors::check_types(path, infos());
    let (architecture, tokens) = match (architecture, tokens, types) {
        (Ok(architecture), Ok(tokens), Ok(())) => (architecture, tokens),
        (architecture, tokens, types) => {
            return Err(Error::all([architecture.err(), tokens.err(), types.err()]));
        }
    };
    let mut tensors = Tensors::default();
    parts.iter().try_for_each(|part| tensors.add(&part.header.tensors, part.file.as_ref()))?;
    let mut model = Conversion::begin(fields, architecture.name(), tensors)?;
    architecture.convert(&mut model)?;
    let attach = |tower: Result<Part>| {
        let (Part { header, file }, mut tensors) = (tower?, Tensors::default());
        tensors::check_types(header.fields.file(), header.tensors.iter())?;
        tensors.add(&header.tensors, file.as_ref())?;
        let processor = towers::attach(&mut model, &header.fields, tensors, &tokens)?;
        Ok(Config::from_value(header.fields.file(), &processor))
    };
    let warn = |cause: &Error| tracing::warn!("the model will take no images: {cause}");
    let processor =
        tower.map(attach).and_then(|processor: Result<_>| processor.inspect_err(warn).ok());
    let (config, generation_config) =
        (Config::from_value(path, &model.config), Config::from_value(path, &tokens.generation()?));
    let tensors = model.tensors.0;
    Ok(Model {
        config,
        generation_config,
        tensors,
        text: Text { header: parts.swap_remove(0).header, processor },
    })
}

/// Whether the files are one whole model, in llama.cpp's layout.
fn check_kind(parts: &[Part]) -> Result<()> {
    let fields = &parts[0].header.fields;
    let refuse = |problem: String| Err(Error::file(fields.file(), problem));
    let count = fields.optional::<usize>("split.count")?.unwrap_or(1).max(1);
    if count != parts.len() {
        return refuse(format!(
            "is one of {count} parts, whose names must end as in -00001-of-{count:05}.gguf"
        ));
    }
    let names =
        || parts.iter().flat_map(|part| &part.header.tensors).map(|info| info.name.as_str());
    let expected = fields.optional::<usize>("split.tensors.count")?;
    if let Some(expected) = expected.filter(|&expected| expected != names().count()) {
        return refuse(format!(
            "is split into parts that should hold {expected} tensors, but they hold {}",
            names().count()
        ));
    }
    let kind = fields.optional::<String>("general.type")?;
    if kind.as_deref() == Some("adapter") {
        return refuse("is a LoRA adapter, which must first be merged into its model".into());
    }
    if fields.get::<String>("general.architecture")? == "clip" {
        return refuse(
            "is only a vision tower; give the model's own file, and keep this one beside it".into(),
        );
    }
    if let Some(key) = fields.fields().keys().find(|key| key.starts_with("prism.hadamard.")) {
        return Err(fields.error(key, "says that the weights are rotated, which is not supported"));
    }
    ollama::refuse_own_layout(fields, names())
}
