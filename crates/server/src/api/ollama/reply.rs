//! Writes Ollama's chunks. A stream sends one for each event, and a whole reply one at the end.

use std::time::Instant;

use axum::Json;
use axum::response::{IntoResponse, Response};
use jiff::Timestamp;
use kiln::{Event, FinishReason, Model, ScoredToken, Usage};
use serde_json::{Value, json};

use crate::api::logprobs::Logprobs;
use crate::error::ApiError;
use crate::job::Reply;
use crate::served::Served;
use crate::sse::Frames;
use crate::wire::new_id;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Shape {
    Chat,
    Generate,
}

impl Shape {
    pub fn chunk(self, model: &str, text: &str) -> Value {
        let mut chunk =
            json!({"model": model, "created_at": Timestamp::now().to_string(), "done": false});
        match self {
            Self::Chat => chunk["message"] = json!({"role": "assistant", "content": text}),
            Self::Generate => chunk["response"] = text.into(),
        }
        chunk
    }

    pub fn only_done(self, model: &str, reason: &str) -> Value {
        let mut chunk = self.chunk(model, "");
        (chunk["done"], chunk["done_reason"]) = (true.into(), reason.into());
        chunk
    }
}

pub struct OllamaReply {
    shape: Shape,
    name: String,
    model: Model,
    began: Instant,
    first_token: Option<Instant>,
    was_cut_short: bool,
    /// A call's name and arguments, which are sent only when they are whole.
    open_call: (String, String),
    calls_made: usize,
    unsent: Unsent,
}

#[derive(Default)]
struct Unsent {
    thinking: String,
    text: String,
    calls: Vec<Value>,
    tokens: Vec<ScoredToken>,
}

impl OllamaReply {
    pub fn new(served: &Served, shape: Shape) -> Box<Self> {
        Box::new(Self {
            shape,
            name: served.name.clone(),
            model: served.model.clone(),
            began: Instant::now(),
            first_token: None,
            was_cut_short: false,
            open_call: Default::default(),
            calls_made: 0,
            unsent: Unsent::default(),
        })
    }

    fn chunk(&mut self) -> Value {
        let Unsent { thinking, text, calls, tokens } = std::mem::take(&mut self.unsent);
        let mut chunk = self.shape.chunk(&self.name, &text);
        if !tokens.is_empty() {
            chunk["logprobs"] = json!(Logprobs { model: &self.model, tokens: &tokens });
        }
        let holder = if self.shape == Shape::Chat { &mut chunk["message"] } else { &mut chunk };
        if !thinking.is_empty() {
            holder["thinking"] = thinking.into();
        }
        if !calls.is_empty() {
            holder["tool_calls"] = calls.into();
        }
        chunk
    }

    fn last(&mut self, usage: Usage) -> Value {
        let (mut chunk, now) = (self.chunk(), Instant::now());
        let first_token = self.first_token.unwrap_or(now);
        let nanoseconds = |from: Instant, to: Instant| json!((to - from).as_nanos() as u64);
        chunk["done"] = true.into();
        chunk["done_reason"] = if self.was_cut_short { "length" } else { "stop" }.into();
        chunk["total_duration"] = nanoseconds(self.began, now);
        chunk["load_duration"] = 0.into();
        chunk["prompt_eval_count"] = usage.prompt_tokens.into();
        chunk["prompt_eval_duration"] = nanoseconds(self.began, first_token);
        chunk["eval_count"] = usage.output_tokens.into();
        chunk["eval_duration"] = nanoseconds(first_token, now);
        chunk
    }
}

impl Reply for OllamaReply {
    fn event(&mut self, _: usize, event: Event, stream: Option<&mut Frames>) {
        match event {
            Event::Thinking(text) => self.unsent.thinking += &text,
            Event::Text(text) => self.unsent.text += &text,
            Event::ToolCallStart(name) => return self.open_call = (name, String::new()),
            Event::ToolCallArguments(more) => return self.open_call.1 += &more,
            Event::ToolCallEnd => {
                let (name, arguments) = std::mem::take(&mut self.open_call);
                let arguments = Value::Object(serde_json::from_str(&arguments).unwrap_or_default());
                let function =
                    json!({"index": self.calls_made, "name": name, "arguments": arguments});
                self.unsent.calls.push(json!({"id": new_id("call_"), "function": function}));
                self.calls_made += 1;
            }
            Event::Logprobs(token) => return self.unsent.tokens.push(token),
            Event::Finished(reason, _) => {
                return self.was_cut_short = reason == FinishReason::Length;
            }
            _ => return,
        }
        if let Some(stream) = stream {
            stream.line(&self.chunk());
        }
    }

    fn streams_by_default(&self) -> bool {
        true
    }

    fn first_token(&mut self, at: Instant) {
        self.first_token = Some(at);
    }

    fn keep_alive(&mut self, stream: &mut Frames) {
        stream.line(&self.chunk());
    }

    fn end(&mut self, usage: Usage, stream: &mut Frames) {
        stream.line(&self.last(usage));
    }

    fn fail(&mut self, error: &ApiError, stream: &mut Frames) {
        stream.line(&error.ollama_body());
    }

    fn whole(mut self: Box<Self>, usage: Usage) -> Response {
        Json(self.last(usage)).into_response()
    }
}
