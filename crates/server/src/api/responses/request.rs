//! Reads a Responses request.

use axum::Json;
use kiln::{ChatOptions, GenerateOptions, Message};
use serde_json::{Value, json};

use super::conversation::Conversation;
use super::reply::ResponseReply;
use super::state::Items;
use super::toolbox::Toolbox;
use crate::error::Result;
use crate::job::{Input, Job};
use crate::json::Object;
use crate::request::{
    Place, Reader, Unsupported, apply_verbosity, limit, logprob_count, read_template_options,
    read_tool_choice, refuse_unsupported,
};
use crate::served::Served;

const UNSUPPORTED: &[Unsupported] = &[
    Unsupported("conversation", "null", "use previous_response_id"),
    Unsupported("prompt", "null", "this server stores no prompts"),
    Unsupported("background", "false", "use stream"),
    Unsupported("context_management", "null", "shorten the input, or set truncation to auto"),
    Unsupported("n", "1", "a response has one reply"),
];

pub fn read(reader: &mut Reader, request: &Object) -> Result<Job> {
    let served = reader.served;
    let max_tokens = limit(request.field("max_output_tokens"), 1)?;
    let mut options = reader.generate_options(request, max_tokens)?;
    let top = logprob_count(request, "top_logprobs")?.unwrap_or(0);
    let included: Vec<&str> = request.or_default("include")?;
    options.logprobs =
        (top > 0 || included.contains(&"message.output_text.logprobs")).then_some(top);
    reader.truncates = request.one_of("truncation", &["auto", "disabled"])? == Some("auto");

    let store = &served.conversations.responses;
    let items = Items::gather(request, store)?;
    let (Conversation { messages, options: chat, toolbox }, tools) =
        conversation(reader, request, &items)?;
    let input = request.optional("store")?.unwrap_or(true).then(|| items.own());
    let input = input.filter(|input| store.takes(input.len()));
    let mut settings = settings(request, &options, &chat, tools)?;
    settings["store"] = input.is_some().into();
    let reply = Box::new(ResponseReply::new(served, settings, toolbox, input));
    Ok(Job { input: Input::Chat(messages, chat), options, reply })
}

pub fn input_tokens(served: &Served, request: &Object) -> Result<Json<Value>> {
    let mut reader = Reader::new(served);
    let items = Items::gather(request, &served.conversations.responses)?;
    let (Conversation { messages, options, .. }, _) = conversation(&mut reader, request, &items)?;
    let tokens =
        served.model.chat_tokens(&messages, &options).map_err(|it| reader.spellings.explain(it))?;
    Ok(Json(json!({"object": "response.input_tokens", "input_tokens": tokens.len()})))
}

/// All that decides the prompt, and those of the request's tools that the model will see.
fn conversation(
    reader: &mut Reader,
    request: &Object,
    items: &Items,
) -> Result<(Conversation, Vec<Value>)> {
    refuse_unsupported(request, UNSUPPORTED)?;
    reader.spellings.note("messages", "input");
    let mut conversation = Conversation {
        messages: Vec::from_iter(request.optional::<&str>("instructions")?.map(Message::system)),
        options: read_template_options(reader, request)?,
        toolbox: Toolbox::default(),
    };
    let tools = conversation.add_tools(request)?;
    let items = items.objects()?;
    let newest = Place::newest(&items);
    for (index, item) in items.iter().enumerate() {
        conversation.add(reader, item, newest == Some(index))?;
    }
    read_tool_choice(request, &mut conversation.options)?;
    let text = request.optional::<Object>("text")?;
    let format = text.as_ref().and_then(|text| text.field("format"));
    conversation.options.format = reader.format(request, format)?;
    if let Some(text) = &text {
        apply_verbosity(text, &mut conversation.messages)?;
    }
    Ok((conversation, tools))
}

/// The fields of a response that repeat its request. Open Responses requires every one.
fn settings(
    request: &Object,
    options: &GenerateOptions,
    chat: &ChatOptions,
    mut tools: Vec<Value>,
) -> Result<Value> {
    let sent = |key, default| request.field(key).map_or(default, |field| field.value.clone());
    for function in tools.iter_mut().filter(|tool| tool["type"] == "function") {
        fill(function, json!({"description": null, "parameters": null, "strict": false}));
    }
    let mut text = sent("text", json!({}));
    fill(&mut text, json!({"format": {"type": "text"}}));
    if text["format"]["type"] == "json_schema" {
        fill(&mut text["format"], json!({"description": null, "strict": false}));
    }
    let sampling = &options.sampling;
    Ok(json!({
        "background": false,
        "frequency_penalty": sent("frequency_penalty", json!(sampling.frequency_penalty)),
        "instructions": sent("instructions", Value::Null),
        "max_output_tokens": options.max_tokens,
        "max_tool_calls": request.optional::<usize>("max_tool_calls")?,
        "metadata": request.optional::<Object>("metadata")?.map_or(json!({}), |it| it.to_value()),
        "parallel_tool_calls": !chat.single_tool_call,
        "presence_penalty": sent("presence_penalty", json!(sampling.presence_penalty)),
        "previous_response_id": request.optional::<&str>("previous_response_id")?.filter(|id| !id.is_empty()),
        "prompt_cache_key": sent("prompt_cache_key", Value::Null),
        "reasoning": {"effort": chat.reasoning_effort, "summary": null},
        "safety_identifier": sent("safety_identifier", Value::Null),
        "service_tier": "default",
        "temperature": sent("temperature", json!(sampling.temperature)),
        "text": text,
        "tool_choice": sent("tool_choice", json!("auto")),
        "tools": tools,
        "top_logprobs": options.logprobs.unwrap_or(0),
        "top_p": sent("top_p", json!(sampling.top_p)),
        "truncation": sent("truncation", json!("disabled")),
    }))
}

/// Gives an object those of the `defaults` that it has not set.
fn fill(object: &mut Value, defaults: Value) {
    for (key, default) in defaults.as_object().into_iter().flatten() {
        if object[key].is_null() {
            object[key] = default.clone();
        }
    }
}
