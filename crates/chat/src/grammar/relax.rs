//! Takes out of a schema what no grammar can enforce, and says what that was.

use std::collections::BTreeSet;
use std::fmt;

use serde_json::{Map, Value};

use super::schema::{COUNTS, MAX_COUNT, NAMED_SCHEMAS};

const TYPES: [&str; 7] = ["string", "number", "integer", "boolean", "null", "array", "object"];
/// The formats that llguidance knows.
const FORMATS: [&str; 10] =
    ["date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"];
const UNENFORCEABLE: [&str; 14] = [
    "uniqueItems",
    "not",
    "if",
    "then",
    "else",
    "contains",
    "minContains",
    "maxContains",
    "propertyNames",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "unevaluatedItems",
    "unevaluatedProperties",
];
const SUBSCHEMAS: [&str; 7] =
    ["items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf"];
const VALUES: [&str; 12] = [
    "$ref",
    "$anchor",
    "enum",
    "const",
    "minLength",
    "maxLength",
    "minimum",
    "maximum",
    "exclusiveMinimum",
    "exclusiveMaximum",
    "multipleOf",
    "$schema",
];

/// The keywords of a schema that are not enforced.
#[derive(Debug, Default)]
pub(crate) struct LeftFree(BTreeSet<&'static str>);

impl LeftFree {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Display for LeftFree {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&Vec::from_iter(self.0.iter().copied()).join(", "))
    }
}

/// A schema of only the keywords that a grammar enforces.
pub(crate) fn relax(schema: &Value) -> (Value, LeftFree) {
    let mut relaxing = Relaxing::default();
    let mut relaxed = relaxing.schema(schema);
    for (reference, tag) in relaxing.tags {
        if let Some(branch) = reference.strip_prefix('#').and_then(|to| relaxed.pointer_mut(to)) {
            require(branch, &tag);
        }
    }
    (relaxed, relaxing.left_free)
}

#[derive(Default)]
struct Relaxing {
    left_free: LeftFree,
    /// The branches of tagged unions that are defined elsewhere, each with its tag.
    tags: Vec<(String, String)>,
}

impl Relaxing {
    fn schema(&mut self, schema: &Value) -> Value {
        let members = match schema {
            Value::Object(members) => members,
            Value::Array(schemas) => return schemas.iter().map(|each| self.schema(each)).collect(),
            other => return other.clone(),
        };
        let mut kept = Map::new();
        for (keyword, value) in members {
            kept.extend(self.keyword(keyword, value).map(|value| (keyword.clone(), value)));
        }
        if let Some(mut branches) = kept.shift_remove("oneOf") {
            match schema["discriminator"]["propertyName"].as_str() {
                Some(tag) => self.require_tag(&mut branches, tag),
                None => drop(self.left_free.0.insert("that only one branch of oneOf fits")),
            }
            kept.entry("anyOf").or_insert(branches);
        }
        // OpenAPI's way to allow null.
        if schema["nullable"] == true && kept.contains_key("type") {
            return serde_json::json!({"anyOf": [kept, {"type": "null"}]});
        }
        kept.into()
    }

    /// pydantic leaves a tag that has a default out of `required`, but cannot read a union without.
    fn require_tag(&mut self, branches: &mut Value, tag: &str) {
        for branch in branches.as_array_mut().into_iter().flatten() {
            match branch["$ref"].as_str() {
                Some(reference) => self.tags.push((reference.into(), tag.into())),
                None => require(branch, tag),
            }
        }
    }

    /// What is kept of one keyword. Remarks and unknown keywords demand nothing, and just go.
    fn keyword(&mut self, keyword: &str, value: &Value) -> Option<Value> {
        let is_type = |name: &Value| TYPES.iter().any(|known| name == known);
        let find = |names: &[&'static str]| names.iter().copied().find(|name| *name == keyword);
        let (name, is_enforced) = match (keyword, value) {
            ("patternProperties", Value::Object(named))
                if !named.keys().all(|it| is_regular(it)) =>
            {
                ("patternProperties", false)
            }
            (_, Value::Object(named)) if NAMED_SCHEMAS.contains(&keyword) => {
                return Some(named.iter().map(|(name, each)| (name, self.schema(each))).collect());
            }
            _ if SUBSCHEMAS.contains(&keyword) => return Some(self.schema(value)),
            _ if VALUES.contains(&keyword) => return Some(value.clone()),
            ("required", _) => ("required", value.is_array()),
            ("type", Value::Array(names)) => ("type", names.iter().all(is_type)),
            ("type", name) => ("type", is_type(name)),
            ("format", _) => ("format", FORMATS.iter().any(|known| value == known)),
            ("pattern", _) => ("pattern", value.as_str().is_some_and(is_regular)),
            // zod says of every record that its keys are strings.
            ("propertyNames", Value::Object(of)) if of.keys().eq(["type"]) => return None,
            _ if COUNTS.contains(&keyword) => {
                (find(&COUNTS)?, value.as_f64().is_some_and(|count| count <= MAX_COUNT))
            }
            _ => (find(&UNENFORCEABLE)?, false),
        };
        if !is_enforced {
            self.left_free.0.insert(name);
        }
        is_enforced.then(|| value.clone())
    }
}

fn require(object: &mut Value, key: &str) {
    if object["properties"].get(key).is_some()
        && let Some(object) = object.as_object_mut()
        && let Value::Array(required) = object.entry("required").or_insert(Value::Array(Vec::new()))
        && !required.iter().any(|name| name == key)
    {
        required.push(key.into());
    }
}

/// Whether a lexer can match it: it has no look-around, back-reference or word boundary.
fn is_regular(pattern: &str) -> bool {
    regex_syntax::parse(pattern).is_ok_and(|tree| !tree.properties().look_set().contains_word())
}
