//! Turns the engine's tokens into events, on the caller's thread.

use crate::{Error, Event, FinishReason, Result, ScoredToken, Update, Usage};
use futures_channel::mpsc::{UnboundedReceiver, unbounded};
use futures_util::StreamExt;
use kiln_chat::{ReplyEnd, ReplyEvent, ReplyParser};
use kiln_engine::{
    self as engine, Backlog, Engine, Finish, Generated, Logprobs, Request, Sink, Ticket,
};
use kiln_program::TokenId;
use kiln_runtime::Charge;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

/// Replies that are being generated. Dropping it stops them.
///
/// Iterating blocks; async code calls [`Generation::next_update`]. Either ends once every choice
/// has finished, or after one error. Replies that are not read pause after some thousands of tokens.
#[must_use = "dropping a generation stops it"]
pub struct Generation {
    choices: Vec<Choice>,
    events: UnboundedReceiver<(usize, engine::Event)>,
    backlog: Backlog,
    ready: VecDeque<Update>,
    first_token: Option<Instant>,
    _charge: Arc<Charge>,
    /// Keeps the engine running even if the model is dropped first.
    engine: Engine,
}

struct Choice {
    /// Gone once the choice has finished.
    ticket: Option<Ticket>,
    parser: ReplyParser,
    usage: Usage,
    /// The prompt, while its logprobs come in.
    scored_prompt: Vec<ScoredToken>,
    scored: usize,
}

impl Generation {
    pub(crate) fn start(
        engine: &Engine,
        work: Vec<(Request, ReplyParser)>,
        backlog_bytes: usize,
        charge: Arc<Charge>,
    ) -> Result<Self> {
        let ((sender, events), backlog) = (unbounded(), engine.backlog(backlog_bytes));
        let (mut choices, mut requests) = (Vec::new(), Vec::new());
        for (index, (request, parser)) in work.into_iter().enumerate() {
            choices.push(Choice::new(&request, parser));
            let sender = sender.clone();
            // Sending fails only once the generation is dropped, which also cancels the request.
            let sink: Sink = Box::new(move |event| drop(sender.unbounded_send((index, event))));
            requests.push((Request { backlog: Some(backlog.clone()), ..request }, sink));
        }
        for (choice, ticket) in choices.iter_mut().zip(engine.submit_all(requests)?) {
            choice.ticket = Some(ticket);
        }
        Ok(Self {
            choices,
            events,
            backlog,
            _charge: charge,
            ready: VecDeque::new(),
            first_token: None,
            engine: engine.clone(),
        })
    }

    /// Ends every unfinished choice as a token limit would, with the events that are still due.
    pub fn stop(&mut self) {
        for (choice, running) in
            self.choices.iter_mut().enumerate().filter(|it| it.1.ticket.is_some())
        {
            let mut events = Vec::new();
            running.finish(FinishReason::Length, &mut events);
            self.ready.extend(events.into_iter().map(|event| Update { choice, event }));
        }
    }

    /// When the first token was received, which may be long before it gives an event.
    pub fn first_token_at(&self) -> Option<Instant> {
        self.first_token
    }

    /// Waits for the next update. It works on any executor, and loses nothing if it is cancelled.
    pub async fn next_update(&mut self) -> Option<Result<Update>> {
        while self.ready.is_empty() && self.choices.iter().any(|choice| choice.ticket.is_some()) {
            let next = self.events.next().await.inspect(|(_, event)| self.backlog.read(event));
            if let Some((_, engine::Event::Token(_) | engine::Event::Finished(_))) = next {
                self.first_token.get_or_insert_with(Instant::now);
            }
            let outcome = match next {
                Some((choice, event)) => self.choices[choice].take(event).map(|events| {
                    self.ready.extend(events.into_iter().map(|event| Update { choice, event }));
                }),
                None => Err(self.engine.health().err().unwrap_or(engine::Stopped::Shutdown).into()),
            };
            if let Err(error) = outcome {
                self.choices.clear();
                return Some(Err(error));
            }
        }
        self.ready.pop_front().map(Ok)
    }
}

