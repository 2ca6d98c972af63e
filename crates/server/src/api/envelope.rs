//! What wraps the choices of both of OpenAI's completion APIs.

use std::time::Instant;

use axum::Json;
use axum::response::{IntoResponse, Response};
use kiln::Usage;
use serde::Serialize;
use serde_json::{Value, json};

use super::{new_id, unix_time};
use crate::error::Result;
use crate::json::Object;
use crate::served::Served;
use crate::sse::Frames;

/// How one API names its replies.
pub struct Names {
    pub id_prefix: &'static str,
    pub whole: &'static str,
    pub chunk: &'static str,
}

pub struct Envelope {
    names: Names,
    id: String,
    created: u64,
    model: String,
    streams_usage: bool,
    pub first_token: Option<Instant>,
}

#[derive(Serialize)]
struct Body<'a, C> {
    id: &'a str,
    object: &'a str,
    created: u64,
    model: &'a str,
    choices: &'a [C],
    #[serde(skip_serializing_if = "Option::is_none")]
    usage: Option<Value>,
}

impl Envelope {
    pub fn new(served: &Served, request: &Object, names: Names) -> Result<Self> {
        let streams_usage = match request.optional::<Object>("stream_options")? {
            Some(options) => options.or_default("include_usage")?,
            None => false,
        };
        let (id, created, model) = (new_id(names.id_prefix), unix_time(), served.name.clone());
        Ok(Self { names, id, created, model, streams_usage, first_token: None })
    }

    pub fn chunk(&self, choice: impl Serialize, stream: &mut Frames) {
        let usage = self.streams_usage.then_some(Value::Null);
        stream.data(&self.body(self.names.chunk, &[choice], usage));
    }

    pub fn end(&self, usage: Usage, stream: &mut Frames) {
        if self.streams_usage {
            let mut last = json!(self.body::<()>(self.names.chunk, &[], Some(usage_json(usage))));
            // In llama.cpp's spelling. A busy browser gets chunks in bursts, and cannot time them.
            if let Some(began) = self.first_token.filter(|_| usage.output_tokens > 1) {
                let speed = (usage.output_tokens - 1) as f64 / began.elapsed().as_secs_f64();
                last["timings"] = json!({"predicted_per_second": speed});
            }
            stream.data(&last);
        }
        stream.done();
    }

    pub fn whole(&self, choices: &[impl Serialize], usage: Usage) -> Response {
        Json(self.body(self.names.whole, choices, Some(usage_json(usage)))).into_response()
    }

    fn body<'a, C>(
        &'a self,
        object: &'a str,
        choices: &'a [C],
        usage: Option<Value>,
    ) -> Body<'a, C> {
        Body { id: &self.id, object, created: self.created, model: &self.model, choices, usage }
    }
}

fn usage_json(usage: Usage) -> Value {
    json!({
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.output_tokens,
        "total_tokens": usage.prompt_tokens + usage.output_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
    })
}
