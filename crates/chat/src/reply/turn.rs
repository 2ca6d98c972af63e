//! Reads a whole reply: thinking first, then text and calls.

use std::sync::Arc;

use super::ReplyEvent;
use super::calls::Calls;
use super::plan::{Plan, Start};
use super::reader::Reader;
use crate::syntax::{CallSyntax, harmony};

pub(super) async fn read(reader: Reader, plan: Arc<Plan>) {
    let turn = Turn { reader: &reader, plan: &plan };
    if plan.syntax == CallSyntax::Harmony {
        turn.channels().await;
    } else {
        turn.thinking().await;
        turn.answer().await;
    }
}

struct Turn<'a> {
    reader: &'a Reader,
    plan: &'a Plan,
}

impl Turn<'_> {
    async fn thinking(&self) {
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
    async fn thought(&self, ends: &[&str]) {
        let start = self.reader.position();
        self.reader.tape().thinking.push(start..usize::MAX);
        if self.plan.start != Start::MidThinking {
            self.skip_line_breaks().await;
        }
        let line_breaks = self.pass_on(ends, |last| last == '\n', ReplyEvent::Thinking).await;
        if self.reader.peek().await.is_none() {
            self.reader.emit(ReplyEvent::Thinking(line_breaks));
        } else {
            let end = self.reader.position();
            let thinking = &mut self.reader.tape().thinking;
            thinking.pop();
            thinking.push(start..end);
        }
    }

    async fn skip_line_breaks(&self) {
        self.reader.take_while(|next| next == '\n').await;
    }

    /// Emits the text before `ends`, and returns its last characters that are `padding` instead.
    async fn pass_on(
        &self,
        ends: &[&str],
        padding: fn(char) -> bool,
        event: fn(String) -> ReplyEvent,
    ) -> String {
        let mut held = String::new();
        while let Some(run) = self.reader.run_before(ends).await {
            let (text, tail) = run.split_at(run.trim_end_matches(padding).len());
            if !text.is_empty() {
                self.reader.emit(event(std::mem::take(&mut held) + text));
            }
            held.push_str(tail);
        }
        held
    }

    async fn text(&self, ends: &[&str]) {
        self.pass_on(ends, |_| false, ReplyEvent::Text).await;
    }

    async fn answer(&self) {
        let (reader, plan) = (self.reader, self.plan);
        if plan.tools.is_empty() {
            return self.text(&[]).await;
        }
        let opening = plan.syntax.opening();
        let start = reader.position();
        let is_marked = reader.eat_spaced(opening).await;
        let is_bare = plan.syntax == CallSyntax::Llama && reader.eat_spaced("{").await;
        reader.rewind(start);
        if is_bare {
            self.calls().await;
        }
        if plan.format.is_some() && !is_marked {
            // A marker inside a formatted answer is part of that answer.
            return self.text(&[]).await;
        }
        loop {
            let space = self.pass_on(&[opening], char::is_whitespace, ReplyEvent::Text).await;
            let start = reader.position();
            if reader.peek().await.is_none() {
                return reader.emit(ReplyEvent::Text(space));
            }
            self.calls().await;
            if reader.position() == start {
                // No call parsed, so the marker is text like the rest.
                reader.eat(opening).await;
                reader.emit(ReplyEvent::Text(space + opening));
            }
        }
    }

    /// Reads a group of calls, and the white space after it unless text follows.
    async fn calls(&self) {
        let reader = self.reader;
        if Calls::new(reader, self.plan).read().await.is_ok() {
            let end = reader.position();
            reader.skip_space().await;
            if reader.peek().await.is_some() {
                reader.rewind(end);
            }
        }
    }

    /// gpt-oss's reply is a series of messages, whose headers say what each one is.
    async fn channels(&self) {
        use harmony::{CALL, CHANNEL, END, MESSAGE, RETURN, START};
        let (reader, ends) = (self.reader, [END, CALL, RETURN, START]);
        let mut may_have_header = self.plan.start == Start::Turn;
        while reader.peek().await.is_some() {
            let start = reader.position();
            let has_header = may_have_header
                && (reader.eat(START).await
                    || reader.eat_spaced(CHANNEL).await
                    || reader.eat_spaced("to=").await);
            reader.rewind(start);
            let mut header = String::new();
            if has_header {
                header = reader.text_before(&[MESSAGE]).await;
                reader.eat(MESSAGE).await;
            }
            match recipient(&header).filter(|_| !self.plan.tools.is_empty()) {
                Some(name) => {
                    if Calls::new(reader, self.plan).read_arguments_of(name).await.is_ok() {
                        reader.skip_space().await;
                    }
                    self.text(&ends).await;
                }
                None if header.contains(&format!("{CHANNEL}analysis")) => self.thought(&ends).await,
                None => self.text(&ends).await,
            }
            for end in [END, CALL, RETURN] {
                reader.eat(end).await;
            }
            may_have_header = true;
        }
    }
}

/// The tool that a gpt-oss header addresses.
fn recipient(header: &str) -> Option<&str> {
    let name = header.split_once("to=")?.1.split([' ', '<']).next()?;
    Some(name.strip_prefix("functions.").unwrap_or(name))
}
