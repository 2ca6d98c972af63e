//! `/api/embed`, and the older `/api/embeddings` for one text.

use std::time::Instant;

use axum::Json;
use axum::response::IntoResponse;
use futures_util::FutureExt;
use kiln::{EmbedOptions, Prompt};
use serde::Serialize;

use crate::api::embeddings::{BYTES_PER_NUMBER, MOST_INPUTS, prompt_name};
use crate::blocking::blocking;
use crate::dispatch::Pending;
use crate::error::Result;
use crate::json::Object;
use crate::served::Served;

#[derive(Serialize)]
struct Embedded {
    model: String,
    #[serde(flatten)]
    vectors: Vectors,
    prompt_eval_count: usize,
    total_duration: u64,
}

#[derive(Serialize)]
#[serde(rename_all = "lowercase")]
enum Vectors {
    Embeddings(Vec<Vec<f32>>),
    Embedding(Vec<f32>),
}

pub fn many(served: &Served, request: &Object) -> Result<Pending> {
    let texts = match request.field("input").filter(|input| input.value != "") {
        Some(input) if input.value.is_string() => vec![input.read()?],
        Some(input) => input.list(MOST_INPUTS)?,
        None => Vec::new(),
    };
    embed(served, request, texts, Vectors::Embeddings)
}

pub fn one(served: &Served, request: &Object) -> Result<Pending> {
    let text = request.optional::<String>("prompt")?.filter(|text| !text.is_empty());
    embed(served, request, Vec::from_iter(text), |vectors| Vectors::Embedding(vectors.concat()))
}

/// With no texts, a request only loads its model.
fn embed(
    served: &Served,
    request: &Object,
    texts: Vec<String>,
    shape: fn(Vec<Vec<f32>>) -> Vectors,
) -> Result<Pending> {
    let (began, served, mut options) = (Instant::now(), served.clone(), EmbedOptions::default());
    options.dimensions = request.optional("dimensions")?.filter(|&count| count > 0);
    options.truncate = request.optional("truncate")?.unwrap_or(true);
    options.prompt_name = prompt_name(request)?;
    let inputs: Vec<Prompt> = texts.into_iter().map(Prompt::Text).collect();
    let batch = (!inputs.is_empty()).then(|| served.model.embed(&inputs, &options)).transpose()?;
    let tokens = batch.as_ref().map_or(0, |batch| batch.tokens());
    let answer = async move {
        let vectors = match batch {
            Some(batch) => batch.finish_async().await?,
            None => Vec::new(),
        };
        let numbers: usize = vectors.iter().map(Vec::len).sum();
        let _text = served.model.account().charge(numbers * BYTES_PER_NUMBER)?;
        let (model, total_duration) = (served.name.clone(), began.elapsed().as_nanos() as u64);
        let embedded = move || Embedded {
            model,
            vectors: shape(vectors),
            prompt_eval_count: tokens,
            total_duration,
        };
        blocking(|| Ok(Json(embedded()).into_response())).await
    };
    Ok((tokens, answer.boxed()))
}
