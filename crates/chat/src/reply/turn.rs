//! Reads a whole reply: thinking first, then text and calls.
//!
//! A call after its marker, in the answer, is taken at its word. Any other is on trial: one with no
//! marker, inside thinking or inside a quotation. It counts only if what follows it bears it out,
//! and is otherwise the text that it seems to be.

use std::sync::Arc;

use super::quoting::Quoting;
use crate::ReplyEvent;
use crate::parse::{Calls, Fault, Reader, Setting};
use crate::plan::{Plan, Start};
use crate::syntax::{self, Hermes, Syntax, harmony};

const FENCE: &str = "```";

pub(super) async fn read(reader: Reader, plan: Arc<Plan>) {
    let mut unmarked: Vec<String> =
        plan.tools.iter().map(|tool| plan.syntax.unmarked_start(&tool.name)).collect();
    unmarked.dedup();
    let mut turn = Turn { reader: &reader, plan: &plan, unmarked, tried_up_to: 0 };
    if plan.syntax.has_channels() {
        turn.channels().await;
    } else {
        turn.thinking().await;
        turn.answer().await;
    }
}

struct Turn<'a> {
    reader: &'a Reader,
    plan: &'a Plan,
    /// How calls start that lack their marker.
    unmarked: Vec<String>,
    /// The end of the last text that failed as a call. No part of it gets a trial of its own.
    tried_up_to: usize,
}

/// Where a call on trial stands.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Place {
    /// It is the first thing in the answer.
    First,
    NewLine,
    Thinking,
    /// In a code fence, which the model may have forgotten to close.
    Fence,
}

