//! What a package says about text: its tokenizer and its chat templates, in the forms that
//! transformers gives them, whatever file they came from.

use crate::error::AtPath;
use crate::{Error, Result, files};
use serde_json::{Map, Value};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

/// A text, and the file that errors about it should name.
#[derive(Clone, Debug)]
pub struct Document {
    pub path: PathBuf,
    pub text: String,
}

#[derive(Clone, Debug)]
pub enum Vocabulary {
    /// As `tokenizer.json`.
    Pipeline(Document),
    /// As `vocab.json` and `merges.txt`.
    Merges { entries: Document, merges: Document },
}

#[derive(Clone, Debug)]
pub struct TokenizerSource {
    pub vocabulary: Vocabulary,
    /// As `tokenizer_config.json`.
    pub config: Map<String, Value>,
    /// As `special_tokens_map.json`.
    pub special_tokens: Map<String, Value>,
    /// As `added_tokens.json`.
    pub added_tokens: Map<String, Value>,
}

#[derive(Clone, Debug, Default)]
pub struct Templates {
    pub default: Option<Document>,
    /// Some models have a second template for requests with tools.
    pub tool_use: Option<Document>,
}

impl TokenizerSource {
    /// The file that holds the vocabulary.
    pub fn path(&self) -> &Path {
        let (Vocabulary::Pipeline(file) | Vocabulary::Merges { entries: file, .. }) =
            &self.vocabulary;
        &file.path
    }

    /// Reads `tokenizer.json`, or else `vocab.json` and `merges.txt`, with the files beside them.
    pub fn read(folder: &Path) -> Result<Self> {
        let config = read_object(&folder.join("tokenizer_config.json"))?;
        // As in transformers, a config that describes its added tokens makes the older file void.
        let special_tokens = match config.contains_key("added_tokens_decoder") {
            true => Map::new(),
            false => read_object(&folder.join("special_tokens_map.json"))?,
        };
        let added_tokens = read_object(&folder.join("added_tokens.json"))?;
        Ok(Self { vocabulary: read_vocabulary(folder)?, config, special_tokens, added_tokens })
    }
}

fn read_vocabulary(folder: &Path) -> Result<Vocabulary> {
    if let Some(pipeline) = read(&folder.join(files::TOKENIZER))? {
        return Ok(Vocabulary::Pipeline(pipeline));
    }
    let [entries, merges] = files::TOKENIZER_PARTS.map(|name| read(&folder.join(name)));
    let parts = entries?.zip(merges?);
    parts.map(|(entries, merges)| Vocabulary::Merges { entries, merges }).ok_or_else(|| {
        let problem =
            "is missing, and so is vocab.json with merges.txt; copy it from the original model";
        Error::file(&folder.join(files::TOKENIZER), problem)
    })
}

impl Templates {
    /// Reads `chat_template.jinja`, `chat_template.json` or `tokenizer_config.json`.
    pub fn read(folder: &Path) -> Result<Self> {
        Ok(Self {
            default: find_template(folder, "default")?,
            tool_use: find_template(folder, "tool_use")?,
        })
    }
}

/// A model's only template is called `default`.
fn find_template(folder: &Path, name: &str) -> Result<Option<Document>> {
    let path = match name {
        "default" => folder.join("chat_template.jinja"),
        _ => folder.join(format!("additional_chat_templates/{name}.jinja")),
    };
    if let Some(template) = read(&path)? {
        return Ok(Some(template));
    }
    for file in ["chat_template.json", "tokenizer_config.json"] {
        let path = folder.join(file);
        let config = read_object(&path)?;
        let template = match config.get("chat_template") {
            Some(Value::Array(list)) => {
                list.iter().find(|entry| entry["name"] == name).map(|entry| &entry["template"])
            }
            Some(Value::Object(by_name)) => by_name.get(name),
            only => only.filter(|_| name == "default"),
        };
        if let Some(text) = template.and_then(Value::as_str) {
            return Ok(Some(Document { path, text: text.to_owned() }));
        }
    }
    Ok(None)
}

/// A file without any byte order mark, or `None` if there is no such file.
fn read(path: &Path) -> Result<Option<Document>> {
    let mut text = match std::fs::read_to_string(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        text => text.at(path)?,
    };
    text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
    Ok(Some(Document { path: path.into(), text }))
}

/// The JSON object in a file; an empty one if there is no such file.
fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let Some(document) = read(path)? else { return Ok(Map::new()) };
    serde_json::from_str(&document.text)
        .map_err(|cause| Error::file(path, format!("is not a valid JSON object: {cause}")))
}
