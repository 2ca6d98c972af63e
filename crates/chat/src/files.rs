//! Reading the optional files of a model's folder.

use std::io::ErrorKind;
use std::path::Path;

use serde_json::{Map, Value};

use crate::{Error, Result};

/// The text of a file without any byte order mark, or `None` if there is no such file.
pub(crate) fn read_text(path: &Path) -> Result<Option<String>> {
    match std::fs::read_to_string(path) {
        Ok(mut text) => {
            text.drain(..text.len() - text.trim_start_matches('\u{feff}').len());
            Ok(Some(text))
        }
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        Err(error) => Err(Error::file(path, error)),
    }
}

/// The JSON object in a file; an empty one if there is no such file.
pub(crate) fn read_object(path: &Path) -> Result<Map<String, Value>> {
    let Some(text) = read_text(path)? else { return Ok(Map::new()) };
    serde_json::from_str(&text).map_err(|error| Error::file(path, error))
}
