//! Tools, and the choice among them.

use std::collections::HashSet;

use kiln::{ChatOptions, Tool, ToolChoice};
use serde_json::Value;

use crate::error::{Result, excerpt};
use crate::json::{Field, Object};

const KINDS: [&str; 6] =
    ["function", "custom", "shell", "local_shell", "apply_patch", "tool_search"];

/// A function whose schema is under `schema_key`.
pub fn function_tool(function: &Object, schema_key: &str) -> Result<Tool> {
    let name: String = function.required("name")?;
    if name.is_empty() {
        return Err(function.invalid("name", "must not be empty"));
    }
    let schema = function.optional::<Object>(schema_key)?.map_or(Value::Null, |it| it.to_value());
    let mut tool = Tool::new(name, function.or_default::<String>("description")?, schema);
    tool.strict = function.or_default("strict")?;
    Ok(tool)
}

/// OpenAI's `tool_choice` and `parallel_tool_calls`, once the tools have been read.
pub fn read_tool_choice(request: &Object, options: &mut ChatOptions) -> Result<()> {
    options.single_tool_call = request.optional("parallel_tool_calls")? == Some(false);
    let Some(field) = request.field("tool_choice") else { return Ok(()) };
    if field.value.is_string() {
        options.tool_choice = mode(&field)?;
        return Ok(());
    }
    let choice: Object = field.read()?;
    if choice.required::<&str>("type")? != "allowed_tools" {
        options.tool_choice = ToolChoice::Named(chosen_name(&choice)?.into());
        return Ok(());
    }
    let allowed = choice.optional("allowed_tools")?.unwrap_or(choice);
    options.tool_choice = mode(&allowed.required("mode")?)?;
    let entries: Vec<Object> = allowed.required("tools")?;
    let is_function = |entry: &&Object| entry.kind(&KINDS).is_ok();
    let names =
        entries.iter().filter(is_function).map(chosen_name).collect::<Result<HashSet<_>>>()?;
    options.tools.retain(|tool| names.contains(tool.name.as_str()));
    let found: HashSet<_> = options.tools.iter().map(|tool| tool.name.as_str()).collect();
    match names.difference(&found).next() {
        Some(name) => Err(field.invalid(format!("there is no tool named '{}'", excerpt(name)))),
        None => Ok(()),
    }
}

fn mode(field: &Field) -> Result<ToolChoice> {
    Ok(match field.one_of(&["auto", "none", "required"])? {
        "none" => ToolChoice::None,
        "required" => ToolChoice::Required,
        _ => ToolChoice::Auto,
    })
}

/// Chat nests the name under its kind, and Responses does not. A tool that OpenAI defines has its
/// kind for a name.
fn chosen_name<'a>(choice: &Object<'a>) -> Result<&'a str> {
    match choice.kind(&KINDS)? {
        kind @ ("function" | "custom") => {
            choice.optional::<Object>(kind)?.as_ref().unwrap_or(choice).required("name")
        }
        kind => Ok(kind),
    }
}
