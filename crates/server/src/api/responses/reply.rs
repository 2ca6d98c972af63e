//! Writes a response, and the events of its life.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use kiln::{Event, FinishReason, Usage};
use serde_json::{Value, json};

use super::items::{ItemWriter, Items};
use super::toolbox::Toolbox;
use crate::api::blocks::Blocks;
use crate::api::{new_id, unix_time};
use crate::error::ApiError;
use crate::job::Reply;
use crate::served::{Conversations, Served};
use crate::sse::Frames;
use crate::stored::Turn;

/// Codex gives up on a stream that has only comments, so one keep-alive in this many is an event.
const COMMENTS_PER_EVENT: usize = 60;

pub struct ResponseReply {
    /// All of the response but its output.
    response: Value,
    blocks: Blocks,
    items: Items,
    was_cut_short: bool,
    keep_alives: usize,
    /// The request's items, if the response is to be stored.
    input: Option<String>,
    conversations: Arc<Conversations>,
}

impl ResponseReply {
    pub fn new(served: &Served, settings: Value, toolbox: Toolbox, input: Option<String>) -> Self {
        let mut response = settings;
        response["id"] = json!(new_id("resp_"));
        response["object"] = json!("response");
        response["created_at"] = json!(unix_time());
        response["model"] = json!(served.name);
        response["status"] = json!("in_progress");
        for key in ["completed_at", "error", "incomplete_details", "usage"] {
            response[key] = Value::Null;
        }
        let items = Items::new(served.model.clone(), toolbox);
        Self {
            response,
            blocks: Blocks::default(),
            items,
            was_cut_short: false,
            keep_alives: 0,
            input,
            conversations: served.conversations.clone(),
        }
    }

    fn snapshot(&self) -> Value {
        let mut response = self.response.clone();
        response["output"] =
            self.items.output.iter().filter(|item| !item.is_null()).cloned().collect();
        response
    }

    fn announce(&mut self, name: &str, stream: &mut Frames) {
        let fields = json!({"response": self.snapshot()});
        self.items.send(name, fields, stream);
    }

    /// Stores the finished response, and returns its status.
    fn settle(&mut self, usage: Usage) -> &'static str {
        let status = if self.was_cut_short { "incomplete" } else { "completed" };
        self.response["status"] = json!(status);
        if self.was_cut_short {
            self.response["incomplete_details"] = json!({"reason": "max_output_tokens"});
        } else {
            self.response["completed_at"] = json!(unix_time());
        }
        self.response["usage"] = json!({
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.output_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.thinking_tokens},
            "total_tokens": usage.prompt_tokens + usage.output_tokens,
        });
        if let Some(input) = self.input.take() {
            self.conversations.responses.insert(Turn::new(input, &self.snapshot()));
        }
        status
    }
}

impl Reply for ResponseReply {
    fn begin(&mut self, stream: &mut Frames) {
        self.announce("created", stream);
        self.announce("in_progress", stream);
    }

    fn event(&mut self, _: usize, event: Event, stream: Option<&mut Frames>) {
        self.was_cut_short = matches!(event, Event::Finished(FinishReason::Length, _));
        match event {
            Event::Logprobs(token) => self.items.tokens.push(token),
            _ => self.blocks.push(&event, &mut ItemWriter { items: &mut self.items, stream }),
        }
    }

    fn keep_alive(&mut self, stream: &mut Frames) {
        self.keep_alives += 1;
        if self.keep_alives.is_multiple_of(COMMENTS_PER_EVENT) && self.items.output.is_empty() {
            self.announce("in_progress", stream);
        }
        stream.keep_alive();
    }

    fn end(&mut self, usage: Usage, stream: &mut Frames) {
        let status = self.settle(usage);
        self.announce(status, stream);
    }

    fn fail(&mut self, error: &ApiError, stream: &mut Frames) {
        self.response["status"] = json!("failed");
        self.response["error"] = json!({"code": "server_error", "message": error.message});
        self.announce("failed", stream);
    }

    fn whole(mut self: Box<Self>, usage: Usage) -> Response {
        self.settle(usage);
        Json(self.snapshot()).into_response()
    }
}