impl Iterator for Generation {
    type Item = Result<Update>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_update())
    }
}

impl Choice {
    fn new(request: &Request, parser: ReplyParser) -> Self {
        let prompt = &request.prompt.tokens;
        let mut usage = Usage::default();
        usage.prompt_tokens = prompt.len();
        let to_score = prompt.iter().filter(|_| request.prompt_logprobs.is_some());
        Self {
            ticket: None,
            parser,
            usage,
            scored_prompt: to_score.map(|&token| ScoredToken::new(token, None)).collect(),
            scored: 1,
        }
    }

    fn take(&mut self, event: engine::Event) -> Result<Vec<Event>, Error> {
        let mut events = Vec::new();
        match event {
            // The engine may have run on past a stop string.
            _ if self.ticket.is_none() => {}
            engine::Event::Started { cached_tokens } => {
                self.usage.cached_tokens = cached_tokens;
                events.push(Event::Started(self.usage));
                events.extend(self.score_prompt(Vec::new()));
            }
            engine::Event::PromptLogprobs(rows) => events.extend(self.score_prompt(rows)),
            engine::Event::Kept { .. } => {}
            engine::Event::Token(Generated { token, logprobs }) => {
                self.usage.output_tokens += 1;
                events.extend(
                    logprobs
                        .map(|logprobs| Event::Logprobs(ScoredToken::new(token, Some(logprobs)))),
                );
                events.extend(self.parser.push(token.0).into_iter().map(Event::from));
                if self.parser.ended().is_some() {
                    self.finish(FinishReason::EndOfTurn, &mut events);
                }
            }
            engine::Event::Finished(finish) => {
                self.usage.output_tokens += usize::from(matches!(finish, Finish::EndToken(_)));
                let cut = finish == Finish::Length;
                self.finish(
                    if cut { FinishReason::Length } else { FinishReason::EndOfTurn },
                    &mut events,
                );
            }
            engine::Event::Failed(failure) => return Err(failure.into()),
        }
        Ok(events)
    }

    fn score_prompt(&mut self, rows: Vec<Logprobs>) -> Option<Event> {
        for (token, logprobs) in self.scored_prompt.iter_mut().skip(self.scored).zip(rows) {
            *token = ScoredToken::new(TokenId(token.id), Some(logprobs));
            self.scored += 1;
        }
        let whole = self.scored == self.scored_prompt.len();
        whole.then(|| Event::PromptLogprobs(std::mem::take(&mut self.scored_prompt)))
    }

    fn finish(&mut self, reason: FinishReason, events: &mut Vec<Event>) {
        self.ticket = None;
        let is_cut = reason == FinishReason::Length;
        let rest = if is_cut { self.parser.cut_short() } else { self.parser.finish() };
        events.extend(rest.into_iter().map(Event::from));
        self.usage.thinking_tokens = self.parser.thinking_tokens();
        let reason = match (self.parser.ended(), reason) {
            (Some(ReplyEnd::StopString(stop)), _) => FinishReason::StopString(stop.clone()),
            (_, FinishReason::EndOfTurn) if self.parser.tool_calls() > 0 => FinishReason::ToolCalls,
            (_, reason) => reason,
        };
        events.push(Event::Finished(reason, self.usage));
    }
}

impl From<ReplyEvent> for Event {
    fn from(event: ReplyEvent) -> Self {
        match event {
            ReplyEvent::Thinking(text) => Self::Thinking(text),
            ReplyEvent::Text(text) => Self::Text(text),
            ReplyEvent::ToolCallStart { name } => Self::ToolCallStart(name),
            ReplyEvent::ToolCallArguments(text) => Self::ToolCallArguments(text),
            ReplyEvent::ToolCallEnd => Self::ToolCallEnd,
            ReplyEvent::ToolCallBroken => Self::ToolCallBroken,
        }
    }
}
