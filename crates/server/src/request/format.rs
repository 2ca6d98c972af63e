//! Structured output, in OpenAI's, vLLM's and llama.cpp's spellings.

use kiln::OutputFormat;
use serde_json::Value;

use super::reader::Reader;
use crate::error::{ApiError, Result};
use crate::json::{Field, Object};

type ReadFormat = fn(&Field) -> Result<Option<OutputFormat>>;

const TOP_LEVEL: &[(&str, ReadFormat)] = &[
    ("response_format", response_format),
    ("guided_json", json),
    ("json_schema", json),
    ("guided_regex", regex),
    ("guided_choice", choice),
    ("guided_grammar", grammar),
    ("grammar", grammar),
];

/// The fields of `structured_outputs`.
const STRUCTURED: &[(&str, ReadFormat)] = &[
    ("json", json),
    ("json_object", json_object),
    ("regex", regex),
    ("choice", choice),
    ("grammar", grammar),
    ("structural_tag", unsupported),
    ("whitespace_pattern", unsupported),
];

impl Reader<'_> {
    /// The one format that a request asks for. `own` is the API's own field for it, if that is not
    /// `response_format`.
    pub fn format(&mut self, request: &Object, own: Option<Field>) -> Result<Option<OutputFormat>> {
        let mut fields: Vec<_> =
            own.map(|own| (own, response_format as ReadFormat)).into_iter().collect();
        fields.extend(present(request, TOP_LEVEL));
        if let Some(structured) = request.optional::<Object>("structured_outputs")? {
            fields.extend(present(&structured, STRUCTURED));
        }
        let mut found: Option<(String, OutputFormat)> = None;
        for (field, read) in fields {
            let Some(format) = read(&field)? else { continue };
            match &found {
                Some((other, earlier)) if strict(earlier.clone()) != strict(format.clone()) => {
                    return Err(field.invalid(format!("cannot be used together with {other}")));
                }
                _ => found = Some((field.path, format)),
            }
        }
        Ok(found.map(|(path, format)| {
            self.spellings.note("response_format", path);
            format
        }))
    }
}

/// The format that is refused if it cannot be enforced in full.
pub fn strict(format: OutputFormat) -> OutputFormat {
    match format {
        OutputFormat::LenientJsonSchema(schema) => OutputFormat::JsonSchema(schema),
        format => format,
    }
}

fn present<'a>(object: &Object<'a>, table: &[(&str, ReadFormat)]) -> Vec<(Field<'a>, ReadFormat)> {
    table.iter().filter_map(|&(key, read)| Some((object.field(key)?, read))).collect()
}

fn response_format(field: &Field) -> Result<Option<OutputFormat>> {
    let format: Object = field.read()?;
    match format.kind(&["text", "json_object", "json_schema"])? {
        "text" => Ok(None),
        "json_object" if format.field("schema").is_none() => Ok(Some(OutputFormat::JsonObject)),
        // Chat wraps the schema once more than the other APIs do.
        _ => {
            let holder = format.optional("json_schema")?.unwrap_or(format);
            let is_strict: bool = holder.or_default("strict")?;
            Ok(Some(match schema_format(&holder.required("schema")?)? {
                OutputFormat::JsonSchema(schema) if !is_strict => {
                    OutputFormat::LenientJsonSchema(schema)
                }
                format => format,
            }))
        }
    }
}

fn schema_format(schema: &Field) -> Result<OutputFormat> {
    match schema.value {
        Value::Object(_) | Value::Bool(_) => Ok(OutputFormat::JsonSchema(schema.value.clone())),
        _ => Err(schema.expected("a JSON schema")),
    }
}

/// A schema, or its JSON text.
fn json(field: &Field) -> Result<Option<OutputFormat>> {
    let Value::String(text) = field.value else { return schema_format(field).map(Some) };
    if text.len() > crate::limits::SCHEMA_TEXT_BYTES {
        return Err(field.invalid("the schema is too large to send as a string"));
    }
    let not_json = |reason| ApiError::invalid(&field.path, format!("not valid JSON: {reason}"));
    let value = serde_json::from_str(text).map_err(not_json)?;
    schema_format(&Field { value: &value, path: field.path.clone() }).map(Some)
}

fn json_object(field: &Field) -> Result<Option<OutputFormat>> {
    Ok(field.read::<bool>()?.then_some(OutputFormat::JsonObject))
}

fn regex(field: &Field) -> Result<Option<OutputFormat>> {
    Ok(Some(OutputFormat::Regex(field.read()?)))
}

fn choice(field: &Field) -> Result<Option<OutputFormat>> {
    Ok(Some(OutputFormat::Choice(field.read()?)))
}

/// SillyTavern sends an empty grammar for none.
fn grammar(field: &Field) -> Result<Option<OutputFormat>> {
    let text: String = field.read()?;
    let defines_root =
        |line: &str| line.split_once("::=").is_some_and(|(name, _)| name.trim() == "root");
    let is_gbnf = text.trim_start_matches('\u{feff}').lines().any(defines_root);
    let format = if is_gbnf { OutputFormat::Gbnf } else { OutputFormat::Lark };
    Ok((!text.is_empty()).then(|| format(text)))
}

fn unsupported(field: &Field) -> Result<Option<OutputFormat>> {
    Err(field.invalid("is not supported"))
}
