//! Checks JSON schemas from outside before the grammar compiler sees them.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::types::{Types, resolve};

const MAX_DEPTH: usize = 100;
/// The compiler spends memory on every item or property that a bound counts.
const MAX_COUNT: f64 = 10_000.0;
const COUNTS: [&str; 4] = ["minItems", "maxItems", "minProperties", "maxProperties"];
/// Keywords whose values are data, and keywords whose keys are names.
const DATA: [&str; 4] = ["const", "enum", "default", "examples"];
const NAMED_SCHEMAS: [&str; 4] = ["properties", "patternProperties", "$defs", "definitions"];
/// One space, or a line break with its indent. Left unbounded, weak models never stop.
const WHITE_SPACE: &str = r" |\n[ \t]{0,20}";

/// What to do about keywords that no grammar can enforce, such as `uniqueItems`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Unenforceable {
    Refuse,
    Ignore,
}

/// The Lark expression for JSON that follows `schema`.
pub(super) fn expression(schema: &Value, unenforceable: Unenforceable) -> Result<String, String> {
    check(schema)?;
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err("the schema must be a JSON object".into()),
    };
    let lenient = unenforceable == Unenforceable::Ignore;
    schema["x-guidance"] =
        json!({"whitespace_pattern": WHITE_SPACE, "lenient": lenient, "coerce_one_of": lenient});
    Ok(format!("%json {schema}"))
}

pub(super) fn check(schema: &Value) -> Result<(), String> {
    let mut references = HashMap::new();
    inspect(schema, schema, 0, &mut references)?;
    // A reference is finite once its target is, given the references already known to be.
    for _ in 0..MAX_DEPTH {
        if is_finite(schema, schema, &references) {
            return Ok(());
        }
        let finite = references.iter().filter(|(_, target)| is_finite(target, schema, &references));
        let finite: Vec<&str> = finite.map(|(name, _)| *name).collect();
        if finite.is_empty() {
            return Err("the schema refers to itself without end, so no value can meet it".into());
        }
        for name in finite {
            references.remove(name);
        }
    }
    Err(format!("the schema's references are nested more than {MAX_DEPTH} deep"))
}

/// Applies the limits, and collects each reference with its target.
fn inspect<'a>(
    schema: &'a Value,
    root: &'a Value,
    depth: usize,
    references: &mut HashMap<&'a str, &'a Value>,
) -> Result<(), String> {
    if depth > MAX_DEPTH {
        return Err(format!("the schema is nested more than {MAX_DEPTH} deep"));
    }
    if let Some(reference) = schema["$ref"].as_str() {
        if !reference.starts_with('#') {
            return Err(format!("{reference:?} is outside the schema, and nothing is fetched"));
        }
        references.extend(resolve(schema, root).map(|target| (reference, target)));
    }
    let is_too_large = |keyword: &&str| schema[*keyword].as_f64().is_some_and(|n| n > MAX_COUNT);
    if let Some(keyword) = COUNTS.into_iter().find(is_too_large) {
        return Err(format!("{keyword} may be at most {MAX_COUNT}"));
    }
    let mut children: Vec<&Value> = schema.as_array().into_iter().flatten().collect();
    for (keyword, value) in schema.as_object().into_iter().flatten() {
        match value.as_object() {
            Some(named) if NAMED_SCHEMAS.contains(&keyword.as_str()) => {
                children.extend(named.values())
            }
            _ if DATA.contains(&keyword.as_str()) => {}
            _ => children.push(value),
        }
    }
    children.into_iter().try_for_each(|child| inspect(child, root, depth + 1, references))
}

/// Whether some value of finite size can meet `schema` without following an `unproven` reference.
fn is_finite(schema: &Value, root: &Value, unproven: &HashMap<&str, &Value>) -> bool {
    let finite = |part: &Value| is_finite(part, root, unproven);
    let list = |keyword: &str| schema[keyword].as_array();
    if schema["$ref"].as_str().is_some_and(|reference| unproven.contains_key(reference)) {
        return false;
    }
    let contents_are_finite = match schema.get("type").map(|_| Types::of(schema, root)) {
        Some(Types::OBJECT) => {
            let required = list("required").into_iter().flatten().filter_map(Value::as_str);
            let required: std::collections::HashSet<&str> = required.collect();
            required.into_iter().all(|name| finite(&schema["properties"][name]))
        }
        Some(Types::ARRAY) => {
            schema["minItems"].as_u64().unwrap_or(0) == 0 || finite(&schema["items"])
        }
        _ => true,
    };
    let mut choices = ["anyOf", "oneOf"].into_iter().filter_map(list);
    contents_are_finite
        && list("allOf").is_none_or(|parts| parts.iter().all(finite))
        && choices.all(|options| options.is_empty() || options.iter().any(finite))
}
