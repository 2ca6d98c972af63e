//! Turns a reply's tokens into thinking, text and tool calls as they arrive.

mod arguments;
mod calls;
mod literals;
mod plan;
mod reader;
mod turn;

use std::pin::Pin;
use std::task::{Context, Waker};

pub(crate) use calls::is_tool_name;
pub(crate) use literals::is_bare_key;
pub use plan::ReplyPlan;
pub(crate) use plan::{Plan, Start};
use reader::Reader;

use crate::Detokenizer;
use crate::stops::StopMatcher;

/// A call that no grammar holds is sent once it is complete or this long. A stream cannot take a
/// call back, so only until then can a malformed one come back purely as text.
const HELD_CALL_BYTES: usize = 256;

/// A piece of a reply. Calls never interleave.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEvent {
    /// More of the model's thinking.
    Thinking(String),
    /// More of the answer.
    Text(String),
    /// A call begins.
    ToolCallStart {
        /// The tool's name.
        name: String,
    },
    /// More of the JSON object that holds the call's arguments.
    ToolCallArguments(String),
    /// The call is complete. One that is cut short has no end. Neither has one that turns out
    /// malformed after it began to stream; all its text then follows as [`Self::Text`].
    ToolCallEnd,
}

/// Why a reply ended before the model ended it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ReplyEnd {
    /// The answer reached this stop string.
    StopString(String),
    /// The one call that was allowed is complete.
    ToolCall,
}

/// Parses one reply. A marker counts whether it is one token or is spelled by several.
pub struct ReplyParser {
    plan: ReplyPlan,
    detokenizer: Detokenizer,
    reader: Reader,
    /// `None` once it has read everything.
    parser: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
    stops: StopMatcher,
    /// Where in the text each token starts.
    token_starts: Vec<usize>,
    tool_calls: usize,
    end: Option<ReplyEnd>,
}

impl ReplyParser {
    /// A parser whose answer ends at any of `stops`. They do not apply to thinking or to calls.
    pub fn new(plan: &ReplyPlan, stops: &[String]) -> Self {
        let reader = Reader::default();
        Self {
            plan: plan.clone(),
            detokenizer: plan.0.detokenizer.clone(),
            parser: Some(Box::pin(turn::read(reader.clone(), plan.0.clone()))),
            reader,
            stops: StopMatcher::new(stops),
            token_starts: Vec::new(),
            tool_calls: 0,
            end: None,
        }
    }

    /// Takes the next token, which is not the reply's end token, and returns what is now certain.
    pub fn push(&mut self, token: u32) -> Vec<ReplyEvent> {
        let plan = &self.plan.0;
        let is_hidden = plan.tokenizer.is_special(token)
            && !plan.reads_marker(&plan.tokenizer.token_text(token));
        let text = if is_hidden { String::new() } else { self.detokenizer.push_shown(token) };
        self.token_starts.push(self.reader.tape().text.len());
        self.advance(&text)
    }

    /// Ends the reply, for whatever reason, and returns what was held back.
    pub fn finish(&mut self) -> Vec<ReplyEvent> {
        self.reader.tape().closed = true;
        let text = self.detokenizer.finish();
        let mut events = self.advance(&text);
        append(&mut events, ReplyEvent::Text(self.stops.flush()));
        events
    }

    /// Once this is set, further tokens are ignored and generation can stop.
    pub fn ended(&self) -> Option<&ReplyEnd> {
        self.end.as_ref()
    }

    /// How many tokens were thinking, not counting its markers.
    pub fn thinking_tokens(&self) -> usize {
        let before = |position| self.token_starts.partition_point(|&start| start < position);
        self.reader.tape().thinking.iter().map(|span| before(span.end) - before(span.start)).sum()
    }

    /// How many calls are complete.
    pub fn tool_calls(&self) -> usize {
        self.tool_calls
    }

    fn advance(&mut self, text: &str) -> Vec<ReplyEvent> {
        let Some(parser) = self.parser.as_mut().filter(|_| self.end.is_none()) else {
            return Vec::new();
        };
        self.reader.tape().text.push_str(text);
        if parser.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready() {
            self.parser = None;
        }
        let mut tape = self.reader.tape();
        if tape.held.as_ref().is_some_and(|call| tape.text.len() - call.start > HELD_CALL_BYTES) {
            tape.release_held();
        }
        let parsed = std::mem::take(&mut tape.events);
        drop(tape);

        let mut events = Vec::new();
        for event in parsed {
            if self.end.is_none() {
                self.pass(event, &mut events);
            }
        }
        events
    }

    fn pass(&mut self, event: ReplyEvent, events: &mut Vec<ReplyEvent>) {
        if let ReplyEvent::Text(text) = event {
            let (text, stop) = self.stops.push(&text);
            self.end = stop.map(ReplyEnd::StopString);
            return append(events, ReplyEvent::Text(text));
        }
        append(events, ReplyEvent::Text(self.stops.flush()));
        if event == ReplyEvent::ToolCallEnd {
            self.tool_calls += 1;
            self.end = self.plan.0.single_call.then_some(ReplyEnd::ToolCall);
        }
        append(events, event);
    }
}

/// Drops empty text, and joins text to the text before it.
fn append(events: &mut Vec<ReplyEvent>, event: ReplyEvent) {
    use ReplyEvent::{Text, Thinking, ToolCallArguments};
    match (events.last_mut(), event) {
        (_, Text(text) | Thinking(text) | ToolCallArguments(text)) if text.is_empty() => {}
        (Some(Text(last)), Text(text)) | (Some(Thinking(last)), Thinking(text)) => *last += &text,
        (_, event) => events.push(event),
    }
}
