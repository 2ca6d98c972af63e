//! JSON as Python's `json.dumps` writes it, which is what models were trained on.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, ErrorKind, Value};
use serde_json::Value as Json;

use crate::tokenizer::GUARD;

struct Style {
    ascii: bool,
    sort_keys: bool,
    indent: Option<String>,
    item_separator: String,
    key_separator: String,
}

/// The `tojson` filter of transformers.
pub(crate) fn tojson(value: &Value, ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent = options.get::<Option<Value>>("indent")?.map(|indent| match indent.as_usize() {
        Some(width) => " ".repeat(width),
        None => indent.to_string(),
    });
    let (item_separator, key_separator) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => {
            (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string())
        }
        None => (if indent.is_some() { "," } else { ", " }.to_owned(), ": ".to_owned()),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ascii).unwrap_or(false);
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    options.assert_all_used()?;
    Style { ascii, sort_keys, indent, item_separator, key_separator }.write(value, 0)
}

/// `json.dumps(value, ensure_ascii=False)`.
pub(crate) fn dumps(value: &Json) -> String {
    let (item_separator, key_separator) = (", ".to_owned(), ": ".to_owned());
    let style =
        Style { ascii: false, sort_keys: false, indent: None, item_separator, key_separator };
    style.write(&to_value(value), 0).unwrap_or_else(|_| value.to_string())
}

pub(crate) fn to_value(json: &Json) -> Value {
    match json {
        Json::Null => ().into(),
        Json::Bool(truth) => (*truth).into(),
        Json::Number(number) => {
            (number.as_i128().map(Value::from)).unwrap_or_else(|| number.as_f64().into())
        }
        Json::String(text) => text.into(),
        Json::Array(items) => to_list(items),
        Json::Object(members) => {
            Value::from_pairs(members.iter().map(|(key, value)| (key, to_value(value))))
        }
    }
}

pub(crate) fn to_list(items: &[Json]) -> Value {
    items.iter().map(to_value).collect()
}

impl Style {
    fn write(&self, value: &Value, depth: usize) -> Result<String, Error> {
        Ok(match value.kind() {
            ValueKind::None => "null".to_owned(),
            ValueKind::Bool => value.is_true().to_string(),
            ValueKind::Number => python_str(value),
            ValueKind::String => self.quote(value.as_str().unwrap_or_default()),
            ValueKind::Seq | ValueKind::Iterable => {
                let items = value.try_iter()?.map(|item| self.write(&item, depth + 1));
                self.enclose('[', &items.collect::<Result<Vec<_>, _>>()?, ']', depth)
            }
            ValueKind::Map => {
                let mut keys: Vec<Value> = value.try_iter()?.collect();
                if self.sort_keys {
                    keys.sort();
                }
                let mut members = Vec::new();
                for key in keys {
                    let item = self.write(&value.get_item(&key)?, depth + 1)?;
                    members.push(self.quote(&key.to_string()) + &self.key_separator + &item);
                }
                self.enclose('{', &members, '}', depth)
            }
            kind => {
                return Err(Error::new(ErrorKind::InvalidOperation, format!("{kind} is not JSON")));
            }
        })
    }

    fn enclose(&self, open: char, items: &[String], close: char, depth: usize) -> String {
        let line = |depth| match &self.indent {
            Some(indent) if !items.is_empty() => format!("\n{}", indent.repeat(depth)),
            _ => String::new(),
        };
        let (inner, outer) = (line(depth + 1), line(depth));
        let items = items.join(&format!("{}{inner}", self.item_separator));
        format!("{open}{inner}{items}{outer}{close}")
    }

    fn quote(&self, text: &str) -> String {
        let quoted = Json::from(text).to_string();
        if !self.ascii {
            return quoted;
        }
        let mut ascii = String::new();
        for character in quoted.chars() {
            if character.is_ascii() || GUARD.contains(character) {
                ascii.push(character);
            } else {
                let mut units = [0; 2];
                let units = character.encode_utf16(&mut units).iter();
                ascii.extend(units.map(|unit| format!("\\u{unit:04x}")));
            }
        }
        ascii
    }
}

/// Python's `str(value)`.
pub(crate) fn python_str(value: &Value) -> String {
    let is_float = value.kind() == ValueKind::Number && !value.is_integer();
    let number = is_float.then(|| f64::try_from(value.clone()).ok()).flatten();
    number.map_or_else(|| value.to_string(), float)
}

/// Rust and Python switch to an exponent at the same sizes; Python signs and pads it.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').map(|(digits, exponent)| (digits, exponent.parse::<i32>())) {
        Some((digits, Ok(exponent))) => format!("{digits}e{exponent:+03}"),
        _ => text,
    }
}
