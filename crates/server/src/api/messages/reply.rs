//! Writes a message, or its stream of events.

use axum::Json;
use axum::response::{IntoResponse, Response};
use kiln::{Event, FinishReason, Usage};
use serde_json::{Value, json};

use super::signature;
use crate::api::blocks::{Block, Blocks, Ending, Kind, Writer};
use crate::api::new_id;
use crate::error::{ApiError, Result};
use crate::job::Reply;
use crate::json::Object;
use crate::served::Served;
use crate::sse::Frames;

pub struct MessageReply {
    has_started: bool,
    blocks: Blocks,
    message: Draft,
}

struct Draft {
    id: String,
    model: String,
    hides_thinking: bool,
    /// By block index, with null for one that is left out.
    content: Vec<Value>,
    finish: Option<FinishReason>,
    max_tokens: usize,
    /// The reply ended short of `max_tokens`.
    had_tokens_left: bool,
}

struct BlockWriter<'a> {
    message: &'a mut Draft,
    stream: Option<&'a mut Frames>,
}

impl MessageReply {
    pub fn new(served: &Served, request: &Object) -> Result<Self> {
        let hides_thinking = match request.optional::<Object>("thinking")? {
            Some(thinking) => thinking.optional("display")? == Some("omitted"),
            None => false,
        };
        let model = request.optional("model")?.unwrap_or_else(|| served.name.clone());
        let id = new_id("msg_");
        let message = Draft {
            id,
            model,
            hides_thinking,
            content: Vec::new(),
            finish: None,
            max_tokens: request.required("max_tokens")?,
            had_tokens_left: false,
        };
        Ok(Self { has_started: false, blocks: Blocks::default(), message })
    }
}

impl Reply for MessageReply {
    fn event(&mut self, _: usize, event: Event, mut stream: Option<&mut Frames>) {
        match (&event, &mut stream) {
            (Event::Started(usage), Some(stream)) => {
                self.has_started = true;
                stream
                    .typed(&json!({"type": "message_start", "message": self.message.json(*usage)}));
            }
            (Event::Finished(reason, usage), _) => {
                self.message.finish = Some(reason.clone());
                self.message.had_tokens_left = usage.output_tokens < self.message.max_tokens;
            }
            _ => {}
        }
        self.blocks.push(&event, &mut BlockWriter { message: &mut self.message, stream });
    }

    /// `message_start` has to be the first event, and it waits for the count of cached tokens.
    fn keep_alive(&mut self, stream: &mut Frames) {
        if self.has_started { stream.typed(&json!({"type": "ping"})) } else { stream.keep_alive() }
    }

    fn end(&mut self, usage: Usage, stream: &mut Frames) {
        let (stop_reason, stop_sequence) = self.message.stop();
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_sequence});
        stream.typed(&json!({"type": "message_delta", "delta": delta, "usage": usage_json(usage)}));
        stream.typed(&json!({"type": "message_stop"}));
    }

    fn fail(&mut self, error: &ApiError, stream: &mut Frames) {
        stream.typed(&error.anthropic_body());
    }

    fn whole(self: Box<Self>, usage: Usage) -> Response {
        Json(self.message.json(usage)).into_response()
    }
}

impl Draft {
    fn json(&self, usage: Usage) -> Value {
        let (stop_reason, stop_sequence) = self.stop();
        json!({
            "id": self.id,
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": Vec::from_iter(self.content.iter().filter(|block| !block.is_null())),
            "stop_reason": stop_reason,
            "stop_sequence": stop_sequence,
            "usage": usage_json(usage),
        })
    }

    fn stop(&self) -> (Option<&str>, Option<&str>) {
        match &self.finish {
            None => (None, None),
            Some(FinishReason::StopString(stop)) => (Some("stop_sequence"), Some(stop)),
            Some(FinishReason::ToolCalls) => (Some("tool_use"), None),
            Some(FinishReason::Length) if self.had_tokens_left => {
                (Some("model_context_window_exceeded"), None)
            }
            Some(FinishReason::Length) => (Some("max_tokens"), None),
            Some(_) => (Some("end_turn"), None),
        }
    }
}

/// Unlike OpenAI's, `input_tokens` leaves out what came from the cache.
fn usage_json(usage: Usage) -> Value {
    json!({
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output_tokens,
        "output_tokens_details": {"thinking_tokens": usage.thinking_tokens},
    })
}

impl BlockWriter<'_> {
    fn send(&mut self, event: Value) {
        if let Some(stream) = &mut self.stream {
            stream.typed(&event);
        }
    }

    fn send_delta(&mut self, block: &Block, delta: Value) {
        self.send(json!({"type": "content_block_delta", "index": block.index, "delta": delta}));
    }
}

impl Writer for BlockWriter<'_> {
    fn open(&mut self, block: &Block) {
        let empty = match &block.kind {
            Kind::Thinking => json!({"type": "thinking", "thinking": "", "signature": ""}),
            Kind::Text => json!({"type": "text", "text": ""}),
            Kind::Call(name) => {
                json!({"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}})
            }
        };
        self.send(
            json!({"type": "content_block_start", "index": block.index, "content_block": empty}),
        );
        self.message.content.push(empty);
    }

    fn grow(&mut self, block: &Block, delta: &str) {
        let delta = match block.kind {
            Kind::Thinking if self.message.hides_thinking => return,
            Kind::Thinking => json!({"type": "thinking_delta", "thinking": delta}),
            Kind::Text => json!({"type": "text_delta", "text": delta}),
            Kind::Call(_) => json!({"type": "input_json_delta", "partial_json": delta}),
        };
        self.send_delta(block, delta);
    }

    fn close(&mut self, block: Block, ending: Ending) {
        let content = &mut self.message.content[block.index];
        match block.kind {
            Kind::Thinking => {
                let text = block.text.as_str();
                let (shown, hidden) =
                    if self.message.hides_thinking { ("", text) } else { (text, "") };
                let signature = signature::seal(hidden);
                content["thinking"] = json!(shown);
                content["signature"] = json!(signature);
                self.send_delta(&block, json!({"type": "signature_delta", "signature": signature}));
            }
            Kind::Text => content["text"] = json!(block.text),
            Kind::Call(_) if ending == Ending::Malformed => *content = Value::Null,
            // The arguments of a call that was cut short do not parse, and stay empty.
            Kind::Call(_) => {
                content["input"] =
                    Value::Object(serde_json::from_str(&block.text).unwrap_or_default());
            }
        }
        self.send(json!({"type": "content_block_stop", "index": block.index}));
    }
}