impl Turn<'_> {
    async fn thinking(&mut self) {
        let Some(markers) = self.plan.thinking else { return };
        let is_open = match self.plan.start {
            Start::Turn => self.reader.eat_spaced(markers.open).await,
            Start::Thinking | Start::MidThinking => true,
            Start::AfterThinking | Start::MidAnswer => false,
        };
        if is_open {
            self.thought(&[markers.close]).await;
            self.reader.eat(markers.close).await;
        }
        if is_open || self.plan.start == Start::AfterThinking {
            self.skip_line_breaks().await;
        }
    }

    /// Reads thinking up to one of `ends`, without the line breaks that set it off from them.
    async fn thought(&mut self, ends: &[&str]) {
        let (reader, plan) = (self.reader, self.plan);
        let start = reader.position();
        reader.tape().thinking.push(start..usize::MAX);
        if plan.start != Start::MidThinking {
            self.skip_line_breaks().await;
        }
        let may_call = !plan.tools.is_empty() && !plan.is_enforced() && !plan.syntax.has_channels();
        let opening = may_call.then(|| plan.syntax.opening());
        let stops: Vec<&str> = ends.iter().copied().chain(opening).collect();
        let mut text = Passage::new(reader, ReplyEvent::Thinking, |last| last == '\n');
        let end = loop {
            text.read_before(&stops).await;
            let position = reader.position();
            if reader.peek().await.is_none() {
                return text.flush();
            }
            match opening {
                Some(opening) if reader.looking_at(opening).await => {
                    if !text.quoting.is_open() && self.trial(Place::Thinking).await {
                        break position;
                    }
                    text.read(opening).await;
                }
                _ => break position,
            }
        };
        let thinking = &mut reader.tape().thinking;
        thinking.pop();
        thinking.push(start..end);
    }

    async fn skip_line_breaks(&self) {
        self.reader.take_while(|next| next == '\n').await;
    }

    async fn text(&self, ends: &[&str]) {
        Passage::new(self.reader, ReplyEvent::Text, |_| false).read_before(ends).await;
    }

    async fn answer(&mut self) {
        let (reader, plan) = (self.reader, self.plan);
        if plan.tools.is_empty() {
            return self.text(&[]).await;
        }
        let opening = plan.syntax.opening();
        if plan.syntax.is_marker_optional() && reader.sees_any(&["{"]).await {
            self.trusted_calls().await;
        }
        if plan.format.is_some() && !reader.sees_any(&[opening]).await {
            // A marker inside a formatted answer is part of that answer.
            return self.text(&[]).await;
        }
        let mut text = Passage::new(reader, ReplyEvent::Text, char::is_whitespace);
        let mut place = if plan.start == Start::MidAnswer { Place::NewLine } else { Place::First };
        loop {
            text.read_space().await;
            if text.quoting.is_at_line_start()
                && !text.quoting.is_open()
                && !reader.looking_at(opening).await
                && self.trial(place).await
            {
                text.drop_padding();
                continue;
            }
            place = Place::NewLine;
            text.read_before(&[opening, "\n"]).await;
            if reader.peek().await.is_none() {
                return text.flush();
            }
            if !reader.looking_at(opening).await {
                continue;
            }
            let is_call = match text.quoting.is_open() {
                true => !text.quoting.is_inline() && self.trial(Place::Fence).await,
                false => self.trusted_calls().await,
            };
            if is_call { text.drop_padding() } else { text.read(opening).await }
        }
    }

    /// Returns whether any call parsed.
    async fn trusted_calls(&mut self) -> bool {
        let start = self.reader.position();
        if self.group(true).await.is_some() {
            self.skip_last_space().await;
        }
        self.reader.position() > start
    }

    /// Reads white space unless text follows it.
    async fn skip_last_space(&self) {
        let end = self.reader.position();
        self.reader.skip_space().await;
        if self.reader.peek().await.is_some() {
            self.reader.rewind(end);
        }
    }

    /// Reads calls if the text after them shows that they are meant, and otherwise nothing.
    async fn trial(&mut self, place: Place) -> bool {
        let (reader, start) = (self.reader, self.reader.position());
        if start < self.tried_up_to || self.plan.is_enforced() {
            return false;
        }
        reader.tape().begin_trial();
        // Some models put a reply that is only a call in a code fence.
        let is_fenced =
            place == Place::First && reader.eat_any(&["```json", FENCE]).await.is_some();
        let mut stands = false;
        while self.at_call(is_fenced).await {
            // Plain JSON or Python after a sentence is as likely to be an example.
            let is_plain = reader.sees_any(&["{", "["]).await
                && !reader.sees_any(&[self.plan.syntax.opening()]).await;
            let Some(is_closed) = self.group(place != Place::Fence).await else { break };
            if is_fenced && !reader.eat_spaced(FENCE).await {
                continue;
            }
            stands = is_closed && !is_fenced && matches!(place, Place::First | Place::NewLine)
                || reader.sees_end().await && (place != Place::NewLine || !is_plain);
            if stands {
                break;
            }
        }
        reader.tape().end_trial(stands);
        if stands {
            self.skip_last_space().await;
        } else {
            self.tried_up_to = self.tried_up_to.max(reader.position());
            reader.rewind(start);
        }
        stands
    }

    async fn at_call(&self, only_json: bool) -> bool {
        let mut starts = vec!["{"];
        if !only_json {
            starts.push(self.plan.syntax.opening());
            starts.extend(self.unmarked.iter().map(String::as_str));
        }
        self.reader.sees_any(&starts).await
    }

    /// Reads a group of calls, with or without its marker, and says whether its closing tag was
    /// there. What does not parse is left unread.
    async fn group(&mut self, may_be_held: bool) -> Option<bool> {
        let (reader, opening) = (self.reader, self.plan.syntax.opening());
        let start = reader.position();
        let outcome = self.group_in_any_form(may_be_held).await;
        // Looking for a doubled marker any sooner would let the token after it escape the grammar.
        if outcome.is_some() || reader.position() > start || !reader.eat_spaced(opening).await {
            return outcome;
        }
        let second = reader.position();
        let is_doubled = reader.sees_any(&[opening]).await;
        let outcome = if is_doubled { self.group_in_any_form(may_be_held).await } else { None };
        if reader.position() == second {
            reader.rewind(start);
        }
        outcome
    }

    async fn group_in_any_form(&mut self, may_be_held: bool) -> Option<bool> {
        let (reader, own) = (self.reader, self.plan.syntax);
        let is_marked = reader.sees_any(&[own.opening()]).await;
        let is_bare_json = !is_marked && own.unmarked_start("") != "{";
        let others = syntax::relatives(own).filter(|_| is_marked);
        let others = others.chain(is_bare_json.then_some(&Hermes as Syntax));
        let forms: Vec<(Syntax, bool)> =
            [(own, may_be_held)].into_iter().chain(others.map(|other| (other, false))).collect();
        for (syntax, may_be_held) in forms {
            let mut calls = self.calls(is_marked, may_be_held);
            reader.eat_spaced(own.opening()).await;
            let outcome = syntax.read(&mut calls).await;
            let reached = reader.position();
            let outcome = calls.settle(outcome);
            let (has_begun, is_closed) = (calls.has_begun, calls.is_closed);
            if outcome.is_ok() {
                return Some(is_closed);
            }
            if has_begun || outcome == Err(Fault::CutShort) {
                self.tried_up_to = self.tried_up_to.max(reached);
                break;
            }
        }
        None
    }

    fn calls(&self, is_marked: bool, may_be_held: bool) -> Calls<'_> {
        let setting = Setting { is_enforced: self.plan.must_call, is_marked, may_be_held };
        Calls::new(self.reader, &self.plan.tools, setting)
    }

    /// gpt-oss's reply is a series of messages, whose headers say what each one is.
    async fn channels(&mut self) {
        let (reader, plan) = (self.reader, self.plan);
        let ends = [&harmony::MESSAGE_ENDS[..], &[harmony::START]].concat();
        let mut may_have_header = plan.start == Start::Turn;
        while reader.peek().await.is_some() {
            let start = reader.position();
            let message = match may_have_header {
                true => harmony::read_header(reader, !plan.tools.is_empty()).await,
                false => harmony::Message::Text,
            };
            if message == harmony::Message::Call {
                let mut calls = self.calls(true, true);
                let outcome = plan.syntax.read(&mut calls).await;
                if calls.settle(outcome).is_ok() {
                    reader.skip_space().await;
                }
            }
            match message {
                harmony::Message::Thinking => self.thought(&ends).await,
                _ => self.text(&ends).await,
            }
            while reader.eat_any(&harmony::MESSAGE_ENDS).await.is_some() {}
            if may_have_header && reader.position() == start {
                // It starts a header that never ends.
                reader.eat(harmony::START).await;
                self.text(&ends).await;
            }
            may_have_header = true;
        }
    }
}

