//! Arguments in any order, and in any spelling that the parser reads as the same value.

use std::collections::HashMap;

use regex_syntax::hir::{Hir, HirKind};
use serde_json::{Value, json};

use super::lark::{ANY_TEXT, Expression, Lark, quoted};
use super::notation::Notation;
use super::schema::{self, Unenforceable, has_only};
use crate::parse::{ArgumentTags, is_bare_key};
use crate::types::{Types, resolve};

/// The parser remembers which keys it has seen in the bits of one word.
const MAX_TRACKED_KEYS: usize = 63;
/// Unions within unions, which references can make endless.
const MAX_UNION_DEPTH: usize = 4;
/// The parser takes a line break in a string, and an unknown escape, as they are.
const STRING: &str = r#"/"([^"\\\x00-\x08\x0B\x0C\x0E-\x1F]|\\[^u]|\\u[0-9a-fA-F]{4})*"/"#;
const SINGLE_QUOTED: &str = r#"/'([^'\\]|\\[^u]|\\u[0-9a-fA-F]{4})*'/"#;
/// LFM2 does not escape the quotes inside a keyword argument.
const UNESCAPED: &str = r#"/"([^"\\]|\\.|"+[^",)\\\s]|"+ [^",)\\\s])*"+/ | /'([^'\\]|\\.|'+[^',)\\\s]|'+ [^',)\\\s])*'+/"#;
const UNLISTED_KEY: &str = r#"/[^\s"'=:,(){}\[\]<>\\]{1,64}/"#;
const OBJECT: [&str; 4] = ["type", "properties", "required", "additionalProperties"];

/// One JSON object.
pub(super) fn json(lark: &mut Lark, parameters: &Value) -> Expression {
    Writer::new(lark, parameters, Dialect::Json).value(parameters)
}

/// The arguments in a syntax's own notation, with the white space after them.
pub(super) fn arguments(lark: &mut Lark, notation: &Notation, parameters: &Value) -> Expression {
    let described = resolve(parameters, parameters).unwrap_or(parameters);
    match *notation {
        Notation::Tagged(tags) => {
            let mut writer = Writer::new(lark, parameters, Dialect::Python);
            writer.members(described, "", &mut |writer, key, schema| {
                let [open, close] = [tags.key, tags.key_end].map(|tag| writer.lark.literal(tag));
                let key = key.bare();
                let value = match tags.value {
                    "" => String::new(),
                    tag => format!("{} {}", writer.gap, writer.lark.literal(tag)),
                };
                Ok(format!("{open} {key} {close} {value} {}", writer.tagged(tags, schema, 0)?))
            })
        }
        Notation::Keywords(keywords) => {
            let dialect = keywords.raw_quote.map_or(Dialect::Python, Dialect::RawQuotes);
            let mut writer = Writer::new(lark, parameters, dialect);
            writer.members(described, ",", &mut |writer, key, schema| {
                let is_text = schema["type"] == "string" && has_only(schema, &["type"]);
                let value = match dialect {
                    Dialect::Python if is_text => writer.lark.terminal(UNESCAPED),
                    _ => writer.value(schema)?,
                };
                // Only `key=` tells the parser that such a string has ended.
                let label = match dialect {
                    Dialect::Python => {
                        format!("{} {gap} \"=\" {gap}", key.bare(), gap = writer.gap)
                    }
                    _ => writer.label(key),
                };
                Ok(format!("{label} {value}"))
            })
        }
    }
}

/// How values are written. Each later one includes those before.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Dialect {
    Json,
    /// Also single quotes, `True`, `None`, and keys with no quotes.
    Python,
    /// Also strings between these marks, with nothing escaped.
    RawQuotes(&'static str),
}

enum Key<'a> {
    Listed(&'a str),
    /// A terminal for any that is not listed.
    Other(String),
}

impl Key<'_> {
    fn bare(&self) -> String {
        match self {
            Self::Listed(key) => quoted(key),
            Self::Other(terminal) => terminal.clone(),
        }
    }
}

type Member<'m, 'a, 'v> = &'m mut dyn FnMut(&mut Writer<'a, 'v>, &Key, &Value) -> Expression;

struct Writer<'a, 'v> {
    lark: &'a mut Lark<'v>,
    root: &'a Value,
    dialect: Dialect,
    gap: String,
    /// The rule for each reference met so far, and under the empty one for any value.
    references: HashMap<String, String>,
}

impl<'a, 'v> Writer<'a, 'v> {
    fn new(lark: &'a mut Lark<'v>, root: &'a Value, dialect: Dialect) -> Self {
        Self { gap: lark.gap(""), lark, root, dialect, references: HashMap::new() }
    }

