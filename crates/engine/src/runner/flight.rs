//! A submitted step: asking for its tokens, and settling them.

use super::requests::Requests;
use crate::scheduler::Span;
use crate::{Event, Finish, Generated, Logprobs, RequestId};
use kiln_program::TokenId;
use kiln_program::pick::{NOT_FINITE, Pick, Picked};
use std::time::Instant;

const NOT_FINITE_CAUSE: &str = "the model's logits are not finite numbers: its weights are \
    damaged, or its activations overflow on this device";

/// A step whose picks have not been waited for.
pub(super) struct Flight {
    spans: Vec<Span>,
    /// One for each output row.
    outputs: Vec<Output>,
    pub rows: usize,
    pub submitted: Instant,
}

#[derive(Clone, Copy, Debug, Default)]
struct Output {
    /// Which of the returned rows holds its logits.
    returned: Option<usize>,
    /// The host chooses, and the device's token means nothing.
    on_host: bool,
}

impl Flight {
    /// Whether the next step's inputs are on the device already, so that it need not wait.
    pub fn can_be_followed(&self) -> bool {
        self.spans.iter().all(|span| span.draft.is_empty())
            && self.outputs.iter().all(|output| !output.on_host)
    }

    pub fn is_mostly_prefill(&self) -> bool {
        self.rows >= 16 * self.outputs.len().max(1)
    }

    /// Its sequences and its drafted tokens, if it has no other rows.
    fn decoded_rows(&self) -> Option<[usize; 2]> {
        let drafted: usize = self.spans.iter().map(|span| span.draft.len()).sum();
        (self.rows == self.spans.len() + drafted).then_some([self.spans.len(), drafted])
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }
}

impl Requests {
    /// Says how to choose from each output row. Every earlier step must be settled.
    pub fn picks(
        &mut self,
        spans: Vec<Span>,
        rows: usize,
        submitted: Instant,
    ) -> (Vec<Pick>, Flight) {
        let count = spans.last().map_or(0, |span| span.outputs.end);
        let (mut picks, mut outputs) =
            (vec![Pick::default(); count], vec![Output::default(); count]);
        let deadline = self.mask_threads.deadline();
        for span in &spans {
            if let Err(cause) = self.pick_span(span, deadline, &mut picks, &mut outputs) {
                self.fail(span.request, cause);
            }
        }
        let returned = outputs.iter_mut().zip(&picks).filter(|(_, pick)| pick.return_logits);
        returned.enumerate().for_each(|(row, (output, _))| output.returned = Some(row));
        (picks, Flight { spans, outputs, rows, submitted })
    }

    pub fn settle(&mut self, flight: &Flight, picked: Picked) {
        if let Some(speculation) = &mut self.speculation {
            speculation.time_step(flight.decoded_rows());
        }
        let deadline = self.mask_threads.deadline();
        for span in &flight.spans {
            if let Err(cause) = self.settle_span(span, deadline, flight, picked) {
                self.fail(span.request, cause);
            }
        }
    }

    fn settle_span(
        &mut self,
        span: &Span,
        deadline: Instant,
        flight: &Flight,
        picked: Picked,
    ) -> Result<(), String> {
        let (id, vocabulary) = (span.request, self.vocabulary);
        let (Some(reply), Some(task)) = (self.replies.get(&id), self.scheduler.task(id)) else {
            return Ok(());
        };
        if picked.tokens[span.outputs.start..span.picks().start].contains(&NOT_FINITE) {
            return Err(NOT_FINITE_CAUSE.into());
        }
        let logits = |output: usize| {
            let returned = flight.outputs[output].returned;
            returned.map_or(&[][..], |row| &picked.logits[row * vocabulary..][..vocabulary])
        };
        if let Some(top) = reply.prompt_logprobs.filter(|_| !span.scored.is_empty()) {
            let scored = span.outputs.clone().zip(&task.tokens()[span.scored.clone()]);
            let scores = scored.map(|(row, &token)| Logprobs::new(logits(row), token, top));
            self.emit(id, Event::PromptLogprobs(scores.collect()));
        }
        if span.ends_task {
            self.emit(id, Event::Finished(Finish::Length));
        }
        let mut accepted = 0;
        self.totals.drafted_tokens += span.draft.len() as u64;
        for row in span.picks() {
            if picked.tokens[row] == NOT_FINITE {
                return Err(NOT_FINITE_CAUSE.into());
            }
            if !self.await_mask(id, deadline)? {
                self.park(id, logits(row));
                break;
            }
            let chosen = (!flight.outputs[row].on_host).then_some(picked.tokens[row]);
            let drafted = span.drafted(accepted);
            let passes = drafted.and(self.speculation.as_mut()).and_then(|it| it.simulate());
            let chosen = if passes == Some(true) { drafted } else { chosen };
            let token = self.extend(id, chosen, logits(row))?;
            let as_drafted = token.is_some() && token == drafted && passes != Some(false);
            if !as_drafted || !self.await_mask(id, deadline)? {
                break;
            }
            self.scheduler.accept_drafted(id);
            accepted += 1;
        }
        self.totals.accepted_tokens += accepted as u64;
        if let Some(speculation) = &mut self.speculation {
            speculation.record(id, span.draft.len(), accepted);
        }
        Ok(())
    }

    /// Leaves the default picks if the request has ended since the step was planned.
    fn pick_span(
        &mut self,
        span: &Span,
        deadline: Instant,
        picks: &mut [Pick],
        outputs: &mut [Output],
    ) -> Result<(), String> {
        let id = span.request;
        let has_mask = span.picks().is_empty() || self.await_mask(id, deadline)?;
        let (Some(reply), Some(task)) = (self.replies.get_mut(&id), self.scheduler.task(id)) else {
            return Ok(());
        };
        for pick in &mut picks[span.outputs.start..span.picks().start] {
            pick.return_logits = true;
        }
        for (drafted, row) in span.picks().enumerate() {
            let pick = has_mask.then(|| reply.sampler.pick(task.tokens(), drafted)).flatten();
            outputs[row].on_host = pick.is_none();
            let return_logits = pick.is_none() || reply.logprobs.is_some();
            picks[row] = Pick { return_logits, ..pick.unwrap_or_default() };
        }
        Ok(())
    }

    /// Adds a token to a reply, choosing it unless the device has. Returns it if the reply goes on.
    pub fn extend(
        &mut self,
        id: RequestId,
        chosen: Option<TokenId>,
        logits: &[f32],
    ) -> Result<Option<TokenId>, String> {
        let (Some(reply), Some(task)) = (self.replies.get_mut(&id), self.scheduler.task(id)) else {
            return Ok(None);
        };
        let token = chosen.map_or_else(|| reply.sampler.choose(task.tokens(), logits), Ok)?;
        let logprobs = reply.logprobs.map(|top| Logprobs::new(logits, token, top));
        let (generated, is_last) = (Generated { token, logprobs }, task.tokens_left() == 1);
        self.scheduler.push(id, token);
        self.totals.generated_tokens += 1;
        if reply.sampler.is_end(token) {
            self.emit(id, Event::Finished(Finish::EndToken(generated)));
            return Ok(None);
        }
        let asked = reply.masks.as_mut().map(|masks| masks.accept(token, is_last));
        self.emit(id, Event::Token(generated));
        match asked {
            _ if !is_last => return Ok(Some(token)),
            // The constraint has yet to say whether the reply is complete.
            Some(()) => self.scheduler.hold(id, true),
            None => self.emit(id, Event::Finished(Finish::Length)),
        }
        Ok(None)
    }
}
