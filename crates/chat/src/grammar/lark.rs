//! Writes a grammar in llguidance's dialect of Lark.

use std::collections::HashMap;

use serde_json::Value;

use super::schema::{self, Unenforceable};
use super::vocabulary::Vocabulary;

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
pub(crate) const ANY_TEXT: &str = "/(?s:.*)/";
/// Bounded, since weak models spend their tokens on white space where they may.
const SPACE: &str = r"/[ \t\r\n]{1,48}/?";

/// A part of a rule, or the reason why there is none.
pub(crate) type Expression = Result<String, String>;

/// Which ways of writing a call a grammar allows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Spelling {
    /// The template's own, for a model that is made to call.
    Exact,
    /// Whatever the parser reads as the same call. A model that chose to call keeps its habits,
    /// and loses no argument by writing another first.
    Tolerant,
}

/// A grammar being written.
pub(crate) struct Lark<'a> {
    vocabulary: &'a Vocabulary,
    pub spelling: Spelling,
    text: String,
    count: usize,
    /// The name of each definition so far, so that equal ones are compiled once.
    names: HashMap<String, String>,
}

impl<'a> Lark<'a> {
    pub fn new(vocabulary: &'a Vocabulary, spelling: Spelling) -> Self {
        Self { vocabulary, spelling, text: String::new(), count: 0, names: HashMap::new() }
    }

    /// The whole grammar.
    pub fn finish(self, start: &str) -> Expression {
        self.check_size(0)?;
        Ok(format!("start: {start}\n{}", self.text))
    }

    pub fn check_size(&self, more_bytes: usize) -> Result<(), String> {
        if self.text.len() + more_bytes > MAX_GRAMMAR_BYTES {
            return Err(format!("its grammar is larger than {MAX_GRAMMAR_BYTES} bytes"));
        }
        Ok(())
    }

    /// Defines a rule and returns its name.
    pub fn rule(&mut self, body: &str) -> String {
        self.shared("rule", "", body)
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.shared("TEXT", "", body)
    }

    /// A name for a rule that refers to itself, which [`Self::define`] must then give its body.
    pub fn declare(&mut self) -> String {
        self.new_name("rule")
    }

    pub fn define(&mut self, head: &str, body: &str) {
        self.text.extend([head, ": ", body, "\n"]);
    }

    fn new_name(&mut self, kind: &str) -> String {
        self.count += 1;
        format!("{kind}{}", self.count)
    }

    fn shared(&mut self, kind: &str, attributes: &str, body: &str) -> String {
        let definition = [kind, attributes, body].concat();
        if let Some(name) = self.names.get(&definition) {
            return name.clone();
        }
        let name = self.new_name(kind);
        self.define(&format!("{name}{attributes}"), body);
        self.names.insert(definition, name.clone());
        name
    }

    pub fn json(&mut self, schema: &Value, keywords: Unenforceable) -> Expression {
        self.check_size(0)?;
        Ok(self.rule(&schema::expression(schema, keywords)?))
    }

    /// An expression for exactly `text`, with its markers as the tokens that the model knows.
    pub fn literal(&self, text: &str) -> String {
        let mut pieces = Vec::new();
        let (mut plain, mut rest) = (String::new(), text);
        while let Some(character) = rest.chars().next() {
            if let Some(marker) = self.vocabulary.leading_marker(rest.as_bytes()) {
                pieces.extend((!plain.is_empty()).then(|| quoted(&std::mem::take(&mut plain))));
                pieces.push(format!("<[{}]>", marker.id));
                rest = &rest[marker.text.len()..];
            } else {
                plain.push(character);
                rest = &rest[character.len_utf8()..];
            }
        }
        pieces.extend((!plain.is_empty() || pieces.is_empty()).then(|| quoted(&plain)));
        pieces.join(" ")
    }

    /// An expression for the terminal `text`, up to and including the first `end`.
    pub fn text_then(&mut self, text: &str, end: &str) -> String {
        let ending = self.literal(end);
        if ending == quoted(end) {
            return self.shared("rule", "[lazy]", &format!("{text} {ending}"));
        }
        // Spelled out, the marker would end the text for the parser but not for the grammar.
        let end = end.trim_start();
        let without = format!("({text}) & ~({ANY_TEXT} {} {ANY_TEXT})", quoted(end));
        format!("{} {}", self.terminal(&without), self.literal(end))
    }

    /// The white space that the template writes as `usual`.
    pub fn gap(&self, usual: &str) -> String {
        match self.spelling {
            Spelling::Exact => quoted(usual),
            Spelling::Tolerant => SPACE.into(),
        }
    }

    /// `usual`, or where the spelling is tolerant also `other`.
    pub fn tolerate(&self, usual: &str, other: &str) -> String {
        match self.spelling {
            Spelling::Exact => usual.into(),
            Spelling::Tolerant => format!("({usual} | {other})"),
        }
    }

    /// What the parser can do without.
    pub fn droppable(&self, usual: &str) -> String {
        self.tolerate(usual, "\"\"")
    }

    /// For a call whose name follows its marker at once: a sentence may follow a marker too.
    pub fn or_prose(&self, call: &str) -> String {
        self.tolerate(call, r#"/[ `'".,){<]/"#)
    }
}

pub(crate) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}
