//! Streams a call's arguments as one JSON object, with each value in its schema's type.

use serde_json::Value;

use super::literals::{self, Place, escaped, quoted};
use super::reader::{Parsed, Reader};
use crate::types::Types;

pub(super) struct Arguments<'a> {
    reader: &'a Reader,
    parameters: &'a Value,
    is_empty: bool,
}

impl<'a> Arguments<'a> {
    pub fn new(reader: &'a Reader, parameters: &'a Value) -> Self {
        Self { reader, parameters, is_empty: true }
    }

    pub fn close(self) {
        self.reader.emit_arguments(if self.is_empty { "{}" } else { "}" });
    }

    /// Reads `{key: value, …}`, or a string that holds that.
    pub async fn object(&mut self) -> Parsed {
        let mut source = self.reader.clone();
        if source.at_string().await {
            source = Reader::over(&source.whole_string(Place::Anywhere).await?);
        }
        source.expect("{").await?;
        self.members(&source, ":", "}", Place::Anywhere).await
    }

    /// Reads `key=value, …)`.
    pub async fn keywords(&mut self) -> Parsed {
        self.members(self.reader, "=", ")", Place::KeywordArgument).await
    }

    async fn members(
        &mut self,
        source: &Reader,
        separator: &str,
        close: &str,
        place: Place,
    ) -> Parsed {
        while source.has_item(close, self.is_empty).await? {
            let types = self.open_member(&source.key(separator).await?);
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

    /// Reads a value that has no quotes and runs up to one of `ends`.
    pub async fn bare_member(&mut self, key: &str, ends: &[&str]) {
        let (types, reader) = (self.open_member(key), self.reader);
        if types == Types::STRING {
            reader.emit_arguments("\"");
            while let Some(run) = reader.run_before(ends).await {
                reader.emit_arguments(&escaped(&run));
            }
            if reader.peek().await.is_some() {
                reader.emit_arguments("\"");
            }
        } else {
            reader.emit_arguments(&typed(&reader.text_before(ends).await, types).await);
        }
    }

    fn open_member(&mut self, key: &str) -> Types {
        let before = if std::mem::take(&mut self.is_empty) { "{" } else { ", " };
        self.reader.emit_arguments(&format!("{before}{}: ", quoted(key)));
        Types::of_argument(self.parameters, key)
    }
}

/// The JSON for `text`: the value that it spells, unless only a string fits.
async fn typed(text: &str, types: Types) -> String {
    let fits = |json: &String| types.includes(Types::of_json(json)) || json == "null";
    literals::whole(text).await.filter(fits).unwrap_or_else(|| quoted(text))
}
