//! Messages, tools and options as the values that a template reads.

use std::hash::{DefaultHasher, Hash, Hasher};

use serde_json::{Map, Value, json};

use super::abilities::{Abilities, CallForm, ContentForms};
use super::reshape::has_content;
use super::tool_text;
use crate::dumps::dumps;
use crate::{ChatOptions, Error, Message, Part, Result, Role, Tool, ToolCall};

pub(super) fn tool(tool: &Tool) -> Value {
    let mut function = json!({"name": tool.name});
    if !tool.description.is_empty() {
        function["description"] = tool.description.as_str().into();
    }
    if !tool.parameters.is_null() {
        function["parameters"] = tool.parameters.clone();
    }
    json!({"type": "function", "function": function})
}

pub(super) fn message(message: &Message, abilities: &Abilities) -> Value {
    let role = match message.role {
        Role::System | Role::Developer => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let mut value = json!({"role": role, "content": content(message, abilities.content)});
    let form = abilities.tools.calls.unwrap_or_default();
    if !message.tool_calls.is_empty() {
        value["tool_calls"] = message.tool_calls.iter().map(|each| call(each, form)).collect();
        if form.null_content && !has_content(message) {
            value["content"] = Value::Null;
        }
    }
    let optional = [
        ("reasoning_content", message.reasoning.clone()),
        ("thinking", message.reasoning.clone()),
        ("tool_call_id", message.tool_call_id.as_deref().map(|id| call_id(id, form))),
        ("name", message.name.clone()),
    ];
    for (field, text) in optional {
        if let Some(text) = text {
            value[field] = text.into();
        }
    }
    value
}

fn content(message: &Message, forms: ContentForms) -> Value {
    let texts: Option<Vec<&str>> = (message.parts.iter())
        .map(|part| if let Part::Text(text) = part { Some(text.as_str()) } else { None })
        .collect();
    // Templates that take parts from the user often want a string from the other roles.
    let keeps_parts = message.role == Role::User && message.parts.len() > 1;
    match (texts, forms) {
        (Some(texts), ContentForms::String) => texts.join("\n").into(),
        (Some(texts), ContentForms::Either) if !keeps_parts => texts.join("\n").into(),
        _ if message.parts.is_empty() => json!([{"type": "text", "text": ""}]),
        _ => (message.parts.iter())
            .map(|part| match part {
                Part::Text(text) => json!({"type": "text", "text": text}),
                Part::Image(_) => json!({"type": "image"}),
            })
            .collect(),
    }
}

fn call(call: &ToolCall, form: CallForm) -> Value {
    let arguments = tool_text::arguments(call);
    let arguments = if form.text_arguments { dumps(&arguments).into() } else { arguments };
    let function = json!({"name": call.name, "arguments": arguments});
    json!({"id": call_id(&call.id, form), "type": "function", "function": function})
}

fn call_id(id: &str, form: CallForm) -> String {
    if !form.short_ids || (id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())) {
        return id.to_owned();
    }
    let mut hasher = DefaultHasher::new();
    id.hash(&mut hasher);
    format!("{:09x}", hasher.finish() >> 28)
}

pub(super) fn variables(
    options: &ChatOptions,
    abilities: &Abilities,
) -> Result<Map<String, Value>> {
    let mut variables = Map::new();
    if let Some(thinking) = options.wants_thinking() {
        variables.insert("enable_thinking".into(), thinking.into());
        variables.insert("thinking".into(), thinking.into());
    }
    let effort = options.reasoning_effort.as_deref();
    variables.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
    for (name, value) in &options.template_kwargs {
        if ["messages", "tools", "add_generation_prompt"].contains(&name.as_str()) {
            let reason = format!("`{name}` comes from the request itself and cannot be set here");
            return Err(Error::request("chat_template_kwargs", reason));
        }
        variables.insert(name.clone(), value.clone());
    }
    abilities.efforts.fit(&mut variables);
    Ok(variables)
}
