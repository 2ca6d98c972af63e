//! Writes a response's output items, and the events that build each one.

use kiln::{Model, ScoredToken};
use serde_json::{Value, json};

use super::kinds::ToolKind;
use super::toolbox::Toolbox;
use crate::api::blocks::{Block, Ending, Kind, Writer};
use crate::api::logprobs::Logprobs;
use crate::api::new_id;
use crate::sse::Frames;

pub struct Items {
    /// By block index, with null for one that is left out.
    pub output: Vec<Value>,
    /// Scored tokens of the open item, and how many of them have been sent.
    pub tokens: Vec<ScoredToken>,
    tokens_sent: usize,
    events_sent: usize,
    model: Model,
    toolbox: Toolbox,
}

pub struct ItemWriter<'a> {
    pub items: &'a mut Items,
    pub stream: Option<&'a mut Frames>,
}

impl Items {
    pub fn new(model: Model, toolbox: Toolbox) -> Self {
        Self {
            output: Vec::new(),
            tokens: Vec::new(),
            tokens_sent: 0,
            events_sent: 0,
            model,
            toolbox,
        }
    }

    /// Sends `response.{name}`.
    pub fn send(&mut self, name: &str, mut fields: Value, stream: &mut Frames) {
        fields["type"] = json!(format!("response.{name}"));
        fields["sequence_number"] = json!(self.events_sent);
        self.events_sent += 1;
        stream.typed(&fields);
    }

    fn logprobs(&self, tokens: std::ops::Range<usize>) -> Value {
        json!(Logprobs { model: &self.model, tokens: &self.tokens[tokens] })
    }

    /// The one content part of a message or of a reasoning item.
    fn part(&self, block: &Block) -> Option<Value> {
        let text = &block.text;
        match block.kind {
            Kind::Thinking => Some(json!({"type": "reasoning_text", "text": text})),
            Kind::Text => Some(json!({
                "type": "output_text",
                "text": text,
                "annotations": [],
                "logprobs": self.logprobs(0..self.tokens_sent),
            })),
            Kind::Call(_) => None,
        }
    }

    fn new_call(&self, name: &str) -> Value {
        let tool = self.toolbox.identify(name);
        let mut call = json!({"id": new_id(tool.kind.id_prefix()), "call_id": new_id("call_")});
        tool.kind.write_call(&mut call, "");
        if tool.kind.fixed_name().is_none() {
            call["name"] = json!(tool.name);
        }
        if let Some(namespace) = tool.namespace {
            call["namespace"] = json!(namespace);
        }
        call
    }
}

impl ItemWriter<'_> {
    fn send_item(&mut self, name: &str, block: &Block) {
        let Some(stream) = &mut self.stream else { return };
        let fields = json!({"output_index": block.index, "item": self.items.output[block.index]});
        self.items.send(name, fields, stream);
    }

    /// Sends an event about what is inside an item.
    fn send_within(&mut self, name: &str, block: &Block, mut fields: Value) {
        let Some(stream) = &mut self.stream else { return };
        fields["item_id"] = self.items.output[block.index]["id"].clone();
        fields["output_index"] = json!(block.index);
        if !matches!(block.kind, Kind::Call(_)) {
            fields["content_index"] = json!(0);
        }
        self.items.send(name, fields, stream);
    }

    fn close_call(&mut self, block: &Block, name: &str) {
        let tool = self.items.toolbox.identify(name);
        let item = &mut self.items.output[block.index];
        tool.kind.write_call(item, &block.text);
        if tool.kind == ToolKind::Custom {
            let input = item["input"].clone();
            self.send_within("custom_tool_call_input.delta", block, json!({"delta": input}));
            self.send_within("custom_tool_call_input.done", block, json!({"input": input}));
        } else if tool.kind == ToolKind::Function {
            let fields = json!({"name": tool.name, "arguments": block.text});
            self.send_within("function_call_arguments.done", block, fields);
        }
    }
}

impl Writer for ItemWriter<'_> {
    fn open(&mut self, block: &Block) {
        let mut item = match &block.kind {
            Kind::Thinking => {
                json!({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []})
            }
            Kind::Text => {
                json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []})
            }
            Kind::Call(name) => self.items.new_call(name),
        };
        item["status"] = json!("in_progress");
        self.items.output.push(item);
        self.send_item("output_item.added", block);
        if let Some(part) = self.items.part(block) {
            self.send_within("content_part.added", block, json!({"part": part}));
        }
    }

    fn grow(&mut self, block: &Block, delta: &str) {
        let scored = self.items.tokens.len();
        let tokens = std::mem::replace(&mut self.items.tokens_sent, scored)..scored;
        let mut fields = json!({"delta": delta});
        let name = match &block.kind {
            Kind::Thinking => "reasoning_text.delta",
            Kind::Text => {
                fields["logprobs"] = self.items.logprobs(tokens);
                "output_text.delta"
            }
            // Its own form is made from the JSON, when that is whole.
            Kind::Call(name) if self.items.toolbox.identify(name).kind != ToolKind::Function => {
                return;
            }
            Kind::Call(_) => "function_call_arguments.delta",
        };
        self.send_within(name, block, fields);
    }

    fn close(&mut self, block: Block, ending: Ending) {
        if let Kind::Call(name) = &block.kind {
            self.close_call(&block, name);
        }
        if let Some(part) = self.items.part(&block) {
            let mut fields = json!({"text": block.text});
            if let Some(logprobs) = part.get("logprobs") {
                fields["logprobs"] = logprobs.clone();
            }
            let name =
                if block.kind == Kind::Text { "output_text.done" } else { "reasoning_text.done" };
            self.send_within(name, &block, fields);
            self.send_within("content_part.done", &block, json!({"part": part}));
            self.items.output[block.index]["content"] = json!([part]);
        }
        let sent = std::mem::take(&mut self.items.tokens_sent);
        self.items.tokens.drain(..sent);
        let status = if ending == Ending::Whole { "completed" } else { "incomplete" };
        self.items.output[block.index]["status"] = json!(status);
        self.send_item("output_item.done", &block);
        if ending == Ending::Malformed && self.stream.is_none() {
            self.items.output[block.index] = Value::Null;
        }
    }
}
