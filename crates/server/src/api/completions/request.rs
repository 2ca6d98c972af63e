//! Reads a request to continue text.

use kiln::{Model, Prompt};
use serde_json::Value;

use super::reply::CompletionReply;
use crate::error::Result;
use crate::job::{Input, Job};
use crate::json::{Field, Object};
use crate::limits;
use crate::request::{Reader, limit, logprob_count, token_ids};

/// As OpenAI has it.
const DEFAULT_MAX_TOKENS: usize = 16;

pub fn read(reader: &mut Reader, request: &Object) -> Result<Job> {
    let served = reader.served;
    let min_tokens = request.or_default("min_tokens")?;
    let max_tokens = match request.field("max_tokens") {
        None => Some(DEFAULT_MAX_TOKENS.max(min_tokens)),
        given => limit(given, 0)?,
    };
    let mut options = reader.generate_options(request, max_tokens)?;
    let echoes: bool = request.or_default("echo")?;
    options.logprobs = logprob_count(request, "logprobs")?;
    options.prompt_logprobs = options.logprobs.filter(|_| echoes);
    let format = reader.format(request, None)?;

    let mut prompts = prompts(&served.model, &request.required("prompt")?)?;
    if prompts.len() * options.choices > limits::REPLIES {
        let most = limits::REPLIES;
        return Err(request.invalid("prompt", format!("n times the prompts may be at most {most}")));
    }
    let echo = |prompt: &Prompt| match prompt {
        Prompt::Tokens(tokens) if echoes => served.model.detokenize(tokens),
        Prompt::Text(text) if echoes => Ok(text.clone()),
        _ => Ok(String::new()),
    };
    let echoed = prompts.iter().map(echo).collect::<kiln::Result<_>>()?;
    if let Some(suffix) = request.optional::<&str>("suffix")?.filter(|suffix| !suffix.is_empty()) {
        for prompt in &mut prompts {
            let (Prompt::Text(prefix), false) = (&*prompt, echoes) else {
                return Err(request.invalid("suffix", "needs a prompt of text, and no echo"));
            };
            *prompt = reader.gap(prefix, suffix, &mut options)?;
        }
    }
    if request.optional("add_special_tokens")? == Some(false) {
        for prompt in &mut prompts {
            if let Prompt::Text(text) = prompt {
                *prompt = Prompt::Tokens(served.model.tokenize(text, false)?);
            }
        }
    }
    let reply = Box::new(CompletionReply::new(served, request, &options, echoed)?);
    Ok(Job { input: Input::Prompts(prompts, format), options, reply })
}

/// Text or token ids, one or many.
fn prompts(model: &Model, field: &Field) -> Result<Vec<Prompt>> {
    match field.value.as_array().and_then(|items| items.first()) {
        Some(Value::String(_) | Value::Array(_)) => {
            field.list::<Field>(limits::REPLIES)?.iter().map(|item| prompt(model, item)).collect()
        }
        _ => Ok(vec![prompt(model, field)?]),
    }
}

fn prompt(model: &Model, field: &Field) -> Result<Prompt> {
    match field.value {
        Value::String(text) => Ok(Prompt::Text(text.clone())),
        Value::Array(ids) if ids.is_empty() => Err(field.invalid("must not be empty")),
        Value::Array(_) => Ok(Prompt::Tokens(token_ids(model, field)?)),
        _ => Err(field.expected("text or token ids")),
    }
}
