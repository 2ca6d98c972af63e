//! OpenAI's custom tools, whose input is free text. The model sees a function of one string.

use kiln::Tool;
use serde_json::{Value, json};

use super::tools::function_tool;
use crate::error::Result;
use crate::json::Object;

const INPUT: &str = "input";

pub fn custom_tool(tool: &Object) -> Result<Tool> {
    let mut function = function_tool(tool, "parameters")?;
    let mut description = String::from("The tool's input, as plain text.");
    if let Some(format) = tool.optional::<Object>("format")?
        // Chat wraps the grammar once more than Responses does.
        && let Some(grammar) = format.optional("grammar")?.unwrap_or(format).optional::<&str>("definition")?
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