    /// Each listed key at most once, and the required ones exactly once.
    fn members(
        &mut self,
        schema: &Value,
        separator: &str,
        member: Member<'_, 'a, 'v>,
    ) -> Expression {
        self.lark.check_size(0)?;
        let required = schema["required"].as_array().map_or(&[][..], Vec::as_slice);
        let is_required = |key: &str| required.iter().any(|name| name == key);
        let mut listed: Vec<_> = schema["properties"].as_object().into_iter().flatten().collect();
        listed.retain(|(_, schema)| **schema != false);
        listed.sort_by_key(|(key, _)| !is_required(key));
        let tracked = listed.len().min(MAX_TRACKED_KEYS);
        let needed = listed[..tracked].iter().filter(|(key, _)| is_required(key)).count();

        let (next, rest) = (self.lark.declare(), self.lark.declare());
        let mut options = Vec::new();
        for (bit, (key, schema)) in listed.iter().enumerate() {
            let member = member(self, &Key::Listed(key), schema)?;
            options.push(match bit < tracked {
                true => format!("{member} {rest}::set_bit({bit}) %if bit_clear({bit})"),
                false => format!("{member} {rest}::_"),
            });
        }
        let others = &schema["additionalProperties"];
        let lists_all = !listed.is_empty() && schema::only_lists_properties(schema);
        if *others != false && !lists_all {
            let keys = listed.iter().map(|(key, _)| format!(" & ~({})", quoted(key)));
            let key = self.lark.terminal(&format!("{UNLISTED_KEY}{}", keys.collect::<String>()));
            options.push(format!("{} {rest}::_", member(self, &Key::Other(key), others)?));
        }
        if options.is_empty() {
            return Ok("\"\"".into());
        }
        let when = |condition: bool, text: String| if condition { text } else { String::new() };
        let is_whole = when(needed > 0, format!("%if is_ones([0:{needed}])"));
        let has_more = when(options.len() == tracked, format!("%if not(is_ones([0:{tracked}]))"));
        let gap = &self.gap;
        let separator = when(!separator.is_empty(), format!("{} {gap}", quoted(separator)));
        self.lark.define(&format!("{next}::_"), &options.join(" | "));
        let ending = format!("{gap} {is_whole} | {gap} {separator} {next}::_ {has_more}");
        self.lark.define(&format!("{rest}::_"), &ending);
        Ok(self.lark.rule(&format!("{next}::0x0{}", when(needed == 0, " | \"\"".into()))))
    }

