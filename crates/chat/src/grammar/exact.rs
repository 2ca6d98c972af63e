//! Arguments in a syntax's own notation, in the one order and spelling that its template writes.

use serde_json::Value;

use super::lark::{ANY_TEXT, Lark, quoted};
use super::notation::Notation;
use super::schema::{self, Unenforceable, has_only};
use crate::parse::is_bare_key;
use crate::types::Types;

/// How one argument is written.
struct Layout {
    /// Around the key.
    key: [String; 2],
    /// Around a string that is written as it is; `None` if strings are written as in JSON.
    string: Option<[String; 2]>,
    /// Around any other value.
    value: [String; 2],
    /// After a string or a value.
    end: &'static str,
    separator: &'static str,
    is_sorted: bool,
}

impl Layout {
    fn of(notation: &Notation) -> Self {
        match *notation {
            Notation::Tagged(tags) => {
                let gap = if tags.value.is_empty() { "" } else { tags.gap };
                let close = [tags.padding, tags.value_end].concat();
                Self {
                    key: [tags.key.into(), [tags.key_end, gap, tags.value].concat()],
                    string: Some([String::new(), close.clone()]),
                    value: [tags.padding.into(), close],
                    end: tags.gap,
                    separator: "",
                    is_sorted: false,
                }
            }
            Notation::Keywords(keywords) => Self {
                key: [String::new(), keywords.assign.into()],
                string: keywords.raw_quote.map(|quote| [quote.into(), quote.into()]),
                value: Default::default(),
                end: "",
                separator: keywords.separator,
                is_sorted: keywords.is_sorted,
            },
        }
    }
}

/// `None` if the notation cannot keep the schema.
pub(super) fn arguments(
    lark: &mut Lark,
    notation: &Notation,
    parameters: &Value,
    keywords: Unenforceable,
) -> Result<Option<String>, String> {
    let plain = ["type", "properties", "required", "additionalProperties"];
    let is_plain = has_only(parameters, &plain)
        && parameters["additionalProperties"] == false
        && !schema::refers_past_definitions(parameters);
    if !is_plain {
        return Ok(None);
    }
    let layout = Layout::of(notation);

    let mut properties: Vec<_> =
        parameters["properties"].as_object().into_iter().flatten().collect();
    if layout.is_sorted {
        properties.sort_by_key(|(key, _)| key.to_lowercase());
    }
    let required = parameters["required"].as_array().map_or(&[][..], Vec::as_slice);
    if !required.iter().all(|name| properties.iter().any(|(key, _)| name == *key)) {
        return Ok(None);
    }
    // Built from the last argument back: what may come first, and what may follow an argument.
    let (mut first, mut following) = (quoted(""), quoted(""));
    for (key, schema) in properties.into_iter().rev() {
        let value = value(lark, &layout, schema, parameters, keywords)?;
        let Some(value) = value.filter(|_| is_bare_key(key)) else { return Ok(None) };
        let [before, after] = &layout.key;
        let label = lark.literal(&format!("{before}{key}{after}"));
        let from_here = lark.rule(&format!("{label} {value} {} {following}", quoted(layout.end)));
        let after_another = format!("{} {from_here}", quoted(layout.separator));
        (first, following) = if required.iter().any(|name| name == key) {
            (from_here, lark.rule(&after_another))
        } else {
            let first = lark.rule(&format!("{from_here} | {first}"));
            (first, lark.rule(&format!("{after_another} | {following}")))
        };
    }
    Ok(Some(first))
}

fn value(
    lark: &mut Lark,
    layout: &Layout,
    schema: &Value,
    parameters: &Value,
    keywords: Unenforceable,
) -> Result<Option<String>, String> {
    if !schema.is_object() {
        return Ok(None);
    }
    match (Types::of(schema, parameters), &layout.string) {
        (Types::STRING, Some(marks)) => Ok(bare_string(lark, schema, marks, &layout.value[0])),
        (Types::BOOLEAN, None) if has_only(schema, &["type"]) => {
            Ok(Some(r#"("True" | "False")"#.into()))
        }
        _ => {
            let json = lark.json(&schema::standing_alone(schema, parameters), keywords)?;
            let [open, close] = layout.value.each_ref().map(|text| lark.literal(text));
            Ok(Some(format!("{open} {json} {close}")))
        }
    }
}

/// A string without escapes: any text, or one of an `enum`.
fn bare_string(
    lark: &mut Lark,
    schema: &Value,
    marks: &[String; 2],
    padding: &str,
) -> Option<String> {
    let [open, close] = marks;
    if !has_only(schema, &["type", "enum"]) {
        return None;
    }
    let Some(options) = schema.get("enum") else {
        return Some(format!("{} {}", lark.literal(open), lark.text_then(ANY_TEXT, close)));
    };
    let options: Vec<String> =
        options.as_array()?.iter().filter_map(Value::as_str).map(quoted).collect();
    let (open, close) = (lark.literal(&format!("{open}{padding}")), lark.literal(close));
    (!options.is_empty()).then(|| format!("{open} ({}) {close}", options.join(" | ")))
}
