//! Reads a chat request.

use std::collections::HashSet;

use kiln::{ChatOptions, Message, Role, ToolCall};
use serde_json::Value;

use super::reply::ChatReply;
use crate::error::Result;
use crate::job::{Input, Job};
use crate::json::{Field, Object};
use crate::request::{
    Place, Reader, Unsupported, apply_verbosity, custom_arguments, custom_tool, function_tool,
    limit, logprob_count, non_empty_list, note_skipped, read_template_options, read_tool_choice,
    refuse_unsupported, system_parts,
};

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported("functions", "null", "use tools"),
    Unsupported("function_call", r#""none""#, "use tool_choice"),
    Unsupported("audio", "null", "replies are text"),
    Unsupported("modalities", r#"["text"]"#, "replies are text"),
    Unsupported("prediction", "null", "start the server with --speculate"),
    Unsupported("echo", "false", "use /v1/completions"),
    Unsupported("add_special_tokens", "false", "the chat template adds them"),
];

pub fn read(reader: &mut Reader, request: &Object) -> Result<Job> {
    // Even an empty object asks for a search.
    if let Some(search) = request.field("web_search_options") {
        return Err(search.invalid("is not supported; give the model a search tool"));
    }
    let older_limit = limit(request.field("max_tokens"), 1)?;
    let max_tokens = limit(request.field("max_completion_tokens"), 1)?.or(older_limit);
    let mut options = reader.generate_options(request, max_tokens)?;
    options.logprobs =
        match (request.or_default("logprobs")?, logprob_count(request, "top_logprobs")?) {
            (true, count) => Some(count.unwrap_or(0)),
            (false, None | Some(0)) => None,
            (false, Some(_)) => {
                return Err(request.invalid("top_logprobs", "needs logprobs to be true"));
            }
        };
    let reply = Box::new(ChatReply::new(reader.served, request, &options, custom_names(request)?)?);
    let (messages, chat) = conversation(reader, request)?;
    Ok(Job { input: Input::Chat(messages, chat), options, reply })
}

/// All that decides the prompt.
pub fn conversation(reader: &mut Reader, request: &Object) -> Result<(Vec<Message>, ChatOptions)> {
    refuse_unsupported(request, UNSUPPORTED)?;
    let mut options = read_template_options(reader, request)?;
    for tool in request.or_default::<Vec<Object>>("tools")? {
        match tool.optional("type")?.unwrap_or("function") {
            "function" => {
                options.tools.push(function_tool(&tool.required("function")?, "parameters")?)
            }
            "custom" => options.tools.push(custom_tool(&tool.required("custom")?)?),
            kind => note_skipped("tool", kind),
        }
    }
    read_tool_choice(request, &mut options)?;
    options.format = reader.format(request, None)?;
    let items = non_empty_list(&request.required("messages")?)?;
    let (newest, mut messages) = (Place::newest(&items), Vec::new());
    for (index, item) in items.iter().enumerate() {
        messages.extend(message(reader, item, newest == Some(index))?);
    }
    apply_verbosity(request, &mut messages)?;
    Ok((messages, options))
}

fn custom_names(request: &Object) -> Result<HashSet<String>> {
    let tools = request.or_default::<Vec<Object>>("tools")?;
    let custom = tools.iter().filter(|tool| tool.kind(&["custom"]).is_ok());
    custom.map(|tool| tool.required::<Object>("custom")?.required("name")).collect()
}

/// `None` for instructions of which nothing is kept.
fn message(reader: &mut Reader, item: &Object, is_newest: bool) -> Result<Option<Message>> {
    let roles = ["system", "developer", "user", "assistant", "tool", "function"];
    let role = match item.required::<Field>("role")?.one_of(&roles)? {
        "system" => Role::System,
        "developer" => Role::Developer,
        "user" => Role::User,
        "assistant" => Role::Assistant,
        _ => Role::Tool,
    };
    let place = if matches!(role, Role::User | Role::Tool) {
        Place::of_user(is_newest)
    } else {
        Place::TextOnly
    };
    let mut parts = reader.content(item.field("content"), place)?;
    match role {
        Role::System | Role::Developer if !parts.is_empty() => {
            parts = system_parts(parts);
            if parts.is_empty() {
                return Ok(None);
            }
        }
        Role::User => drop(item.required::<Field>("content")?),
        Role::Assistant if parts.is_empty() => {
            parts = reader.content(item.field("refusal"), place)?
        }
        _ => {}
    }
    let mut message = Message::new(role, parts);
    message.name = item.optional("name")?;
    message.tool_call_id = item.optional("tool_call_id")?;
    let reasoning = item.any_field(&["reasoning_content", "reasoning"]);
    message.reasoning = reasoning.map(|field| field.read()).transpose()?;
    for call in item.or_default::<Vec<Object>>("tool_calls")? {
        let id = call.or_default("id")?;
        match call.optional("type")?.unwrap_or("function") {
            "function" => message.tool_calls.push(tool_call(id, &call.required("function")?)?),
            "custom" => {
                let custom: Object = call.required("custom")?;
                let arguments = custom_arguments(custom.required("input")?);
                message.tool_calls.push(ToolCall::new(
                    id,
                    custom.required::<&str>("name")?,
                    arguments,
                ));
            }
            kind => note_skipped("tool call", kind),
        }
    }
    if let Some(function) = item.optional("function_call")? {
        message.tool_calls.push(tool_call("", &function)?);
    }
    Ok(Some(message))
}

fn tool_call(id: &str, function: &Object) -> Result<ToolCall> {
    let arguments = match function.field("arguments") {
        None => "{}".into(),
        // Clients written against Ollama send the object itself.
        Some(Field { value: object @ Value::Object(_), .. }) => object.to_string(),
        Some(field) => field.read()?,
    };
    Ok(ToolCall::new(id, function.required::<&str>("name")?, arguments))
}