    /// A key, and what stands between it and its value.
    fn label(&mut self, key: &Key) -> String {
        let mut spellings = match key {
            Key::Listed(key) => self.spellings(&Value::from(*key)),
            Key::Other(key) => {
                vec![self.lark.terminal(&format!(r#""\"" {key} "\"" | "'" {key} "'""#))]
            }
        };
        let is_bare = !matches!(key, Key::Listed(key) if !is_bare_key(key));
        spellings.extend((self.dialect != Dialect::Json && is_bare).then(|| key.bare()));
        let assign = if self.dialect == Dialect::Json { "\":\"" } else { "/[:=]/" };
        format!("({}) {gap} {assign} {gap}", spellings.join(" | "), gap = self.gap)
    }

    /// The ways to write one value that is no array or object.
    fn spellings(&self, value: &Value) -> Vec<String> {
        let mut texts = vec![value.to_string()];
        match (value, self.dialect) {
            (_, Dialect::Json) => {}
            (Value::Null, _) => texts.push("None".into()),
            (Value::Bool(truth), _) => texts.push(if *truth { "True" } else { "False" }.into()),
            (Value::String(text), _) if !text.contains(['\'', '\\']) => {
                texts.push(format!("'{text}'"));
            }
            _ => {}
        }
        let mut spellings: Vec<String> = texts.iter().map(|text| quoted(text)).collect();
        if let (Value::String(text), Dialect::RawQuotes(quote)) = (value, self.dialect) {
            spellings.push(self.lark.literal(&[quote, text, quote].concat()));
        }
        spellings
    }

    fn one_of(&mut self, values: &[Value]) -> String {
        let spellings: Vec<String> = values.iter().flat_map(|each| self.spellings(each)).collect();
        self.lark.rule(&spellings.join(" | "))
    }

    fn value(&mut self, schema: &Value) -> Expression {
        if !schema.is_object() || has_only(schema, &[]) {
            return self.any_value();
        }
        if let Some(reference) = schema["$ref"].as_str().filter(|_| has_only(schema, &["$ref"])) {
            let target = resolve(schema, self.root).ok_or("a reference leads nowhere")?;
            return self.once(reference, target);
        }
        if let Some(branches) = branches(schema) {
            let options = branches.iter().map(|branch| self.value(branch));
            let options = options.collect::<Result<Vec<_>, _>>()?;
            return Ok(self.lark.rule(&options.join(" | ")));
        }
        if let Some(values) = scalars(schema) {
            return Ok(self.one_of(&values));
        }
        let listing = schema.get("properties").map(|_| "object");
        match schema["type"].as_str().or(listing).unwrap_or_default() {
            "null" => Ok(self.one_of(&[Value::Null])),
            "boolean" => Ok(self.one_of(&[true.into(), false.into()])),
            "string" => self.string(schema),
            "array" if has_only(schema, &["type", "items", "minItems", "maxItems"]) => {
                self.array(schema)
            }
            // JSON that may have any key is best left to llguidance, which knows their escapes.
            "object"
                if has_only(schema, &OBJECT)
                    && (self.dialect != Dialect::Json || is_closed(schema)) =>
            {
                let members = self.members(schema, ",", &mut |writer, key, schema| {
                    Ok(format!("{} {}", writer.label(key), writer.value(schema)?))
                })?;
                Ok(self.lark.rule(&format!(r#""{{" {} {members} "}}""#, self.gap)))
            }
            _ => self.as_json(schema),
        }
    }

    fn as_json(&mut self, schema: &Value) -> Expression {
        if !std::ptr::eq(schema, self.root) && schema::refers_past_definitions(schema) {
            return self.any_value();
        }
        self.lark.json(&schema::standing_alone(schema, self.root), Unenforceable::Ignore)
    }

    fn any_value(&mut self) -> Expression {
        if self.dialect == Dialect::Json {
            return self.lark.json(&json!({}), Unenforceable::Ignore);
        }
        let types = ["string", "number", "boolean", "null", "array", "object"];
        self.once("", &json!({"type": types}))
    }

    /// The rule for a schema that may contain itself.
    fn once(&mut self, reference: &str, schema: &Value) -> Expression {
        if let Some(name) = self.references.get(reference) {
            return Ok(name.clone());
        }
        let name = self.lark.declare();
        self.references.insert(reference.into(), name.clone());
        let body = self.value(schema)?;
        self.lark.define(&name, &body);
        Ok(name)
    }

    fn string(&mut self, schema: &Value) -> Expression {
        let mut options = Vec::new();
        if has_only(schema, &["type"]) {
            options.push(self.lark.terminal(STRING));
            if self.dialect != Dialect::Json {
                options.push(self.lark.terminal(SINGLE_QUOTED));
            }
        } else {
            options.push(self.as_json(schema)?);
            if self.dialect != Dialect::Json && schema.get("format").is_none() {
                let text = self.raw_text(schema);
                options.push(self.lark.terminal(&format!(r#""'" ({text} & /[^'\\]*/) "'""#)));
            }
        }
        if let Dialect::RawQuotes(quote) = self.dialect {
            let text = self.raw_text(schema);
            options.push(format!(
                "{} {}",
                self.lark.literal(quote),
                self.lark.text_then(&text, quote)
            ));
        }
        Ok(self.lark.rule(&options.join(" | ")))
    }

    /// A terminal for a string with no escapes, held to its length and its pattern.
    fn raw_text(&mut self, schema: &Value) -> String {
        let (least, most) = (schema["minLength"].as_u64(), schema["maxLength"].as_u64());
        let most = most.map(|most| most.to_string());
        let length = (least.is_some() || most.is_some())
            .then(|| format!("/(?s:.{{{},{}}})/", least.unwrap_or(0), most.unwrap_or_default()));
        let pattern = schema["pattern"].as_str().and_then(whole_text_pattern);
        let demands: Vec<String> = length.into_iter().chain(pattern).collect();
        if demands.is_empty() { ANY_TEXT.into() } else { self.lark.terminal(&demands.join(" & ")) }
    }

    fn array(&mut self, schema: &Value) -> Expression {
        if schema["items"].is_array() {
            return self.as_json(schema);
        }
        let (item, gap) = (self.value(&schema["items"])?, &self.gap);
        let (least, most) = (schema["minItems"].as_u64().unwrap_or(0), schema["maxItems"].as_u64());
        if most.is_some_and(|most| most < least.max(1)) {
            return self.as_json(schema);
        }
        let later = self.lark.rule(&format!(r#""," {gap} {item} {gap}"#));
        let later = match (least.saturating_sub(1), most.map(|most| most - 1)) {
            (_, Some(0)) => String::new(),
            (least, Some(most)) => format!("{later}{{{least},{most}}}"),
            (least, None) => format!("{later}{{{least},}}"),
        };
        let optional = if least == 0 { "?" } else { "" };
        Ok(self.lark.rule(&format!(r#""[" {gap} ({item} {gap} {later}){optional} "]""#)))
    }

    /// A value between tags, and the tag that closes it. A string has no quotes there.
    fn tagged(&mut self, tags: &ArgumentTags, schema: &Value, depth: usize) -> Expression {
        let schema = resolve(schema, self.root).unwrap_or(schema);
        let is_text = Types::of(schema, self.root).includes(Types::STRING);
        if let Some(branches) = branches(schema).filter(|_| is_text && depth < MAX_UNION_DEPTH) {
            let options = branches.iter().map(|branch| self.tagged(tags, branch, depth + 1));
            let options = options.collect::<Result<Vec<_>, _>>()?;
            return Ok(self.lark.rule(&options.join(" | ")));
        }
        let (padding, close) = (quoted(tags.padding), self.lark.literal(tags.value_end));
        let value = match scalars(schema) {
            Some(values) => {
                let spell = |value: &Value| match value {
                    Value::String(text) => vec![quoted(text)],
                    other => self.spellings(other),
                };
                format!("({})", values.iter().flat_map(spell).collect::<Vec<_>>().join(" | "))
            }
            None if is_text => {
                let text = match self.raw_text(schema) {
                    any if any == ANY_TEXT => any,
                    text => format!("{padding} {text}"),
                };
                return Ok(self.lark.text_then(&text, &[tags.padding, tags.value_end].concat()));
            }
            None => self.value(schema)?,
        };
        // The parser does without a closing tag where the next tag is on a new line.
        Ok(self.lark.rule(&format!("({padding})? {value} ({padding} ({close})? | {close})")))
    }
}

fn is_closed(object: &Value) -> bool {
    let has_listing = object["properties"].as_object().is_some_and(|listed| !listed.is_empty());
    object["additionalProperties"] == false || has_listing && schema::only_lists_properties(object)
}

/// The schemas of which a value has to meet one, if that is all that `schema` says.
fn branches(schema: &Value) -> Option<Vec<Value>> {
    let only = |keyword| schema[keyword].as_array().filter(|_| has_only(schema, &[keyword]));
    let with_type = |name: &Value| {
        let mut branch = schema.clone();
        branch["type"] = name.clone();
        branch
    };
    let by_type = schema["type"].as_array().filter(|_| scalars(schema).is_none());
    (only("anyOf").or(only("allOf").filter(|parts| parts.len() == 1)).cloned())
        .or_else(|| Some(by_type?.iter().map(with_type).collect()))
        .filter(|branches| !branches.is_empty())
}

/// The values of an `enum` or a `const`, if none is an array or an object.
fn scalars(schema: &Value) -> Option<Vec<Value>> {
    let values =
        schema["enum"].as_array().cloned().or(schema.get("const").map(|it| vec![it.clone()]))?;
    let is_scalar = |value: &Value| !value.is_array() && !value.is_object();
    (!values.is_empty() && values.iter().all(is_scalar)).then_some(values)
}

/// A Lark expression for the texts in which a schema's `pattern` is found; `None` if it has an
/// anchor anywhere but at its ends.
fn whole_text_pattern(pattern: &str) -> Option<String> {
    let tree = regex_syntax::parse(pattern).ok()?;
    let parts = match tree.kind() {
        HirKind::Concat(parts) => &parts[..],
        _ => std::slice::from_ref(&tree),
    };
    let is_anchor =
        |part: Option<&Hir>| part.is_some_and(|it| matches!(it.kind(), HirKind::Look(_)));
    let start = pattern.strip_prefix('^').filter(|_| is_anchor(parts.first()));
    let inner = start.unwrap_or(pattern);
    let end = inner.strip_suffix('$').filter(|_| is_anchor(parts.last()));
    let inner = end.unwrap_or(inner);
    regex_syntax::parse(inner).ok().filter(|tree| tree.properties().look_set().is_empty())?;
    let [before, after] = [start, end].map(|anchor| if anchor.is_some() { "" } else { "(?s:.*)" });
    Some(format!("/{before}(?:{}){after}/", llguidance::regex_to_lark(inner, "dw")))
}
