//! Checks JSON schemas from outside before the grammar compiler sees them.

use std::collections::{HashMap, HashSet};

use serde_json::{Value, json};

use crate::types::{Types, resolve};

const MAX_DEPTH: usize = 100;
/// The compiler spends memory on every item or property that a bound counts, and again for each
/// reference that it has to expand.
pub(super) const MAX_COUNT: f64 = 10_000.0;
const MAX_TOTAL_COUNT: f64 = 2e6;
pub(super) const COUNTS: [&str; 4] = ["minItems", "maxItems", "minProperties", "maxProperties"];
/// No reply is long enough for a schema whose shortest value has more characters.
const MAX_SHORTEST: f64 = 1e6;
/// The compiler counts in 64 bits with a sign, and rounds through a float on the way.
const MAX_BOUND: f64 = 9.223e18;
/// Keywords whose values are data, and keywords whose keys are names.
const DATA: [&str; 4] = ["const", "enum", "default", "examples"];
pub(super) const NAMED_SCHEMAS: [&str; 4] =
    ["properties", "patternProperties", "$defs", "definitions"];
/// Keywords that put no demand on a value.
pub(super) const REMARKS: [&str; 6] =
    ["description", "title", "default", "examples", "$schema", "$comment"];
pub(crate) const DEFINITIONS: [&str; 2] = ["$defs", "definitions"];

/// What to do about keywords that no grammar can enforce, such as `uniqueItems`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unenforceable {
    Refuse,
    Ignore,
}

/// The Lark expression for JSON that follows `schema`.
pub(crate) fn expression(schema: &Value, unenforceable: Unenforceable) -> Result<String, String> {
    let survey = Survey::of(schema)?;
    let mut schema = match schema {
        Value::Object(_) => schema.clone(),
        Value::Bool(true) => json!({}),
        _ => return Err("the schema must be a JSON object".into()),
    };
    let lenient = unenforceable == Unenforceable::Ignore;
    let as_any_of = lenient || !survey.choices_may_overlap;
    if !survey.combines_objects && !survey.choices_may_overlap {
        close_objects(&mut schema);
    }
    narrow_bounds(&mut schema);
    // Given freedom with white space, weak models spend their tokens on it.
    schema["x-guidance"] = json!({
        "whitespace_flexible": false, "item_separator": ", ?", "key_separator": ": ?",
        "lenient": lenient, "coerce_one_of": as_any_of,
    });
    Ok(format!("%json {schema}"))
}

pub(crate) fn check(schema: &Value) -> Result<(), String> {
    Survey::of(schema).map(drop)
}

pub(crate) fn has_only(schema: &Value, keywords: &[&str]) -> bool {
    let known = [keywords, &REMARKS, &DEFINITIONS].concat();
    schema.as_object().is_some_and(|schema| schema.keys().all(|key| known.contains(&key.as_str())))
}

/// Whether `schema` says no more than which properties there are, and which of them are required.
pub(crate) fn only_lists_properties(schema: &Value) -> bool {
    has_only(schema, &["type", "properties", "required"])
        && required(schema).into_iter().all(|name| schema["properties"].get(name).is_some())
}

/// Whether a reference would point elsewhere once an argument's schema stands alone.
pub(super) fn refers_past_definitions(schema: &Value) -> bool {
    let is_definition = |target: &str| {
        DEFINITIONS.iter().any(|section| target.starts_with(&format!("#/{section}/")))
    };
    match schema {
        Value::Array(items) => items.iter().any(refers_past_definitions),
        Value::Object(members) => {
            schema["$ref"].as_str().is_some_and(|target| !is_definition(target))
                || members.values().any(refers_past_definitions)
        }
        _ => false,
    }
}

/// A part of `root`, with the definitions that it may refer to.
pub(super) fn standing_alone(part: &Value, root: &Value) -> Value {
    let mut alone = part.clone();
    if part.to_string().contains("\"$ref\"") {
        for (section, definitions) in DEFINITIONS.iter().filter_map(|it| Some((it, root.get(it)?)))
        {
            alone[section] = definitions.clone();
        }
    }
    alone
}

/// Holds objects to the properties that they list. More would be valid, but a model that may
/// invent them often does not stop.
fn close_objects(schema: &mut Value) {
    let has_properties = schema["properties"].as_object().is_some_and(|listed| !listed.is_empty());
    if has_properties && only_lists_properties(schema) {
        schema["additionalProperties"] = false.into();
    }
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        match (keyword.as_str(), value) {
            ("items", items) => close_objects(items),
            ("anyOf" | "oneOf", Value::Array(parts)) => parts.iter_mut().for_each(close_objects),
            (keyword, Value::Object(named)) if NAMED_SCHEMAS.contains(&keyword) => {
                named.values_mut().for_each(close_objects);
            }
            _ => {}
        }
    }
}

/// Generators spell out the limits of a type, such as a 64-bit integer's, which the compiler cannot
/// take. Whatever lies within narrower bounds is still valid.
fn narrow_bounds(schema: &mut Value) {
    schema.as_array_mut().into_iter().flatten().for_each(narrow_bounds);
    for (keyword, value) in schema.as_object_mut().into_iter().flatten() {
        let number = value.as_f64().unwrap_or(0.0);
        match (keyword.as_str(), value) {
            ("maximum" | "exclusiveMaximum", bound) if number > MAX_BOUND => {
                *bound = MAX_BOUND.into()
            }
            ("minimum" | "exclusiveMinimum", bound) if number < -MAX_BOUND => {
                *bound = (-MAX_BOUND).into()
            }
            (keyword, Value::Object(named)) if NAMED_SCHEMAS.contains(&keyword) => {
                named.values_mut().for_each(narrow_bounds);
            }
            (keyword, _) if DATA.contains(&keyword) => {}
            (_, value) => narrow_bounds(value),
        }
    }
}

