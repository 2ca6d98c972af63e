//! Reads Ollama's two generating requests.

use std::collections::VecDeque;

use kiln::{ChatOptions, GenerateOptions, Message, OutputFormat, Part, Prompt, Role, ToolCall};
use serde_json::Value;

use super::reply::{OllamaReply, Shape};
use crate::error::Result;
use crate::job::{Input, Job};
use crate::json::{Field, Object};
use crate::request::{
    Place, Reader, Unsupported, function_tool, image_in, logprob_count, non_empty_list,
    read_effort, read_template_options, refuse_unsupported, system_parts,
};

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported("template", "null", "use raw, with the whole prompt"),
    Unsupported("context", "null", "use /api/chat, with the earlier messages"),
];

/// Whether there is nothing to answer.
pub fn is_empty(request: &Object, shape: Shape) -> Result<bool> {
    Ok(match shape {
        Shape::Chat => request.or_default::<Vec<Field>>("messages")?.is_empty(),
        Shape::Generate => {
            request.or_default::<&str>("prompt")?.is_empty()
                && request.or_default::<&str>("suffix")?.is_empty()
                && request.or_default::<Vec<Field>>("images")?.is_empty()
        }
    })
}

pub fn chat(reader: &mut Reader, request: &Object) -> Result<Job> {
    let mut chat = chat_options(reader, request)?;
    for tool in request.or_default::<Vec<Object>>("tools")? {
        chat.tools.push(function_tool(&tool.required("function")?, "parameters")?);
    }
    let items = non_empty_list(&request.required("messages")?)?;
    let (newest, mut messages, mut unanswered) =
        (Place::newest(&items), Vec::new(), VecDeque::new());
    for (index, item) in items.iter().enumerate() {
        let mut message = message(reader, item, index, newest == Some(index))?;
        if message.role == Role::Assistant {
            unanswered = message.tool_calls.iter().cloned().collect();
        } else if message.role == Role::Tool {
            answer(&mut message, &mut unanswered);
        }
        messages.push(message);
    }
    let (options, reply) =
        (options(reader, request)?, OllamaReply::new(reader.served, Shape::Chat));
    Ok(Job { input: Input::Chat(messages, chat), options, reply })
}

pub fn generate(reader: &mut Reader, request: &Object) -> Result<Job> {
    refuse_unsupported(request, UNSUPPORTED)?;
    reader.spellings.note("messages", "prompt");
    let (chat, mut options) = (chat_options(reader, request)?, options(reader, request)?);
    let (prompt, suffix): (&str, &str) =
        (request.or_default("prompt")?, request.or_default("suffix")?);
    let mut parts = images(reader, request, Place::Newest)?;
    let input = if suffix.is_empty() && !request.or_default("raw")? {
        parts.push(Part::Text(prompt.into()));
        let system = request.optional::<&str>("system")?.filter(|text| !text.is_empty());
        let question = Message::new(Role::User, parts);
        Input::Chat(system.map(Message::system).into_iter().chain([question]).collect(), chat)
    } else if !parts.is_empty() {
        return Err(request.invalid("images", "cannot be used together with raw or suffix"));
    } else if suffix.is_empty() {
        Input::Prompts(vec![Prompt::Text(prompt.into())], chat.format)
    } else {
        Input::Prompts(vec![reader.gap(prompt, suffix, &mut options)?], chat.format)
    };
    Ok(Job { input, options, reply: OllamaReply::new(reader.served, Shape::Generate) })
}

fn options(reader: &Reader, request: &Object) -> Result<GenerateOptions> {
    let mut options = match request.optional::<Object>("options")? {
        Some(given) => {
            // Ollama reads any count below 1 as no limit.
            let count = given.field("num_predict").map(|it| it.integer()).transpose()?;
            let limit = count.and_then(|count| usize::try_from(count).ok()).filter(|&it| it > 0);
            reader.generate_options(&given, limit)?
        }
        None => reader.served.model.default_options(),
    };
    let top = logprob_count(request, "top_logprobs")?.unwrap_or(0);
    (options.choices, options.logprobs) =
        (1, request.or_default::<bool>("logprobs")?.then_some(top));
    Ok(options)
}

fn chat_options(reader: &mut Reader, request: &Object) -> Result<ChatOptions> {
    reader.truncates = request.optional("truncate")?.unwrap_or(true);
    reader.spellings.note("response_format", "format");
    let mut chat = read_template_options(reader, request)?;
    match request.field("think").map(|field| field.value) {
        Some(Value::Bool(thinks)) => chat.thinking = Some(*thinks),
        Some(_) => chat.reasoning_effort = read_effort(request, "think")?,
        None => {}
    }
    chat.format = match request.field("format").filter(|field| field.value != "") {
        Some(field) if field.value == "json" => Some(OutputFormat::JsonObject),
        Some(field) if field.value.is_object() => {
            Some(OutputFormat::LenientJsonSchema(field.value.clone()))
        }
        Some(field) => return Err(field.expected("\"json\" or a JSON schema")),
        None => None,
    };
    Ok(chat)
}

fn message(reader: &mut Reader, item: &Object, index: usize, is_newest: bool) -> Result<Message> {
    let (role, place) =
        match item.required::<Field>("role")?.one_of(&["system", "user", "assistant", "tool"])? {
            "system" => (Role::System, Place::TextOnly),
            "user" => (Role::User, Place::of_user(is_newest)),
            "assistant" => (Role::Assistant, Place::TextOnly),
            _ => (Role::Tool, Place::History),
        };
    let mut parts = images(reader, item, place)?;
    parts.extend(reader.content(item.field("content"), place)?);
    let mut message =
        Message::new(role, if role == Role::System { system_parts(parts) } else { parts });
    message.reasoning = item.optional::<String>("thinking")?.filter(|text| !text.is_empty());
    (message.name, message.tool_call_id) =
        (item.optional("tool_name")?, item.optional("tool_call_id")?);
    for (place, call) in item.or_default::<Vec<Object>>("tool_calls")?.iter().enumerate() {
        let function: Object = call.required("function")?;
        let id = call.optional("id")?.unwrap_or_else(|| format!("call_{index}_{place}"));
        let arguments = function
            .optional::<Object>("arguments")?
            .map_or("{}".into(), |it| it.to_value().to_string());
        message.tool_calls.push(ToolCall::new(id, function.required::<&str>("name")?, arguments));
    }
    Ok(message)
}

/// A result often has only its tool's name, or nothing, so it answers the first call that it can.
fn answer(result: &mut Message, unanswered: &mut VecDeque<ToolCall>) {
    let fits = |call: &ToolCall| {
        result.tool_call_id.as_ref().is_none_or(|id| *id == call.id)
            && result.name.as_ref().is_none_or(|name| *name == call.name)
    };
    if let Some(call) = unanswered.iter().position(fits).and_then(|at| unanswered.remove(at)) {
        (result.tool_call_id, result.name) = (Some(call.id), Some(call.name));
    }
}

fn images(reader: &Reader, holder: &Object, place: Place) -> Result<Vec<Part>> {
    let images = holder.or_default::<Vec<Field>>("images")?;
    images.iter().map(|data| reader.or_note("An image", image_in(data), place)).collect()
}
