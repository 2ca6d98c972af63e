//! Writes the Lark grammar of an answer.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

use super::schema::{self, Unenforceable};
use super::{Vocabulary, calls};
use crate::reply::{Plan, Start};
use crate::syntax::{CallSyntax, harmony};
use crate::{Error, OutputFormat, Result};

const MAX_GRAMMAR_BYTES: usize = 1 << 20;
/// The name under which a request's own Lark grammar is included.
const INCLUDED: &str = "included";
pub(super) const ANY_TEXT: &str = "/(?s:.*)/";

/// A grammar being written.
pub(super) struct Lark<'a> {
    vocabulary: &'a Vocabulary,
    rules: Vec<String>,
    bytes: usize,
}

impl Lark<'_> {
    /// Defines a rule and returns its name.
    pub fn rule(&mut self, body: &str) -> String {
        self.rule_with("", body)
    }

    fn rule_with(&mut self, attributes: &str, body: &str) -> String {
        let name = format!("rule{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}\n"));
        self.bytes += body.len();
        name
    }

    pub fn json(
        &mut self,
        schema: &Value,
        keywords: Unenforceable,
    ) -> std::result::Result<String, String> {
        self.check_size()?;
        Ok(self.rule(&schema::expression(schema, keywords)?))
    }

    fn check_size(&self) -> std::result::Result<(), String> {
        if self.bytes > MAX_GRAMMAR_BYTES {
            return Err(format!("its grammar is larger than {MAX_GRAMMAR_BYTES} bytes"));
        }
        Ok(())
    }

    /// An expression for exactly `text`, with its markers as the tokens that the model knows.
    pub fn literal(&self, text: &str) -> String {
        let mut pieces = Vec::new();
        let (mut plain, mut rest) = (String::new(), text);
        while let Some(character) = rest.chars().next() {
            if let Some(marker) = self.vocabulary.leading_marker(rest) {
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

    fn terminal(&mut self, body: &str) -> String {
        let name = format!("TEXT{}", self.rules.len());
        self.rules.push(format!("{name}: {body}\n"));
        self.bytes += body.len();
        name
    }

    /// A terminal for what `text` matches and does not spell `marker`.
    fn text_without(&mut self, text: &str, marker: &str) -> String {
        self.terminal(&format!("{text} & ~({ANY_TEXT} {} {ANY_TEXT})", quoted(marker)))
    }

    /// An expression for the terminal `text`, up to and including the first `end`.
    pub fn text_then(&mut self, text: &str, end: &str) -> String {
        // A line break before the marker is the model's habit, which the parser does not demand.
        let end = end.trim_start();
        let ending = self.literal(end);
        if ending == quoted(end) {
            return self.rule_with("[lazy]", &format!("{text} {ending}"));
        }
        // Spelled out, the marker would end the text for the parser but not for the grammar.
        format!("{} {ending}", self.text_without(text, end))
    }

    /// A terminal for any text whose start the parser would not take for thinking or a call.
    pub fn free_text(&mut self, plan: &Plan) -> String {
        let thinking = plan.thinking.filter(|_| plan.start == Start::Turn).map(|tags| tags.open);
        let bare_call = (plan.syntax == CallSyntax::Llama).then_some("{");
        let barred = (thinking.into_iter().chain(bare_call))
            .map(|start| format!(r" & ~(/\s*/ {} {ANY_TEXT})", quoted(start)));
        self.terminal(&format!("{ANY_TEXT}{}", barred.collect::<String>()))
    }

    fn format(&mut self, format: &OutputFormat) -> std::result::Result<String, String> {
        match format {
            OutputFormat::JsonObject => {
                self.json(&json!({"type": "object"}), Unenforceable::Refuse)
            }
            OutputFormat::JsonSchema(schema) => self.json(schema, Unenforceable::Refuse),
            OutputFormat::Regex(pattern) => {
                // As in a schema's patterns, `\d` and `\w` are ASCII and not all of Unicode.
                Ok(self.rule(&format!("/{}/", llguidance::regex_to_lark(pattern, "dw"))))
            }
            OutputFormat::Choice(choices) if choices.is_empty() => Err("it has no choices".into()),
            OutputFormat::Choice(choices) => {
                // As one terminal, any number of choices is one item to the parser.
                let choices: Vec<String> = choices.iter().map(|choice| quoted(choice)).collect();
                Ok(self.terminal(&choices.join(" | ")))
            }
            OutputFormat::Lark(grammar) => {
                self.bytes += grammar.len();
                self.check_size()?;
                for inline in grammar.split("%json").skip(1) {
                    let mut values = serde_json::Deserializer::from_str(inline).into_iter();
                    values
                        .next()
                        .and_then(|value| value.ok())
                        .iter()
                        .try_for_each(schema::check)?;
                }
                Ok(format!("@{INCLUDED}"))
            }
        }
    }
}

pub(super) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}

/// The request's field that a fault of the whole grammar is blamed on.
pub(super) fn field(plan: &Plan) -> &'static str {
    if plan.must_call || plan.format.is_none() { "tools" } else { "response_format" }
}

/// The grammar of a constrained reply. Its thinking is left out: one token that no model has
/// stands for all of it, up to and including the closing marker.
pub(super) fn grammar(plan: &Plan, vocabulary: &Vocabulary) -> Result<TopLevelGrammar> {
    let mut lark = Lark { vocabulary, rules: Vec::new(), bytes: 0 };
    let is_harmony = plan.syntax == CallSyntax::Harmony;
    let format = plan.format.as_ref().filter(|_| !plan.must_call);
    let header = if is_harmony { lark.literal(harmony::ANSWER) } else { String::new() };
    let mut answers = Vec::new();
    if let Some(format) = format {
        let body = lark.format(format).map_err(|reason| Error::request(field(plan), reason))?;
        answers.push(format!("{header} {body}"));
    } else if plan.has_free_text() {
        let text = lark.free_text(plan);
        answers.push(format!("{header} {}", lark.text_without(&text, plan.syntax.opening())));
    }
    if !plan.tools.is_empty() {
        answers.push(calls::expression(&mut lark, plan)?);
    }
    let answer = lark.rule(&answers.join(" | "));
    lark.check_size().map_err(|reason| Error::request(field(plan), reason))?;

    let gap = if is_harmony { lark.literal(harmony::NEXT_MESSAGE) } else { r"/\n{1,2}/?".into() };
    let thought = format!("<[{}]> {gap}", vocabulary.thought_token());
    let start = match (plan.start, plan.thinking) {
        (Start::Thinking | Start::MidThinking, _) => format!("{thought} {answer}"),
        (Start::Turn, Some(markers)) => {
            // GLM-4.5 puts a line break before its marker.
            let open = format!("\"\\n\"? {}", lark.literal(markers.open));
            format!("({open} {thought})? {answer}")
        }
        _ => answer,
    };
    let mut grammar =
        TopLevelGrammar::from_lark(format!("start: {start}\n{}", lark.rules.concat()));
    if let Some(OutputFormat::Lark(text)) = format {
        let included = GrammarWithLexer::from_lark(text.clone());
        grammar.grammars.push(GrammarWithLexer { name: Some(INCLUDED.into()), ..included });
    }
    Ok(grammar)
}
