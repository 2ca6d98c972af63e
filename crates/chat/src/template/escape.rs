//! Keeps the text of control tokens from being read as those tokens.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::tokenizer::GUARD;

/// Puts a [`GUARD`] into each occurrence of some tokens' text.
#[derive(Debug)]
pub(crate) struct Escaper {
    /// Sorted, so that the ones that share a prefix are neighbours.
    tokens: Vec<String>,
    first_characters: BTreeSet<char>,
}

impl Escaper {
    pub fn new(tokens: impl IntoIterator<Item = String>) -> Self {
        // A guard that the text itself holds survives by being guarded in turn.
        let mut tokens: Vec<String> = tokens.into_iter().chain([GUARD.to_owned()]).collect();
        tokens.retain(|token| token.chars().nth(1).is_some());
        tokens.sort();
        let first_characters = tokens.iter().filter_map(|token| token.chars().next()).collect();
        Self { tokens, first_characters }
    }

    pub fn text(&self, text: &str) -> String {
        let trimmed = text.trim_end();
        let mut escaped = String::with_capacity(text.len());
        for (start, character) in trimmed.char_indices() {
            escaped.push(character);
            if self.first_characters.contains(&character) && self.opens_token(&trimmed[start..]) {
                escaped.push_str(GUARD);
            }
        }
        escaped + &text[trimmed.len()..]
    }

    /// Escapes every string and key.
    pub fn json(&self, value: &Value) -> Value {
        match value {
            Value::String(text) => self.text(text).into(),
            Value::Array(items) => items.iter().map(|item| self.json(item)).collect(),
            Value::Object(members) => {
                members.iter().map(|(key, value)| (self.text(key), self.json(value))).collect()
            }
            other => other.clone(),
        }
    }

    /// Whether `text` starts with a token, or is the start of one that a next part could finish.
    fn opens_token(&self, text: &str) -> bool {
        for (start, character) in text.char_indices() {
            let prefix = &text[..start + character.len_utf8()];
            match self.tokens.get(self.tokens.partition_point(|token| token.as_str() < prefix)) {
                Some(token) if token == prefix => return true,
                Some(token) if token.starts_with(prefix) => {}
                _ => return false,
            }
        }
        true
    }
}
