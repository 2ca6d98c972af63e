//! Reads a Messages request. Its `model` may be any name, because clients hard-code Claude's.

use axum::Json;
use kiln::{ChatOptions, Message, Part, PromptEnd, Role, ToolCall, ToolChoice};
use serde_json::{Value, json};

use super::client_tools::client_tool;
use super::reply::MessageReply;
use super::signature;
use crate::error::Result;
use crate::job::{Input, Job};
use crate::json::{Field, Object};
use crate::request::{
    Place, Reader, Unsupported, function_tool, non_empty_list, note_skipped, read_effort,
    read_template_options, refuse_unsupported, stop_strings, strict, system_parts,
};
use crate::served::Served;

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported("n", "1", "a message has one reply"),
    Unsupported("container", "null", ""),
    Unsupported("mcp_servers", "null", "have the client call them"),
    Unsupported("compaction", "null", "have the client shorten the conversation"),
    Unsupported("thread", "null", "send the whole conversation as messages"),
];

/// Claude Code adds its instructions to a turn of results inside this tag.
const REMINDER: &str = "<system-reminder>";

pub fn read(reader: &mut Reader, request: &Object) -> Result<Job> {
    let mut options = reader.generate_options(request, Some(request.required("max_tokens")?))?;
    options.stop.extend(stop_strings(request.field("stop_sequences"))?);
    let reply = Box::new(MessageReply::new(reader.served, request)?);
    let (messages, chat) = conversation(reader, request)?;
    Ok(Job { input: Input::Chat(messages, chat), options, reply })
}

pub fn count_tokens(served: &Served, request: &Object) -> Result<Json<Value>> {
    let mut reader = Reader::new(served);
    let (messages, options) = conversation(&mut reader, request)?;
    match served.model.chat_tokens(&messages, &options) {
        Ok(tokens) => Ok(Json(json!({"input_tokens": tokens.len()}))),
        Err(error) => Err(reader.spellings.explain(error)),
    }
}

fn conversation(reader: &mut Reader, request: &Object) -> Result<(Vec<Message>, ChatOptions)> {
    refuse_unsupported(request, UNSUPPORTED)?;
    let mut options = read_template_options(reader, request)?;
    read_tools(request, &mut options)?;
    let mut format = request.field("output_format");
    if let Some(config) = request.optional::<Object>("output_config")? {
        options.reasoning_effort = read_effort(&config, "effort")?.or(options.reasoning_effort);
        format = config.field("format").or(format);
    }
    // Anthropic's own formats have no lenient kind.
    let is_own = format.is_some();
    options.format = reader.format(request, format)?.map(|it| if is_own { strict(it) } else { it });

    let mut messages = Vec::new();
    messages.extend(system_message(reader, request.field("system"))?);
    let items = non_empty_list(&request.required("messages")?)?;
    let newest = Place::newest(&items);
    for (index, item) in items.iter().enumerate() {
        let place = Place::of_user(newest == Some(index));
        let content: Field = item.required("content")?;
        match item.required::<Field>("role")?.one_of(&["user", "assistant", "system"])? {
            "system" => messages.extend(system_message(reader, Some(content))?),
            "user" => read_turn(reader, Role::User, place, content, &mut messages)?,
            _ => read_turn(reader, Role::Assistant, Place::TextOnly, content, &mut messages)?,
        }
    }
    // A last message of the assistant's is the start of its reply.
    let is_prefill =
        |last: &mut Message| last.role == Role::Assistant && last.tool_calls.is_empty();
    if let Some(prefill) = messages.pop_if(is_prefill)
        && prefill.parts.iter().any(|part| *part != Part::Text(String::new()))
    {
        messages.push(prefill);
        options.prompt_end = PromptEnd::Continue;
    }
    Ok((messages, options))
}

fn read_tools(request: &Object, options: &mut ChatOptions) -> Result<()> {
    for tool in request.or_default::<Vec<Object>>("tools")? {
        match tool.optional("type")?.unwrap_or("custom") {
            "custom" => options.tools.push(function_tool(&tool, "input_schema")?),
            kind => match client_tool(kind, tool.or_default("name")?) {
                Some(known) => options.tools.push(known),
                None => note_skipped("tool", kind),
            },
        }
    }
    if let Some(choice) = request.optional::<Object>("tool_choice")? {
        options.single_tool_call = choice.or_default("disable_parallel_tool_use")?;
        options.tool_choice = match choice.kind(&["auto", "any", "tool", "none"])? {
            "any" => ToolChoice::Required,
            "tool" => ToolChoice::Named(choice.required("name")?),
            "none" => ToolChoice::None,
            _ => ToolChoice::Auto,
        };
    }
    Ok(())
}

fn system_message(reader: &mut Reader, content: Option<Field>) -> Result<Option<Message>> {
    let mut parts = system_parts(reader.content(content, Place::TextOnly)?);
    parts.retain(|part| *part != Part::Text(String::new()));
    Ok((!parts.is_empty()).then(|| Message::new(Role::System, parts)))
}

/// Each tool result becomes a message of its own, ahead of the rest of its turn.
fn read_turn(
    reader: &mut Reader,
    role: Role,
    place: Place,
    content: Field,
    messages: &mut Vec<Message>,
) -> Result<()> {
    if !content.value.is_array() {
        messages.push(Message::new(role, reader.content(Some(content), place)?));
        return Ok(());
    }
    let (mut message, earlier_messages) = (Message::new(role, Vec::new()), messages.len());
    for block in content.read::<Vec<Object>>()? {
        match (role, block.required("type")?) {
            (Role::User, "tool_result") => messages.push(tool_result(reader, &block)?),
            (Role::Assistant, "tool_use") => message.tool_calls.push(tool_use(&block)?),
            (Role::Assistant, "thinking") => {
                let hidden = signature::unseal(block.or_default("signature")?).unwrap_or_default();
                let reasoning = message.reasoning.get_or_insert_default();
                reasoning.extend([block.or_default("thinking")?, hidden.as_str()]);
            }
            (_, kind @ ("tool_result" | "tool_use")) => {
                return Err(block.invalid("type", format!("{kind} does not belong to this role")));
            }
            _ => message.parts.extend(reader.block(&block, place)?),
        }
    }
    // As the user's, it would end the turn, and templates would drop that turn's thinking.
    let is_reminder = |part: &Part| matches!(part, Part::Text(text) if text.starts_with(REMINDER));
    if messages.len() > earlier_messages && message.parts.iter().all(is_reminder) {
        message = Message::new(Role::System, system_parts(message.parts));
    }
    if !message.parts.is_empty() || messages.len() == earlier_messages {
        messages.push(message);
    }
    Ok(())
}

fn tool_use(block: &Object) -> Result<ToolCall> {
    let input = block.optional::<Object>("input")?.map_or(json!({}), |input| input.to_value());
    let (id, name): (&str, &str) = (block.required("id")?, block.required("name")?);
    Ok(ToolCall::new(id, name, input.to_string()))
}

fn tool_result(reader: &mut Reader, block: &Object) -> Result<Message> {
    let mut message =
        Message::new(Role::Tool, reader.content(block.field("content"), Place::History)?);
    message.tool_call_id = Some(block.required("tool_use_id")?);
    // Templates have no flag for a failure.
    if block.or_default("is_error")? {
        message.parts.insert(0, Part::Text("Error: ".into()));
    }
    Ok(message)
}