struct Survey<'a> {
    root: &'a Value,
    targets: HashMap<&'a str, &'a Value>,
    /// The shortest value of each reference's target, as far as it is known.
    shortest: HashMap<&'a str, f64>,
    references: usize,
    total_count: f64,
    /// Whether a value might meet two branches of some `oneOf`.
    choices_may_overlap: bool,
    /// Whether two schemas might describe one object.
    combines_objects: bool,
}

impl<'a> Survey<'a> {
    fn of(root: &'a Value) -> Result<Self, String> {
        let mut survey = Self {
            root,
            targets: HashMap::new(),
            shortest: HashMap::new(),
            references: 0,
            total_count: 0.0,
            choices_may_overlap: false,
            combines_objects: false,
        };
        survey.visit(root, 0)?;
        if survey.total_count * (1 + survey.references) as f64 > MAX_TOTAL_COUNT {
            return Err("the schema's bounds on items and properties add up to too many".into());
        }
        survey.check_that_a_value_fits()?;
        Ok(survey)
    }

    fn visit(&mut self, schema: &'a Value, depth: usize) -> Result<(), String> {
        if depth > MAX_DEPTH {
            return Err(format!("the schema is nested more than {MAX_DEPTH} deep"));
        }
        if let Some(reference) = schema["$ref"].as_str() {
            if !reference.starts_with('#') {
                return Err(format!("{reference:?} is outside the schema, and nothing is fetched"));
            }
            self.references += 1;
            self.targets.extend(resolve(schema, self.root).map(|target| (reference, target)));
        }
        for keyword in COUNTS {
            let count = bound(schema, keyword);
            if count > MAX_COUNT {
                return Err(format!("{keyword} may be at most {MAX_COUNT}"));
            }
            self.total_count += count;
        }
        if let Some(branches) = schema["oneOf"].as_array() {
            self.choices_may_overlap |= !self.are_told_apart(branches);
        }
        let has = |keywords: &[&str]| keywords.iter().any(|keyword| schema.get(keyword).is_some());
        let own_demands = ["properties", "required", "minProperties", "items", "enum", "const"];
        self.combines_objects |=
            has(&["allOf"]) || (has(&["$ref", "anyOf", "oneOf"]) && has(&own_demands));
        let mut children: Vec<&Value> = schema.as_array().into_iter().flatten().collect();
        for (keyword, value) in schema.as_object().into_iter().flatten() {
            match value.as_object() {
                Some(named) if NAMED_SCHEMAS.contains(&keyword.as_str()) => {
                    children.extend(named.values());
                }
                _ if DATA.contains(&keyword.as_str()) => {}
                _ => children.push(value),
            }
        }
        children.into_iter().try_for_each(|child| self.visit(child, depth + 1))
    }

    /// Whether the branches are objects with a required tag that has another constant in each.
    fn are_told_apart(&self, branches: &[Value]) -> bool {
        let branches: Vec<&Value> =
            branches.iter().map(|branch| resolve(branch, self.root).unwrap_or(branch)).collect();
        let tag_of = |branch: &Value, name: &str| {
            let is_tagged = branch["type"] == "object" && required(branch).contains(name);
            branch["properties"][name].get("const").filter(|_| is_tagged).map(Value::to_string)
        };
        branches.first().into_iter().flat_map(|first| required(first)).any(|name| {
            let tags: Option<HashSet<_>> = branches.iter().map(|each| tag_of(each, name)).collect();
            tags.is_some_and(|tags| tags.len() == branches.len())
        })
    }

    /// Every reference starts out as endless; each round shortens those that the last one allows.
    fn check_that_a_value_fits(&mut self) -> Result<(), String> {
        self.shortest = self.targets.keys().map(|name| (*name, f64::INFINITY)).collect();
        for _ in 0..MAX_DEPTH {
            let targets = self.targets.iter();
            let next = targets.map(|(name, target)| (*name, self.shortest(target))).collect();
            if std::mem::replace(&mut self.shortest, next) == self.shortest {
                break;
            }
        }
        match self.shortest(self.root) {
            f64::INFINITY => Err("the schema refers to itself without end, or too deeply".into()),
            length if length > MAX_SHORTEST => {
                Err(format!("the schema's shortest value has over {MAX_SHORTEST} characters"))
            }
            _ => Ok(()),
        }
    }

    /// A lower bound on the characters of a value that meets `schema`.
    fn shortest(&self, schema: &Value) -> f64 {
        let each = |keyword: &str| {
            schema[keyword].as_array().into_iter().flatten().map(|part| self.shortest(part))
        };
        let contents = match schema.get("type").map(|_| Types::of(schema, self.root)) {
            Some(Types::OBJECT) => {
                required(schema).iter().map(|name| self.shortest(&schema["properties"][name])).sum()
            }
            Some(Types::ARRAY) if bound(schema, "minItems") > 0.0 => {
                bound(schema, "minItems") * self.shortest(&schema["items"])
            }
            Some(Types::STRING) => bound(schema, "minLength"),
            _ => 0.0,
        };
        let target = schema["$ref"].as_str().and_then(|name| self.shortest.get(name)).copied();
        let choices = ["anyOf", "oneOf"].map(|keyword| each(keyword).reduce(f64::min));
        each("allOf")
            .chain(target)
            .chain(choices.into_iter().flatten())
            .fold(1.0 + contents, f64::max)
    }
}

fn bound(schema: &Value, keyword: &str) -> f64 {
    schema[keyword].as_f64().unwrap_or(0.0).max(0.0)
}

fn required(schema: &Value) -> HashSet<&str> {
    schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str).collect()
}
