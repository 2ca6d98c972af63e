//! The JSON types that a schema allows.

use serde_json::Value;

const NAMES: [&str; 6] = ["string", "number", "boolean", "null", "array", "object"];
/// Schemas visited for one answer, so that references in circles or in crowds cost little.
const MAX_VISITS: usize = 256;

/// A set of JSON types; integers count as numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Types(u8);

impl Types {
    pub const STRING: Self = Self(1);
    pub const BOOLEAN: Self = Self(1 << 2);
    pub const ARRAY: Self = Self(1 << 4);
    pub const OBJECT: Self = Self(1 << 5);
    const ANY: Self = Self((1 << NAMES.len()) - 1);

    /// The types of the argument `key` of a tool with these `parameters`.
    pub fn of_argument(parameters: &Value, key: &str) -> Self {
        let described = resolve(parameters, parameters).unwrap_or(parameters);
        Self::of(&described["properties"][key], parameters)
    }

    /// The types of `schema`, whose references point into `root`.
    pub fn of(schema: &Value, root: &Value) -> Self {
        Self::visit(schema, root, &mut 0)
    }

    /// The type of a JSON text.
    pub fn of_json(json: &str) -> Self {
        Self::named(match json.bytes().next() {
            Some(b'"') => "string",
            Some(b't' | b'f') => "boolean",
            Some(b'n') => "null",
            Some(b'[') => "array",
            Some(b'{') => "object",
            _ => "number",
        })
    }

    pub fn includes(self, other: Self) -> bool {
        self.0 & other.0 == other.0
    }

    /// The name of one type that stands for them all, which is null only if no other is there.
    pub fn first_name(self) -> &'static str {
        let is_included = |name: &&str| *name != "null" && self.includes(Self::named(name));
        NAMES.into_iter().find(is_included).unwrap_or("null")
    }

    fn named(name: &str) -> Self {
        let name = if name == "integer" { "number" } else { name };
        NAMES.iter().position(|known| *known == name).map_or(Self::ANY, |index| Self(1 << index))
    }

    fn union(types: impl Iterator<Item = Self>) -> Self {
        Self(types.fold(0, |all, each| all | each.0))
    }

    fn visit(schema: &Value, root: &Value, visits: &mut usize) -> Self {
        *visits += 1;
        if *visits > MAX_VISITS {
            return Self::ANY;
        }
        let list = |keyword: &str| schema.get(keyword)?.as_array();
        let of_value = |value: &Value| Self::of_json(&value.to_string());
        if let Some(name) = schema["type"].as_str() {
            Self::named(name)
        } else if let Some(names) = list("type") {
            Self::union(names.iter().filter_map(Value::as_str).map(Self::named))
        } else if let Some(values) = list("enum") {
            Self::union(values.iter().map(of_value))
        } else if let Some(value) = schema.get("const") {
            of_value(value)
        } else if let Some(options) = list("anyOf").or(list("oneOf")) {
            Self::union(options.iter().map(|option| Self::visit(option, root, visits)))
        } else {
            let parts = list("allOf").into_iter().flatten().chain(resolve(schema, root));
            Self(parts.fold(Self::ANY.0, |all, part| all & Self::visit(part, root, visits).0))
        }
    }
}

/// What the `$ref` of `schema` points to within `root`.
pub(crate) fn resolve<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}
