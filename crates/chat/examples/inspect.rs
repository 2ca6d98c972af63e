//! Shows what this crate makes of a request, for comparisons with other implementations.
//!
//! Reads one JSON object a line and writes one. `folder` holds the tokenizer and template. With
//! `text` it encodes and decodes. With OpenAI's `messages` it renders them, parses each list of
//! tokens in `replies`, finds the first that its guide bars, and draws `samples` random replies under
//! the request's guide. With `gguf` in place of `folder`, it encodes each of `texts`.

use std::error::Error;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::Path;

use kiln_chat::{
    ChatOptions, ChatTemplate, Guide, Guides, Message, OutputFormat, Part, PromptEnd, ReplyEvent,
    ReplyParser, ReplyPlan, Role, Tokenizer, Tool, ToolCall, ToolChoice,
};
use kiln_checkpoint::{Templates, TokenizerSource};
use serde_json::{Value, json};

type Outcome<T> = Result<T, Box<dyn Error>>;

const MAX_SAMPLE_TOKENS: usize = 3000;

fn main() -> Outcome<()> {
    for line in std::io::stdin().lines() {
        let answer = inspect(&serde_json::from_str(&line?)?);
        println!("{}", answer.unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(())
}

fn inspect(request: &Value) -> Outcome<Value> {
    if let Some(file) = request["gguf"].as_str() {
        let tokenizer = Tokenizer::new(&kiln_checkpoint::gguf::read_tokenizer(file.as_ref())?)?;
        let bare = items(&request["texts"]).map(|own| tokenizer.encode_bare(text(own)));
        return Ok(json!({"bare": bare.collect::<Result<Vec<_>, _>>()?}));
    }
    let folder = Path::new(text(&request["folder"]));
    let tokenizer = Tokenizer::new(&TokenizerSource::read(folder)?)?;
    if let Some(text) = request["text"].as_str() {
        let (tokens, bare) = (tokenizer.encode(text)?, tokenizer.encode_bare(text)?);
        return Ok(json!({"tokens": tokens, "bare": bare, "text": tokenizer.decode(&tokens)}));
    }
    let template = ChatTemplate::new(&Templates::read(folder)?, &tokenizer)?;
    let messages: Vec<Message> = items(&request["messages"]).map(message).collect();
    let prompt = template.prompt(&messages, &options(request))?;

    let ends = template.end_tokens();
    let mut replies: Vec<Vec<u32>> =
        serde_json::from_value(request.get("replies").cloned().unwrap_or(json!([])))?;
    let mut barred = Vec::new();
    if let Some(guide) =
        Guides::new(&tokenizer, tokenizer.vocab_size(), ends).guide(&prompt.plan)?
    {
        for tokens in &replies {
            barred.push(first_barred(guide.clone(), tokens)?);
        }
        for seed in 0..request["samples"].as_u64().unwrap_or(0) {
            replies.extend(sample(guide.clone(), &tokenizer, ends, seed)?);
        }
    }
    Ok(json!({
        "text": prompt.text,
        "tokens": prompt.tokens,
        "snapshots": prompt.snapshots,
        "end_tokens": ends,
        "barred_at": barred,
        "replies": replies.iter().map(|tokens| parse(&prompt.plan, tokens)).collect::<Value>(),
    }))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().into_iter().flatten()
}

fn message(value: &Value) -> Message {
    let role = match text(&value["role"]) {
        "system" => Role::System,
        "developer" => Role::Developer,
        "assistant" => Role::Assistant,
        "tool" => Role::Tool,
        _ => Role::User,
    };
    let whole = value["content"].as_str().map(|text| Part::Text(text.into()));
    let parts = items(&value["content"]).map(|part| match part["text"].as_str() {
        Some(text) => Part::Text(text.into()),
        None => Part::Image([].into()),
    });
    let mut message = Message::new(role, parts.chain(whole).collect());
    message.reasoning = value["reasoning_content"].as_str().map(String::from);
    message.tool_call_id = value["tool_call_id"].as_str().map(String::from);
    for call in items(&value["tool_calls"]) {
        let (name, arguments) = (&call["function"]["name"], &call["function"]["arguments"]);
        message.tool_calls.push(ToolCall::new(
            text(&call["id"]),
            text(name),
            arguments.to_string(),
        ));
    }
    message
}

fn options(request: &Value) -> ChatOptions {
    let mut options = ChatOptions::default();
    for tool in items(&request["tools"]).map(|tool| &tool["function"]) {
        let parameters = tool["parameters"].clone();
        options.tools.push(Tool::new(text(&tool["name"]), text(&tool["description"]), parameters));
    }
    options.tool_choice = match request["tool_choice"].as_str() {
        None => ToolChoice::Auto,
        Some("required") => ToolChoice::Required,
        Some(name) => ToolChoice::Named(name.into()),
    };
    options.prompt_end = match text(&request["prompt_end"]) {
        "continue" => PromptEnd::Continue,
        "closed" => PromptEnd::Closed,
        _ => PromptEnd::NewTurn,
    };
    options.format = request.get("schema").cloned().map(OutputFormat::JsonSchema);
    options.thinking_budget = request["thinking_budget"].as_u64().map(|budget| budget as usize);
    options.template_kwargs = request["variables"].as_object().cloned().unwrap_or_default();
    options
}

fn first_barred(mut guide: Guide, tokens: &[u32]) -> Outcome<Option<usize>> {
    for (index, &token) in tokens.iter().enumerate() {
        if guide.mask()?.is_some_and(|mask| mask[token as usize / 32] >> (token % 32) & 1 == 0) {
            return Ok(Some(index));
        }
        guide.accept(token)?;
    }
    Ok(None)
}

/// A random reply that the guide allows, if it ends soon enough.
fn sample(
    mut guide: Guide,
    tokenizer: &Tokenizer,
    ends: &[u32],
    seed: u64,
) -> Outcome<Option<Vec<u32>>> {
    let mut tokens = Vec::new();
    while tokens.len() < MAX_SAMPLE_TOKENS {
        let mask = guide.mask()?.ok_or("the guide allows anything")?;
        let is_allowed = |&token: &u32| mask[token as usize / 32] >> (token % 32) & 1 == 1;
        // Markers and closing punctuation get better odds, so that strings come to an end.
        let draw = |&token: &u32| {
            let mut hasher = DefaultHasher::new();
            (seed, tokens.len(), token).hash(&mut hasher);
            let closes = !matches!(tokenizer.token_bytes(token), [byte] if !b"\"]}".contains(byte));
            hasher.finish() / if closes { 8 } else { 1 }
        };
        let token = (0..tokenizer.vocab_size() as u32).filter(is_allowed).min_by_key(draw);
        let token = token.ok_or("the guide allows nothing")?;
        if ends.contains(&token) {
            return Ok(Some(tokens));
        }
        guide.accept(token)?;
        tokens.push(token);
    }
    Ok(None)
}

fn parse(plan: &ReplyPlan, tokens: &[u32]) -> Value {
    let mut parser = ReplyParser::new(plan, &[]);
    let mut events: Vec<ReplyEvent> = tokens.iter().flat_map(|&token| parser.push(token)).collect();
    events.extend(parser.finish());
    let (mut thinking, mut text, mut calls) = (String::new(), String::new(), Vec::new());
    let (mut name, mut arguments) = (String::new(), String::new());
    for event in events {
        match event {
            ReplyEvent::Thinking(more) => thinking += &more,
            ReplyEvent::Text(more) => text += &more,
            ReplyEvent::ToolCallStart { name: called } => {
                (name, arguments) = (called, String::new())
            }
            ReplyEvent::ToolCallArguments(more) => arguments += &more,
            ReplyEvent::ToolCallBroken => {}
            ReplyEvent::ToolCallEnd => calls.push(json!({"name": name, "arguments": arguments})),
        }
    }
    json!({"thinking": thinking, "text": text, "calls": calls})
}