/// Thinking or text that is being sent. The padding at its end waits, in case a marker follows.
struct Passage<'a> {
    reader: &'a Reader,
    event: fn(String) -> ReplyEvent,
    is_padding: fn(char) -> bool,
    padding: String,
    quoting: Quoting,
}

impl<'a> Passage<'a> {
    fn new(
        reader: &'a Reader,
        event: fn(String) -> ReplyEvent,
        is_padding: fn(char) -> bool,
    ) -> Self {
        Self { reader, event, is_padding, padding: String::new(), quoting: Quoting::default() }
    }

    async fn read_before(&mut self, ends: &[&str]) {
        while let Some(run) = self.reader.run_before(ends).await {
            self.push(&run);
        }
    }

    async fn read_space(&mut self) {
        self.push(&self.reader.take_while(char::is_whitespace).await);
    }

    /// Takes a marker as text like the rest.
    async fn read(&mut self, marker: &str) {
        self.reader.eat(marker).await;
        self.push(marker);
    }

    fn push(&mut self, run: &str) {
        self.quoting.push(run);
        let (text, tail) = run.split_at(run.trim_end_matches(self.is_padding).len());
        if !text.is_empty() {
            self.reader.emit((self.event)(std::mem::take(&mut self.padding) + text));
        }
        self.padding.push_str(tail);
    }

    fn drop_padding(&mut self) {
        self.padding.clear();
    }

    fn flush(self) {
        self.reader.emit((self.event)(self.padding));
    }
}
