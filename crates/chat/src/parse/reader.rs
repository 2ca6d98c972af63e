//! Lets a parser read text that has not all arrived.
//!
//! Parsers are `async` functions only so that they can pause: a read past the text so far is
//! pending, and the next token polls the parser again. There is no runtime and no waking.

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::task::Poll;

use crate::event::ReplyEvent;
use crate::stops::partial_match_start;

/// Why a parser gave up.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    Malformed,
    CutShort,
}

pub(crate) type Parsed<T = ()> = Result<T, Fault>;

#[derive(Debug, Default)]
pub(crate) struct Tape {
    pub text: String,
    position: usize,
    /// No more text will come.
    pub closed: bool,
    /// The token limit closed it, and not the model.
    pub is_cut_short: bool,
    events: Vec<ReplyEvent>,
    /// The first of the events that count only if the text after them bears them out.
    trial: Option<usize>,
    /// The events of a call that may yet turn out to be text.
    pub withheld: Option<WithheldCall>,
    /// Where the call starts that a grammar may hold, while it is being read.
    pub open_call: Option<usize>,
    /// What tells a slip from the text of a value comes next, so a grammar must not bar it.
    pub is_undecided: bool,
    pub repair: Option<Repair>,
    /// The bytes of `text` that are thinking.
    pub thinking: Vec<Range<usize>>,
}

#[derive(Debug)]
pub(crate) struct WithheldCall {
    pub start: usize,
    pub events: Vec<ReplyEvent>,
}

/// A value has ended at `position` without its usual `ending`. A grammar is still inside that
/// value, and catches up by reading the ending and then the text from there.
#[derive(Debug)]
pub(crate) struct Repair {
    pub position: usize,
    pub ending: String,
}

impl Tape {
    fn rest(&self) -> &str {
        &self.text[self.position..]
    }

    pub fn release_withheld(&mut self) {
        self.events.extend(self.withheld.take().into_iter().flat_map(|call| call.events));
    }

    /// The events that are certain.
    pub fn take_events(&mut self) -> Vec<ReplyEvent> {
        let certain = self.trial.as_mut().map_or(self.events.len(), std::mem::take);
        self.events.drain(..certain).collect()
    }

    pub fn begin_trial(&mut self) {
        self.trial = Some(self.events.len());
    }

    pub fn end_trial(&mut self, stands: bool) {
        if let Some(first) = self.trial.take().filter(|_| !stands) {
            self.events.truncate(first);
        }
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct Reader(Arc<Mutex<Tape>>);

impl Reader {
    /// A reader of a text that is complete.
    pub fn over(text: &str) -> Self {
        Self(Arc::new(Mutex::new(Tape { text: text.to_owned(), closed: true, ..Tape::default() })))
    }

    pub fn tape(&self) -> MutexGuard<'_, Tape> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn position(&self) -> usize {
        self.tape().position
    }

    pub fn rewind(&self, position: usize) {
        self.tape().position = position;
    }

    pub fn since(&self, start: usize) -> String {
        let tape = self.tape();
        tape.text[start..tape.position].to_owned()
    }

    pub fn emit(&self, event: ReplyEvent) {
        let tape = &mut *self.tape();
        tape.withheld.as_mut().map_or(&mut tape.events, |call| &mut call.events).push(event);
    }

    /// The fault of finding something unexpected here.
    pub fn fault(&self) -> Fault {
        if self.tape().rest().is_empty() { Fault::CutShort } else { Fault::Malformed }
    }

    /// Pauses until `decide` has enough text to answer.
    async fn wait<T>(&self, mut decide: impl FnMut(&mut Tape) -> Option<T>) -> T {
        std::future::poll_fn(|_| decide(&mut self.tape()).map_or(Poll::Pending, Poll::Ready)).await
    }

    /// The next character; `None` at the end of the reply.
    pub async fn peek(&self) -> Option<char> {
        self.wait(|tape| {
            let next = tape.rest().chars().next();
            (next.is_some() || tape.closed).then_some(next)
        })
        .await
    }

    pub async fn next(&self) -> Parsed<char> {
        let character = self.peek().await.ok_or(Fault::CutShort)?;
        self.tape().position += character.len_utf8();
        Ok(character)
    }

    pub async fn looking_at(&self, literal: &str) -> bool {
        self.wait(|tape| {
            let found = tape.rest().starts_with(literal);
            (found || tape.closed || !literal.starts_with(tape.rest())).then_some(found)
        })
        .await
    }

    /// Reads `literal` if it comes next.
    pub async fn eat(&self, literal: &str) -> bool {
        let found = self.looking_at(literal).await;
        if found {
            self.tape().position += literal.len();
        }
        found
    }

    /// Reads the first of `literals` that comes next.
    pub async fn eat_any<'a>(&self, literals: &[&'a str]) -> Option<&'a str> {
        for literal in literals {
            if self.eat(literal).await {
                return Some(literal);
            }
        }
        None
    }

    /// Whether one of `literals` comes next after white space. Reads nothing.
    pub async fn sees_any(&self, literals: &[&str]) -> bool {
        let start = self.position();
        self.skip_space().await;
        let found = self.eat_any(literals).await.is_some();
        self.rewind(start);
        found
    }

    /// Whether the model has ended its reply, with only white space still to read.
    pub async fn sees_end(&self) -> bool {
        let start = self.position();
        self.skip_space().await;
        let is_end = self.peek().await.is_none() && !self.tape().is_cut_short;
        self.rewind(start);
        is_end
    }

    /// Reads `marker` as often as it comes next, since models repeat their tags.
    pub async fn eat_repeated(&self, marker: &str) -> bool {
        let mut found = false;
        while self.eat_spaced(marker).await {
            found = true;
        }
        found
    }

    /// Reads `literal` if it comes next after white space; otherwise reads nothing.
    pub async fn eat_spaced(&self, literal: &str) -> bool {
        let start = self.position();
        self.skip_space().await;
        let found = self.eat(literal).await;
        if !found {
            self.rewind(start);
        }
        found
    }

    /// Reads white space and then `literal`.
    pub async fn expect(&self, literal: &str) -> Parsed {
        self.skip_space().await;
        if self.eat(literal).await {
            return Ok(());
        }
        Err(if literal.starts_with(self.tape().rest()) {
            Fault::CutShort
        } else {
            Fault::Malformed
        })
    }

    pub async fn take_while(&self, accept: impl Fn(char) -> bool) -> String {
        let start = self.position();
        self.wait(|tape| {
            let end = tape.rest().find(|character| !accept(character));
            tape.position += end.unwrap_or(tape.rest().len());
            (end.is_some() || tape.closed).then_some(())
        })
        .await;
        self.since(start)
    }

    pub async fn skip_space(&self) {
        self.take_while(char::is_whitespace).await;
    }

    /// As much text as has arrived before any of `markers`; `None` at a marker or at the end.
    pub async fn run_before(&self, markers: &[&str]) -> Option<String> {
        self.wait(|tape| {
            let rest = tape.rest();
            let found = markers.iter().filter_map(|marker| rest.find(marker)).min();
            let certain = if tape.closed { rest.len() } else { partial_match_start(rest, markers) };
            let length = found.map_or(certain, |found| found.min(certain));
            if length == 0 {
                return (found == Some(0) || tape.closed).then_some(None);
            }
            let run = rest[..length].to_owned();
            tape.position += length;
            Some(Some(run))
        })
        .await
    }

    /// All the text before any of `markers`, or before the end.
    pub async fn text_before(&self, markers: &[&str]) -> String {
        let start = self.position();
        while self.run_before(markers).await.is_some() {}
        self.since(start)
    }
}
