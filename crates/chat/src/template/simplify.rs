//! Plainer forms of a tool, for templates that trip on what a schema may hold.
//!
//! Only the prompt changes. Calls are still typed by, and held to, the schema as it was sent.

use serde_json::{Map, Value, json};

use crate::dumps::dumps;
use crate::types::Types;

/// Each gives up more than the one before.
pub(super) const STEPS: [fn(&mut Value); 2] = [add_defaults, flatten_parameters];

/// Gives a tool the optional fields that some templates take for granted.
fn add_defaults(tool: &mut Value) {
    let function = &mut tool["function"];
    let defaults = [("description", json!("")), ("parameters", json!({"type": "object"}))];
    for (field, default) in defaults {
        if function[field].is_null() {
            function[field] = default;
        }
    }
    if let Some(parameters) = function["parameters"].as_object_mut() {
        parameters.entry("properties").or_insert(json!({}));
    }
}

/// Leaves each argument one type and a description, which then tells the rest of its schema.
fn flatten_parameters(tool: &mut Value) {
    let function = &mut tool["function"];
    let mut parameters = function["parameters"].take();
    let listed = parameters["properties"].as_object().into_iter().flatten();
    let properties: Map<_, _> =
        listed.map(|(key, schema)| (key.clone(), flattened(schema, &parameters))).collect();
    let required = parameters["required"].as_array().cloned().unwrap_or_default();
    function["parameters"] =
        json!({"type": "object", "properties": properties, "required": required});
    if let Some(rest) = parameters.as_object_mut() {
        rest.retain(|keyword, _| ["$defs", "definitions"].contains(&keyword.as_str()));
        let description = function["description"].as_str().unwrap_or_default();
        function["description"] = described(description, rest).into();
    }
}

fn flattened(schema: &Value, root: &Value) -> Value {
    let name =
        if schema["type"] == "integer" { "integer" } else { Types::of(schema, root).first_name() };
    let mut rest = schema.as_object().cloned().unwrap_or_default();
    rest.retain(|keyword, value| keyword != "description" && (keyword != "type" || value != name));
    let description = described(schema["description"].as_str().unwrap_or_default(), &rest);
    let mut flat = json!({"type": name, "description": description});
    if name == "array" {
        flat["items"] = json!({"type": Types::of(&schema["items"], root).first_name()});
    }
    flat
}

fn described(description: &str, rest: &Map<String, Value>) -> String {
    if rest.is_empty() {
        return description.into();
    }
    format!("{description} Schema: {}", dumps(&rest.clone().into())).trim_start().into()
}
