//! `/tokenize` and `/detokenize`, with vLLM's fields.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::json;

use super::chat;
use crate::error::Result;
use crate::json::Object;
use crate::request::{Reader, token_ids};
use crate::served::Served;

#[derive(Serialize)]
struct Tokenized {
    count: usize,
    max_model_len: usize,
    tokens: Vec<u32>,
    token_strs: Option<Vec<String>>,
}

pub fn tokenize(served: &Served, request: &Object) -> Result<Response> {
    let spelled: bool = request.or_default("return_token_strs")?;
    let tokens = tokens(served, request)?;
    let token_strs =
        spelled.then(|| tokens.iter().map(|&id| served.model.token_text(id)).collect());
    let max_model_len = served.model.info().context_length;
    Ok(Json(Tokenized { count: tokens.len(), max_model_len, tokens, token_strs }).into_response())
}

fn tokens(served: &Served, request: &Object) -> Result<Vec<u32>> {
    // `content` is llama.cpp's name.
    match (request.any_field(&["prompt", "content"]), request.field("messages")) {
        (Some(text), None) => {
            let adds_special_tokens = request.optional("add_special_tokens")?.unwrap_or(true);
            Ok(served.model.tokenize(text.read()?, adds_special_tokens)?)
        }
        (None, Some(_)) => {
            let mut reader = Reader::new(served);
            let (messages, options) = chat::conversation(&mut reader, request)?;
            served.model.chat_tokens(&messages, &options).map_err(|it| reader.spellings.explain(it))
        }
        _ => Err(request.invalid("prompt", "give either prompt or messages")),
    }
}

pub fn detokenize(served: &Served, request: &Object) -> Result<Response> {
    let tokens = token_ids(&served.model, &request.required("tokens")?)?;
    Ok(Json(json!({"prompt": served.model.detokenize(&tokens)?})).into_response())
}
