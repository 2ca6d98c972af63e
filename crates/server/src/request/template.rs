//! The options that steer a chat template: thinking, and where the prompt stops.

use kiln::{ChatOptions, Message, PromptEnd, Role};

use super::generate::limit;
use super::reader::Reader;
use crate::error::Result;
use crate::json::Object;

const EFFORTS: &[&str] = &["none", "minimal", "low", "medium", "high", "xhigh", "max"];

/// vLLM's and llama.cpp's fields, which all three chat APIs take.
pub fn read_template_options(reader: &Reader, request: &Object) -> Result<ChatOptions> {
    let mut options = ChatOptions::default();
    options.free_tool_calls = reader.served.conversations.free_tool_calls;
    if let Some(kwargs) = request.optional::<Object>("chat_template_kwargs")? {
        options.thinking = kwargs.optional("enable_thinking")?;
        options.template_kwargs = kwargs.map.clone();
    }
    options.thinking = options.thinking.or(request.optional("enable_thinking")?);
    options.reasoning_effort = read_effort(request, "reasoning_effort")?;
    let budgets = ["thinking_budget", "thinking_token_budget", "reasoning_budget"];
    options.thinking_budget = limit(request.any_field(&budgets), 0)?;
    if let Some(reasoning) = request.optional::<Object>("reasoning")? {
        options.reasoning_effort = read_effort(&reasoning, "effort")?.or(options.reasoning_effort);
        options.thinking = reasoning.optional("enabled")?.or(options.thinking);
        options.thinking_budget = reasoning.optional("max_tokens")?.or(options.thinking_budget);
    }
    if let Some(thinking) = request.optional::<Object>("thinking")? {
        // Anthropic keeps adding ways to say yes, such as `adaptive`.
        options.thinking = Some(thinking.required::<&str>("type")? != "disabled");
        options.thinking_budget = thinking.optional("budget_tokens")?.or(options.thinking_budget);
    }
    let continues = request.or_default("continue_final_message")?;
    options.prompt_end = match (continues, request.optional("add_generation_prompt")?) {
        (true, Some(true)) => {
            let reason = "cannot be used together with add_generation_prompt";
            return Err(request.invalid("continue_final_message", reason));
        }
        (true, _) => PromptEnd::Continue,
        (false, Some(false)) => PromptEnd::Closed,
        (false, _) => PromptEnd::NewTurn,
    };
    Ok(options)
}

pub fn read_effort(object: &Object, key: &str) -> Result<Option<String>> {
    Ok(object.one_of(key, EFFORTS)?.map(String::from))
}

/// No open model has a switch for `verbosity`, so it becomes the last of the opening instructions.
pub fn apply_verbosity(object: &Object, messages: &mut Vec<Message>) -> Result<()> {
    let instruction = match object.one_of("verbosity", &["low", "medium", "high"])? {
        Some("low") => "Keep your answers brief.",
        Some("high") => "Answer in full detail.",
        _ => return Ok(()),
    };
    let instructs = |message: &&Message| matches!(message.role, Role::System | Role::Developer);
    messages.insert(messages.iter().take_while(instructs).count(), Message::system(instruction));
    Ok(())
}
