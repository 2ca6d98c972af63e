//! Turns a reply's tokens into thinking, text and tool calls as they arrive.

mod quoting;
mod turn;

use std::pin::Pin;
use std::task::{Context, Waker};

use crate::parse::Reader;
use crate::stops::StopMatcher;
use crate::{Detokenizer, ReplyEnd, ReplyEvent, ReplyPlan};

/// A call that the model chose to make is sent once it is complete or this long. A stream cannot take a
/// call back, so only until then can a malformed one come back purely as text.
const WITHHELD_CALL_BYTES: usize = 256;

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

    /// Ends a reply that the model has not ended, and returns what was held back.
    pub fn cut_short(&mut self) -> Vec<ReplyEvent> {
        self.reader.tape().is_cut_short = true;
        self.finish()
    }

    /// Ends the reply, and returns what was held back.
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

    /// Where the parser stands, for a grammar that follows it.
    pub(crate) fn reader(&self) -> &Reader {
        &self.reader
    }

    /// The reply's bytes from `position` on, with those of a character that is not yet whole.
    pub(crate) fn bytes_from(&self, position: usize) -> Vec<u8> {
        [&self.reader.tape().text.as_bytes()[position..], self.detokenizer.unfinished()].concat()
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
        let withheld_bytes = tape.withheld.as_ref().map_or(0, |call| tape.text.len() - call.start);
        if withheld_bytes > WITHHELD_CALL_BYTES {
            tape.release_withheld();
        }
        let parsed = tape.take_events();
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
