//! Streams a call's arguments as one JSON object, with each value in its schema's type.

use serde_json::Value;

use super::literals::{self, Place, escaped, quoted};
use super::reader::{Parsed, Reader};
use crate::types::Types;

pub(crate) struct Arguments<'a> {
    reader: &'a Reader,
    parameters: &'a Value,
    keys: Vec<String>,
}

impl<'a> Arguments<'a> {
    pub fn new(reader: &'a Reader, parameters: &'a Value) -> Self {
        Self { reader, parameters, keys: Vec::new() }
    }

    pub(super) fn close(self) {
        self.reader.emit_arguments(if self.keys.is_empty() { "{}" } else { "}" });
    }

    pub(super) fn is_empty(&self) -> bool {
        self.keys.is_empty()
    }

    pub(super) fn has_all_required(&self) -> bool {
        let required = self.parameters["required"].as_array().into_iter().flatten();
        required.filter_map(Value::as_str).all(|key| self.has(key))
    }

    /// Whether the tool takes an argument `key`, which the call has not given yet.
    pub(super) fn awaits(&self, key: &str) -> bool {
        let listed = self.parameters["properties"].as_object();
        !self.has(key) && listed.is_none_or(|listed| listed.contains_key(key))
    }

    fn has(&self, key: &str) -> bool {
        self.keys.iter().any(|given| given == key)
    }

    /// Reads `{key: value, …}`, or a string that holds that.
    pub async fn object(&mut self) -> Parsed {
        let mut source = self.reader.clone();
        if source.at_string().await {
            source = Reader::over(&source.whole_string(Place::Anywhere).await?);
        }
        source.expect("{").await?;
        self.members(&source, "}", Place::Anywhere).await
    }

    /// Reads `key=value, …)`.
    pub async fn keywords(&mut self, place: Place) -> Parsed {
        self.members(self.reader, ")", place).await
    }

    async fn members(&mut self, source: &Reader, close: &str, place: Place) -> Parsed {
        while source.has_item(close, self.keys.is_empty()).await? {
            let types = self.open_member(&source.key().await?);
            let is_string = source.at_string().await;
            if is_string && !types.includes(Types::STRING) {
                let text = source.whole_string(place).await?;
                self.reader.emit_arguments(&typed(&text, types).await);
            } else if !is_string && types == Types::STRING {
                let mut json = String::new();
                source.value(place, &mut |piece| json.push_str(piece)).await?;
                self.reader.emit_arguments(&if json == "null" { json } else { quoted(&json) });
            } else {
                source.value(place, &mut |piece| self.reader.emit_arguments(piece)).await?;
            }
        }
        Ok(())
    }

    /// Begins a value that has no quotes.
    pub(super) fn open_bare(&mut self, key: &str) -> BareValue<'a> {
        let types = self.open_member(key);
        if types == Types::STRING {
            self.reader.emit_arguments("\"");
        }
        BareValue { reader: self.reader, types, text: String::new(), sent: 0 }
    }

    fn open_member(&mut self, key: &str) -> Types {
        let before = if self.keys.is_empty() { "{" } else { ", " };
        self.keys.push(key.to_owned());
        self.reader.emit_arguments(&format!("{before}{}: ", quoted(key)));
        Types::of_argument(self.parameters, key)
    }
}

/// A value without quotes, which streams if it can only be a string.
pub(super) struct BareValue<'a> {
    reader: &'a Reader,
    pub types: Types,
    pub text: String,
    sent: usize,
}

impl BareValue<'_> {
    pub fn push(&mut self, text: &str) {
        self.text.push_str(text);
        // The last line breaks may belong to the closing tag, or stand around a missing one.
        let breaks = self.text.bytes().rev().take(2).take_while(|&last| last == b'\n').count();
        self.send(self.text.len() - breaks);
    }

    /// Ends the value, less each of `paddings` at its end.
    pub async fn close(mut self, paddings: &[&str]) {
        let mut text = self.text.as_str();
        paddings.iter().for_each(|padding| text = text.strip_suffix(padding).unwrap_or(text));
        let length = text.len();
        self.send(length);
        if self.types == Types::STRING {
            self.reader.emit_arguments("\"");
        } else {
            self.reader.emit_arguments(&typed(&self.text[..length], self.types).await);
        }
    }

    fn send(&mut self, end: usize) {
        if self.types == Types::STRING {
            self.reader.emit_arguments(&escaped(&self.text[self.sent..end]));
            self.sent = end;
        }
    }
}

/// The JSON for `text`: the value that it spells, unless only a string fits.
async fn typed(text: &str, types: Types) -> String {
    let fits = |json: &String| types.includes(Types::of_json(json)) || json == "null";
    literals::whole(text).await.filter(fits).unwrap_or_else(|| quoted(text))
}
