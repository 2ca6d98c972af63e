//! Finds the chat templates in a model's folder.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::Result;
use crate::files::{read_object, read_text};

pub(super) struct Source {
    pub path: PathBuf,
    pub text: String,
}

/// The template called `name`; a model's only template is called `default`.
pub(super) fn find(folder: &Path, name: &str) -> Result<Option<Source>> {
    let path = match name {
        "default" => folder.join("chat_template.jinja"),
        _ => folder.join(format!("additional_chat_templates/{name}.jinja")),
    };
    if let Some(text) = read_text(&path)? {
        return Ok(Some(Source { path, text }));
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
            return Ok(Some(Source { path, text: text.to_owned() }));
        }
    }
    Ok(None)
}
