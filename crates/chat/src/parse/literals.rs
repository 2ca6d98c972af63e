//! Reads values written as JSON, as Python or in Gemma's notation, and writes them as JSON.

use super::reader::{Fault, Parsed, Reader};
use crate::event::ReplyEvent;

/// Gemma's quotation mark, inside which nothing is escaped.
pub(crate) const RAW_QUOTE: &str = "<|\"|>";
/// The depth to which JSON parsers commonly go.
const MAX_DEPTH: usize = 100;

/// Takes JSON text, or a string's characters, piece by piece.
pub(crate) type Sink<'a> = &'a mut (dyn FnMut(&str) + Send + Sync);

/// Where a value stands, which decides what ends a string.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Place {
    Anywhere,
    /// LFM2 does not escape the quotes inside a keyword argument.
    KeywordArgument,
}

pub(crate) fn quoted(text: &str) -> String {
    serde_json::Value::from(text).to_string()
}

/// A piece of a JSON string.
pub(crate) fn escaped(text: &str) -> String {
    let quoted = quoted(text);
    quoted[1..quoted.len() - 1].to_owned()
}

/// The JSON for a text that is one value and nothing else.
pub(crate) async fn whole(text: &str) -> Option<String> {
    let (reader, mut json) = (Reader::over(text), String::new());
    reader.value(Place::Anywhere, &mut |piece| json.push_str(piece)).await.ok()?;
    reader.skip_space().await;
    reader.peek().await.is_none().then_some(json)
}

fn is_key_character(character: char) -> bool {
    !character.is_whitespace() && !"\"'=:,(){}[]<>".contains(character)
}

/// Whether a key can be written without quotes in every syntax.
pub(crate) fn is_bare_key(key: &str) -> bool {
    !key.is_empty() && key.chars().all(is_key_character)
}

impl Reader {
    pub fn emit_arguments(&self, json: &str) {
        self.emit(ReplyEvent::ToolCallArguments(json.to_owned()));
    }

    pub async fn value(&self, place: Place, sink: Sink<'_>) -> Parsed {
        self.nested_value(place, 0, sink).await
    }

    async fn nested_value(&self, place: Place, depth: usize, sink: Sink<'_>) -> Parsed {
        if self.at_string().await {
            sink("\"");
            self.string(place, &mut |piece| sink(&escaped(piece))).await?;
            sink("\"");
            return Ok(());
        }
        let (is_object, close) = match self.peek().await {
            Some('{') => (true, "}"),
            Some('[') => (false, "]"),
            Some('(') => (false, ")"),
            _ => return self.scalar().await.map(|json| sink(&json)),
        };
        if depth == MAX_DEPTH {
            return Err(Fault::Malformed);
        }
        self.next().await?;
        sink(if is_object { "{" } else { "[" });
        let mut is_first = true;
        while self.has_item(close, is_first).await? {
            if !std::mem::take(&mut is_first) {
                sink(", ");
            }
            if is_object {
                sink(&format!("{}: ", quoted(&self.key().await?)));
            }
            Box::pin(self.nested_value(Place::Anywhere, depth + 1, sink)).await?;
        }
        sink(if is_object { "}" } else { "]" });
        Ok(())
    }

    /// Reads the comma before a list's next item, or the bracket that closes the list.
    pub async fn has_item(&self, close: &str, is_first: bool) -> Parsed<bool> {
        if self.eat_spaced(close).await {
            return Ok(false);
        }
        if !is_first {
            self.expect(",").await?;
        }
        Ok(!self.eat_spaced(close).await)
    }

    /// Reads a key, with or without quotes, and the `:` or `=` after it.
    pub async fn key(&self) -> Parsed<String> {
        let key = if self.at_string().await {
            self.whole_string(Place::Anywhere).await?
        } else {
            let key = self.take_while(is_key_character).await;
            if key.is_empty() {
                return Err(self.fault());
            }
            key
        };
        if !self.eat_spaced("=").await {
            self.expect(":").await?;
        }
        Ok(key)
    }

    async fn scalar(&self) -> Parsed<String> {
        let word =
            self.take_while(|next| next.is_ascii_alphanumeric() || "+-.".contains(next)).await;
        match word.as_str() {
            "true" | "True" => Ok("true".to_owned()),
            "false" | "False" => Ok("false".to_owned()),
            "null" | "None" => Ok("null".to_owned()),
            // Kept as written: parsing would round it.
            _ if serde_json::from_str::<serde::de::IgnoredAny>(&word).is_ok() => Ok(word),
            _ => Err(self.fault()),
        }
    }

    /// Skips white space and says whether a string comes next.
    pub async fn at_string(&self) -> bool {
        self.skip_space().await;
        matches!(self.peek().await, Some('"' | '\'')) || self.looking_at(RAW_QUOTE).await
    }

    pub async fn whole_string(&self, place: Place) -> Parsed<String> {
        if !self.at_string().await {
            return Err(self.fault());
        }
        let mut text = String::new();
        self.string(place, &mut |piece| text.push_str(piece)).await?;
        Ok(text)
    }

    async fn string(&self, place: Place, sink: Sink<'_>) -> Parsed {
        if self.eat(RAW_QUOTE).await {
            while let Some(run) = self.run_before(&[RAW_QUOTE]).await {
                sink(&run);
            }
            return self.expect(RAW_QUOTE).await;
        }
        let quote = self.next().await?.to_string();
        loop {
            while let Some(run) = self.run_before(&[&quote, "\\"]).await {
                sink(&run);
            }
            if self.next().await? == '\\' {
                sink(&self.escape().await?);
            } else if place == Place::Anywhere || self.at_end_of_argument().await {
                return Ok(());
            } else {
                sink(&quote);
            }
        }
    }

    /// Whether `, key=`, `)]` or `), name(` comes next.
    async fn at_end_of_argument(&self) -> bool {
        let start = self.position();
        let has_comma = self.eat_spaced(",").await;
        let is_end = if self.eat_spaced(")").await {
            self.eat_spaced("]").await || (self.eat_spaced(",").await && self.at_word("(").await)
        } else {
            has_comma && self.at_word("=").await
        };
        let is_end = is_end || self.peek().await.is_none();
        self.rewind(start);
        is_end
    }

    async fn at_word(&self, then: &str) -> bool {
        self.skip_space().await;
        let word = self.take_while(|next| is_key_character(next) || next == ':').await;
        !word.is_empty() && self.eat_spaced(then).await
    }

    /// What follows a backslash. An unknown escape keeps its backslash, as in Python.
    async fn escape(&self) -> Parsed<String> {
        let character = match self.next().await? {
            'n' => '\n',
            't' => '\t',
            'r' => '\r',
            'b' => '\u{8}',
            'f' => '\u{c}',
            'u' => return self.unicode_escape().await,
            same @ ('"' | '\'' | '\\' | '/') => same,
            other => return Ok(format!("\\{other}")),
        };
        Ok(character.to_string())
    }

    async fn unicode_escape(&self) -> Parsed<String> {
        let mut units = vec![self.code_unit().await?];
        if (0xd800..0xdc00).contains(&units[0]) && self.eat("\\u").await {
            units.push(self.code_unit().await?);
        }
        Ok(String::from_utf16_lossy(&units))
    }

    async fn code_unit(&self) -> Parsed<u16> {
        let mut unit = 0;
        for _ in 0..4 {
            unit = unit * 16 + self.next().await?.to_digit(16).ok_or(Fault::Malformed)? as u16;
        }
        Ok(unit)
    }
}
