//! `/v1/embeddings`, and `/v1/rerank` as Cohere, Jina, vLLM and llama.cpp have it.

use axum::Json;
use axum::response::IntoResponse;
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use futures_util::FutureExt;
use kiln::{EmbedOptions, Prompt, RerankOptions};
use serde::Serialize;
use serde_json::{Value, json};

use super::new_id;
use crate::dispatch::Pending;
use crate::error::Result;
use crate::json::{Field, Object};
use crate::served::Served;

/// OpenAI's limit.
pub const MOST_INPUTS: usize = 2048;

/// A number as JSON, in a buffer that doubles.
pub const BYTES_PER_NUMBER: usize = 28;

#[derive(Serialize)]
struct Embeddings {
    object: &'static str,
    model: String,
    data: Vec<Embedding>,
    usage: Value,
}

#[derive(Serialize)]
struct Embedding {
    object: &'static str,
    index: usize,
    embedding: Numbers,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Numbers {
    Floats(Vec<f32>),
    Base64(String),
}

pub fn embed(served: &Served, request: &Object) -> Result<Pending> {
    let is_base64 = request.one_of("encoding_format", &["float", "base64"])? == Some("base64");
    let mut options = EmbedOptions::default();
    options.dimensions = request.optional("dimensions")?;
    options.prompt_name = prompt_name(request)?;
    if let Some(field) = request.field("truncate_prompt_tokens") {
        let context = served.model.info().context_length as i128;
        if !Some(field.integer()?).is_some_and(|tokens| tokens == -1 || tokens >= context) {
            return Err(field.expected(format!("-1, which cuts at the model's {context} tokens")));
        }
        options.truncate = true;
    }
    let batch = served.model.embed(&inputs(&request.required("input")?)?, &options)?;
    let (tokens, served) = (batch.tokens(), served.clone());
    let answer = async move {
        let vectors = batch.finish_async().await?;
        let numbers: usize = vectors.iter().map(Vec::len).sum();
        let _text = served.model.account().charge(numbers * BYTES_PER_NUMBER)?;
        let entry = |(index, vector): (usize, Vec<f32>)| {
            let bytes =
                || vector.iter().flat_map(|number| number.to_le_bytes()).collect::<Vec<_>>();
            let embedding = match is_base64 {
                true => Numbers::Base64(BASE64_STANDARD.encode(bytes())),
                false => Numbers::Floats(vector),
            };
            Embedding { object: "embedding", index, embedding }
        };
        let (data, model) = (vectors.into_iter().enumerate().map(entry).collect(), served.name);
        let embeddings = Embeddings { object: "list", model, data, usage: usage(tokens) };
        crate::blocking::blocking(|| Ok(Json(embeddings).into_response())).await
    };
    Ok((tokens, answer.boxed()))
}

pub fn rerank(served: &Served, request: &Object) -> Result<Pending> {
    let field = request.any_field(&["documents", "texts"]);
    let field = field.ok_or_else(|| request.invalid("documents", "is required"))?;
    let documents = field.list::<Field>(MOST_INPUTS)?.into_iter().map(|document| {
        if document.value.is_object() {
            document.read::<Object>()?.required("text")
        } else {
            document.read()
        }
    });
    let documents: Vec<String> = documents.collect::<Result<_>>()?;
    let raw = request.field("raw_scores").filter(|field| *field.value != false);
    if let Some(option) = request.any_field(&["max_tokens_per_doc", "rank_fields"]).or(raw) {
        return Err(option.invalid("is not supported"));
    }
    let most = request.optional("top_n")?.filter(|&count| count > 0).unwrap_or(usize::MAX);
    let returns = request.any_field(&["return_documents", "return_text"]);
    let returns_documents = returns.map_or(Ok(false), |field| field.read())?;
    // Hugging Face's embedding server takes `texts`, and answers with a bare list.
    let is_bare = request.field("documents").is_none();
    let mut options = RerankOptions::default();
    options.instruction = request.optional("instruction")?;
    let batch = served.model.rerank(request.required("query")?, &documents, &options)?;
    let (tokens, served) = (batch.tokens(), served.clone());
    let documents = Some(documents).filter(|_| returns_documents).unwrap_or_default();
    let copies =
        served.model.account().charge(3 * documents.iter().map(String::len).sum::<usize>())?;
    let answer = async move {
        let mut scores: Vec<_> = batch.finish_async().await?.into_iter().enumerate().collect();
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        let result = |&(index, score): &(usize, f32)| {
            let key = if is_bare { "score" } else { "relevance_score" };
            let mut result = json!({"index": index, key: score});
            match documents.get(index) {
                Some(text) if is_bare => result["text"] = json!(text),
                Some(text) => result["document"] = json!({"text": text}),
                None => {}
            }
            result
        };
        let results: Value = scores.iter().take(most).map(result).collect();
        let id = new_id("rerank-");
        let body = match is_bare {
            true => results,
            false => {
                json!({"id": id, "model": served.name, "results": results, "usage": usage(tokens)})
            }
        };
        drop(copies);
        Ok(Json(body).into_response())
    };
    Ok((tokens, answer.boxed()))
}

/// As Hugging Face's embedding server has it, or as Cohere, Voyage and NVIDIA do.
pub fn prompt_name(request: &Object) -> Result<Option<String>> {
    request.any_field(&["prompt_name", "input_type"]).map(|field| field.read()).transpose()
}

/// A text, token ids, or a list of either.
fn inputs(field: &Field) -> Result<Vec<Prompt>> {
    let input = |field: &Field| match field.value {
        Value::String(text) => Ok(Prompt::Text(text.clone())),
        Value::Array(_) => field.read().map(Prompt::Tokens),
        _ => Err(field.expected("a string or a list of token ids")),
    };
    match field.value.as_array().map(|items| items.first()) {
        Some(None) => Err(field.invalid("must not be empty")),
        Some(Some(first)) if !first.is_number() => {
            field.list::<Field>(MOST_INPUTS)?.iter().map(input).collect()
        }
        _ => Ok(vec![input(field)?]),
    }
}

fn usage(tokens: usize) -> Value {
    json!({"prompt_tokens": tokens, "total_tokens": tokens})
}
