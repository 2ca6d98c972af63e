//! A submitted step: asking for its tokens, and settling them.

use super::requests::Requests;
use crate::scheduler::Span;
use crate::{Event, Finish, Generated, Logprobs, Progress, RequestId};
use kiln_program::TokenId;
use kiln_program::pick::{Pick, Picked};

/// A step whose picks have not been waited for.
pub(super) struct Flight {
    spans: Vec<Span>,
    /// One for each output row.
    outputs: Vec<Output>,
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

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }
}

impl Requests {
    /// Says how to choose from each output row. Every earlier step must be settled.
    pub fn picks(&mut self, spans: Vec<Span>) -> (Vec<Pick>, Flight) {
        let rows = spans.last().map_or(0, |span| span.outputs.end);
        let (mut picks, mut outputs) = (vec![Pick::default(); rows], vec![Output::default(); rows]);
        for span in &spans {
            if let Err(cause) = self.pick_span(span, &mut picks, &mut outputs) {
                self.fail(span.request, cause);
            }
        }
        let returned = outputs.iter_mut().zip(&picks).filter(|(_, pick)| pick.return_logits);
        returned.enumerate().for_each(|(row, (output, _))| output.returned = Some(row));
        (picks, Flight { spans, outputs })
    }

    pub fn settle(&mut self, flight: &Flight, picked: Picked) {
        for span in &flight.spans {
            if let Err(cause) = self.settle_span(span, flight, picked) {
                self.fail(span.request, cause);
            }
        }
    }

    fn settle_span(&mut self, span: &Span, flight: &Flight, picked: Picked) -> Result<(), String> {
        let (id, vocabulary) = (span.request, self.vocabulary);
        let (Some(reply), Some(task)) = (self.replies.get(&id), self.scheduler.task(id)) else {
            return Ok(());
        };
        let logits = |output: usize| {
            let returned = flight.outputs[output].returned;
            returned.map_or(&[][..], |row| &picked.logits[row * vocabulary..][..vocabulary])
        };
        if let Some(top) = reply.prompt_logprobs.filter(|_| !span.scored.is_empty()) {
            let scored = span.outputs.clone().zip(&task.tokens()[span.scored.clone()]);
            let scores = scored.map(|(row, &token)| Logprobs::new(logits(row), token, top));
            self.emit(id, Event::PromptLogprobs(scores.collect::<Result<_, _>>()?));
        }
        if span.ends_task {
            self.emit(id, Event::Finished(Finish::Length));
        }
        let mut accepted = 0;
        self.totals.drafted_tokens += span.draft.len() as u64;
        for row in span.picks() {
            let chosen = (!flight.outputs[row].on_host).then_some(picked.tokens[row]);
            let token = self.extend(id, chosen, logits(row))?;
            if token.is_none() || token.as_ref() != span.draft.get(accepted) {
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
        picks: &mut [Pick],
        outputs: &mut [Output],
    ) -> Result<(), String> {
        let id = span.request;
        let (Some(reply), Some(task)) = (self.replies.get_mut(&id), self.scheduler.task(id)) else {
            return Ok(());
        };
        for pick in &mut picks[span.outputs.start..span.picks().start] {
            pick.return_logits = true;
        }
        for (drafted, row) in span.picks().enumerate() {
            let pick = reply.sampler.pick(task.tokens(), drafted)?;
            outputs[row].on_host = pick.is_none();
            let return_logits = pick.is_none() || reply.logprobs.is_some();
            picks[row] = Pick { return_logits, ..pick.unwrap_or_default() };
        }
        Ok(())
    }

    /// Adds a token to a reply, choosing it unless the device has. Returns it if the reply goes on.
    fn extend(
        &mut self,
        id: RequestId,
        chosen: Option<TokenId>,
        logits: &[f32],
    ) -> Result<Option<TokenId>, String> {
        let (Some(reply), Some(task)) = (self.replies.get_mut(&id), self.scheduler.task(id)) else {
            return Ok(None);
        };
        let token = chosen.map_or_else(|| reply.sampler.choose(task.tokens(), logits), Ok)?;
        let logprobs = reply.logprobs.map(|top| Logprobs::new(logits, token, top)).transpose()?;
        let (generated, is_last) = (Generated { token, logprobs }, task.tokens_left() == 1);
        self.scheduler.push(id, token);
        self.totals.generated_tokens += 1;
        let finish = if reply.sampler.is_end(token) {
            Finish::EndToken(generated)
        } else {
            let progress = reply.sampler.accept(token)?;
            self.emit(id, Event::Token(generated));
            match progress {
                Progress::Complete => Finish::Complete,
                Progress::Open if is_last => Finish::Length,
                Progress::Open => return Ok(Some(token)),
            }
        };
        self.emit(id, Event::Finished(finish));
        Ok(None)
    }
}
