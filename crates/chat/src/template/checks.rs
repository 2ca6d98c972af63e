//! Refuses requests that contradict themselves or that the model cannot serve.

use std::collections::HashSet;

use super::abilities::Abilities;
use crate::parse::is_tool_name;
use crate::{ChatOptions, Error, Message, Part, PromptEnd, Result, Role, ToolChoice};

pub(super) fn messages(messages: &[Message], abilities: &Abilities) -> Result<()> {
    if messages.is_empty() {
        return Err(Error::request("messages", "give at least one message"));
    }
    for (index, message) in messages.iter().enumerate() {
        let has_image = message.parts.iter().any(|part| matches!(part, Part::Image(_)));
        let fault = if has_image && abilities.image_tokens.is_none() {
            "has an image, but this model takes no images"
        } else if has_image && !matches!(message.role, Role::User | Role::Tool) {
            "has an image, which only user messages and tool results may have"
        } else if !message.tool_calls.is_empty() && message.role != Role::Assistant {
            "has tool calls, which only the assistant makes"
        } else {
            continue;
        };
        return Err(Error::request("messages", format!("message {index} {fault}")));
    }
    Ok(())
}

pub(super) fn tools(options: &ChatOptions) -> Result<()> {
    let mut names = HashSet::new();
    for tool in &options.tools {
        let fault = if !is_tool_name(&tool.name) {
            "needs a name of letters, digits and `_-.:/`, at most 256 bytes long"
        } else if !names.insert(&tool.name) {
            "is defined twice"
        } else if !tool.parameters.is_object() && !tool.parameters.is_null() {
            "has parameters that are not a JSON schema object"
        } else {
            continue;
        };
        return Err(Error::request("tools", format!("the tool {:?} {fault}", tool.name)));
    }
    match &options.tool_choice {
        ToolChoice::Required if names.is_empty() => {
            Err(Error::request("tool_choice", "a call is required, but there are no tools"))
        }
        ToolChoice::Named(name) if !names.contains(name) => {
            Err(Error::request("tool_choice", format!("{name:?} is not one of the tools")))
        }
        _ => Ok(()),
    }
}

pub(super) fn continuation(messages: &[Message], options: &ChatOptions) -> Result<()> {
    if options.prompt_end != PromptEnd::Continue {
        return Ok(());
    }
    let is_text = |last: &Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    let fault = if !messages.last().is_some_and(is_text) {
        "the last message must be the assistant's, with no tool calls"
    } else if options.format.is_some()
        || matches!(options.tool_choice, ToolChoice::Required | ToolChoice::Named(_))
    {
        "a reply that has begun cannot be held to an output format or a tool choice"
    } else {
        return Ok(());
    };
    Err(Error::request("continue_final_message", fault))
}
