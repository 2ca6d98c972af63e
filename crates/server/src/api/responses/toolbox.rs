//! Responses' kinds of tool, each shown to the model as a plain function.

use std::collections::HashMap;

use kiln::Tool;
use serde_json::{Value, json};

use crate::error::Result;
use crate::json::Object;
use crate::request::function_tool;

/// The one argument of a custom tool, whose input is free text.
const INPUT: &str = "input";

/// A tool as the client knows it.
#[derive(Clone)]
pub struct Identity {
    pub name: String,
    pub namespace: Option<String>,
    pub is_custom: bool,
}

/// Maps the names that the model sees back to the client's tools.
#[derive(Default)]
pub struct Toolbox(HashMap<String, Identity>);

impl Toolbox {
    /// The functions that `tool` stands for: none, if it is of a kind that OpenAI runs itself.
    pub fn add(&mut self, tool: &Object, namespace: Option<&str>) -> Result<Vec<Tool>> {
        let kind = tool.required("type")?;
        let mut function = match kind {
            "function" => function_tool(tool, "parameters")?,
            "custom" => custom_tool(tool)?,
            "namespace" => {
                let (name, members): (_, Vec<Object>) =
                    (tool.required("name")?, tool.required("tools")?);
                let functions = members.iter().map(|member| self.add(member, Some(name)));
                return Ok(functions.collect::<Result<Vec<_>>>()?.concat());
            }
            _ => return Ok(Vec::new()),
        };
        let name = function.name;
        function.name = qualified(namespace, &name);
        let namespace = namespace.map(String::from);
        self.0.insert(
            function.name.clone(),
            Identity { name, namespace, is_custom: kind == "custom" },
        );
        Ok(vec![function])
    }

    pub fn identify(&self, name: &str) -> Identity {
        let unknown = || Identity { name: name.into(), namespace: None, is_custom: false };
        self.0.get(name).cloned().unwrap_or_else(unknown)
    }
}

pub fn qualified(namespace: Option<&str>, name: &str) -> String {
    match namespace {
        Some(namespace) => format!("{}__{name}", namespace.trim_end_matches('_')),
        None => name.into(),
    }
}

fn custom_tool(tool: &Object) -> Result<Tool> {
    let mut function = function_tool(tool, "parameters")?;
    let mut description = String::from("The tool's input, as plain text.");
    if let Some(format) = tool.optional::<Object>("format")?
        && let Some(grammar) = format.optional::<&str>("definition")?
    {
        description += &format!(" It must follow this grammar:\n{grammar}");
    }
    let properties = json!({INPUT: {"type": "string", "description": description}});
    function.parameters = json!({"type": "object", "properties": properties, "required": [INPUT]});
    Ok(function)
}

pub fn custom_arguments(input: &str) -> String {
    json!({INPUT: input}).to_string()
}

/// Arguments of another shape are passed on as they are, for the tool to complain of.
pub fn custom_input(arguments: &str) -> String {
    let parsed: Value = serde_json::from_str(arguments).unwrap_or_default();
    parsed[INPUT].as_str().unwrap_or(arguments).into()
}
