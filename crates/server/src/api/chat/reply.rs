//! Writes a chat completion. A choice gathers events; a stream empties it after each one, and a
//! whole reply once at the end.

use std::collections::HashSet;
use std::time::Instant;

use axum::response::Response;
use kiln::{Event, GenerateOptions, Model, ScoredToken, Usage};
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::envelope::{Envelope, Names};
use crate::api::logprobs::Logprobs;
use crate::api::{finish_reason, new_id};
use crate::error::Result;
use crate::job::Reply;
use crate::json::Object;
use crate::request::custom_input;
use crate::served::Served;
use crate::sse::Frames;

const NAMES: Names =
    Names { id_prefix: "chatcmpl-", whole: "chat.completion", chunk: "chat.completion.chunk" };

pub struct ChatReply {
    envelope: Envelope,
    /// Set if logprobs are wanted.
    model: Option<Model>,
    custom_tools: HashSet<String>,
    choices: Vec<Choice>,
}

#[derive(Clone, Default)]
struct Choice {
    introduced: bool,
    calls_begun: usize,
    unsent: Unsent,
}

#[derive(Clone, Default)]
struct Unsent {
    thinking: String,
    text: String,
    calls: Vec<Call>,
    tokens: Vec<ScoredToken>,
    finish_reason: Option<&'static str>,
}

#[derive(Clone)]
struct Call {
    index: usize,
    /// The id and the name, unless they have been sent.
    head: Option<(String, String)>,
    arguments: String,
    /// Its text is inside the JSON, and is sent when that is whole.
    is_custom: bool,
}

#[derive(Serialize)]
#[serde(rename_all = "snake_case")]
enum Content {
    Message(Value),
    Delta(Value),
}

#[derive(Serialize)]
struct WireChoice<'a> {
    index: usize,
    #[serde(flatten)]
    content: Content,
    logprobs: Option<WireLogprobs<'a>>,
    finish_reason: Option<&'static str>,
}

#[derive(Serialize)]
struct WireLogprobs<'a> {
    content: Logprobs<'a>,
    refusal: (),
}

impl ChatReply {
    pub fn new(
        served: &Served,
        request: &Object,
        options: &GenerateOptions,
        custom_tools: HashSet<String>,
    ) -> Result<Self> {
        Ok(Self {
            envelope: Envelope::new(served, request, NAMES)?,
            custom_tools,
            model: options.logprobs.map(|_| served.model.clone()),
            choices: vec![Choice::default(); options.choices],
        })
    }

    fn wire<'a>(&'a self, index: usize, content: Content, unsent: &'a Unsent) -> WireChoice<'a> {
        let is_wanted = !unsent.tokens.is_empty() || matches!(content, Content::Message(_));
        let logprobs = self.model.as_ref().filter(|_| is_wanted).map(|model| WireLogprobs {
            content: Logprobs { model, tokens: &unsent.tokens },
            refusal: (),
        });
        WireChoice { index, content, logprobs, finish_reason: unsent.finish_reason }
    }

    fn flush(&mut self, index: usize, stream: &mut Frames) {
        let unsent = std::mem::take(&mut self.choices[index].unsent);
        if !std::mem::replace(&mut self.choices[index].introduced, true) {
            let role = Content::Delta(json!({"role": "assistant", "content": ""}));
            self.envelope.chunk(self.wire(index, role, &Unsent::default()), stream);
        }
        let mut delta = unsent.fields(Call::delta);
        if !unsent.text.is_empty() {
            delta["content"] = json!(unsent.text);
        }
        self.envelope.chunk(self.wire(index, Content::Delta(delta), &unsent), stream);
    }
}

impl Reply for ChatReply {
    fn event(&mut self, index: usize, event: Event, stream: Option<&mut Frames>) {
        let Choice { calls_begun, unsent, .. } = &mut self.choices[index];
        let is_within_call = matches!(event, Event::ToolCallStart(_) | Event::ToolCallArguments(_));
        match event {
            Event::Thinking(text) => unsent.thinking += &text,
            Event::Text(text) => unsent.text += &text,
            Event::ToolCallStart(name) => {
                let is_custom = self.custom_tools.contains(&name);
                let (index, head) = (*calls_begun, Some((new_id("call_"), name)));
                unsent.calls.push(Call { index, head, arguments: String::new(), is_custom });
                *calls_begun += 1;
            }
            Event::ToolCallBroken => return drop(unsent.calls.pop()),
            Event::ToolCallEnd if !unsent.calls.is_empty() => {}
            Event::ToolCallArguments(arguments) => match unsent.calls.last_mut() {
                Some(call) => call.arguments += &arguments,
                None => unsent.calls.push(Call {
                    index: *calls_begun - 1,
                    head: None,
                    arguments,
                    is_custom: false,
                }),
            },
            Event::Finished(reason, _) => unsent.finish_reason = Some(finish_reason(&reason)),
            // A token's logprobs go out with the text that it completes.
            Event::Logprobs(token) => return unsent.tokens.push(token),
            _ => return,
        }
        let waits = is_within_call && unsent.calls.last().is_some_and(|call| call.is_custom);
        if let Some(stream) = stream.filter(|_| !waits) {
            self.flush(index, stream);
        }
    }

    fn first_token(&mut self, at: Instant) {
        self.envelope.first_token = Some(at);
    }

    fn end(&mut self, usage: Usage, stream: &mut Frames) {
        self.envelope.end(usage, stream);
    }

    fn whole(self: Box<Self>, usage: Usage) -> Response {
        let choices = self.choices.iter().enumerate().map(|(index, Choice { unsent, .. })| {
            let mut message = unsent.fields(Call::whole);
            let only_calls = unsent.text.is_empty() && !unsent.calls.is_empty();
            message["role"] = json!("assistant");
            message["content"] = json!((!only_calls).then_some(&unsent.text));
            message["refusal"] = Value::Null;
            self.wire(index, Content::Message(message), unsent)
        });
        self.envelope.whole(&choices.collect::<Vec<_>>(), usage)
    }
}

impl Unsent {
    /// The fields that a message and a delta both leave out when they are empty.
    fn fields(&self, write_call: fn(&Call) -> Value) -> Value {
        let mut fields = json!({});
        if !self.thinking.is_empty() {
            // Clients are split between the two names.
            fields["reasoning_content"] = json!(self.thinking);
            fields["reasoning"] = json!(self.thinking);
        }
        if !self.calls.is_empty() {
            fields["tool_calls"] = self.calls.iter().map(write_call).collect();
        }
        fields
    }
}

impl Call {
    fn whole(&self) -> Value {
        let arguments = &self.arguments;
        match &self.head {
            Some((id, name)) if self.is_custom => {
                let custom = json!({"name": name, "input": custom_input(arguments)});
                json!({"id": id, "type": "custom", "custom": custom})
            }
            Some((id, name)) => {
                let function = json!({"name": name, "arguments": arguments});
                json!({"id": id, "type": "function", "function": function})
            }
            None => json!({"function": {"arguments": arguments}}),
        }
    }

    fn delta(&self) -> Value {
        let mut delta = self.whole();
        delta["index"] = json!(self.index);
        delta
    }
}
