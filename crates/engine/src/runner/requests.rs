//! The unfinished requests: their place in the scheduler, their samplers and their events.

use super::masks::{MaskThreads, Masks};
use crate::guard::guarded;
use crate::mailbox::{Mailbox, Queue};
use crate::sampling::Sampler;
use crate::scheduler::{Observe, Scheduler, Task};
use crate::speculation::Speculation;
use crate::{
    Backlog, Constraint, Drafter, Event, Failure, Request, RequestId, Sink, Stats, Stopped,
};
use kiln_program::{Backend, Result};
use std::collections::BTreeMap;

/// What the scheduler does not know of a request.
pub(super) struct Reply {
    pub sampler: Sampler,
    pub logprobs: Option<usize>,
    pub prompt_logprobs: Option<usize>,
    pub keep_prompt: bool,
    /// It moves to a thread of its own when the request starts.
    constraint: Option<Box<dyn Constraint>>,
    pub masks: Option<Masks>,
    /// A preempted request is admitted again, but starts only once.
    started: bool,
}

pub(super) struct Requests {
    pub scheduler: Scheduler,
    pub speculation: Option<Speculation>,
    /// One for each of the scheduler's tasks.
    pub replies: BTreeMap<RequestId, Reply>,
    /// Those that have left the scheduler in this round.
    pub ended: Vec<Task>,
    pub totals: Stats,
    pub vocabulary: usize,
    pub mask_threads: MaskThreads,
    context: usize,
    sinks: BTreeMap<RequestId, Sink>,
    backlogs: BTreeMap<RequestId, Backlog>,
    /// Held back until the stats that include them are out.
    outbox: Vec<(RequestId, Event)>,
}

impl Requests {
    pub fn new(
        scheduler: Scheduler,
        speculation: Option<Speculation>,
        mask_threads: MaskThreads,
        vocabulary: usize,
        context: usize,
    ) -> Self {
        let (replies, ended, totals, sinks, backlogs, outbox) = Default::default();
        Self {
            scheduler,
            speculation,
            replies,
            ended,
            totals,
            vocabulary,
            mask_threads,
            context,
            sinks,
            backlogs,
            outbox,
        }
    }

    /// `group` names the requests that came together.
    pub fn add(&mut self, id: RequestId, group: RequestId, mut request: Request, sink: Sink) {
        let sampler = Sampler::new(&mut request, self.vocabulary);
        let Request { prompt, max_tokens, logprobs, prompt_logprobs, keep_prompt, .. } = request;
        let observe = match (prompt_logprobs, keep_prompt) {
            (Some(_), _) => Observe::Logits,
            (None, true) => Observe::KeptValues,
            (None, false) => Observe::Nothing,
        };
        let max_tokens = max_tokens.min(self.context - prompt.tokens.len());
        self.scheduler.add(Task::new(id, group, prompt, max_tokens, observe));
        let (constraint, masks) = (request.constraint, None);
        let reply = Reply {
            sampler,
            logprobs,
            prompt_logprobs,
            keep_prompt,
            constraint,
            masks,
            started: false,
        };
        self.backlogs.extend(request.backlog.map(|backlog| (id, backlog)));
        self.replies.insert(id, reply);
        self.sinks.insert(id, sink);
    }

    /// Says whether this is the request's first admission.
    pub fn start(&mut self, id: RequestId, cached_tokens: usize) -> bool {
        let (Some(reply), Some(task)) = (self.replies.get_mut(&id), self.scheduler.task(id)) else {
            return false;
        };
        let first = !std::mem::replace(&mut reply.started, true);
        if first {
            self.totals.prompt_tokens += task.prompt_length() as u64;
            self.totals.cached_tokens += cached_tokens as u64;
            let masks = reply.constraint.take().map(|it| self.mask_threads.start(it)).transpose();
            let outcome = masks.map(|masks| reply.masks = masks);
            self.emit(id, Event::Started { cached_tokens });
            outcome.unwrap_or_else(|cause| self.fail(id, cause));
        }
        first
    }

    /// Pauses the requests whose callers are behind, and lets the others go on.
    pub fn pace(&mut self) {
        for (&id, backlog) in &self.backlogs {
            self.scheduler.pause(id, backlog.is_full());
        }
    }

    /// A `Finished` or `Failed` event ends the request.
    pub fn emit(&mut self, id: RequestId, event: Event) {
        self.backlogs.get(&id).inspect(|backlog| backlog.add(&event));
        if is_last(&event) {
            self.remove(id);
        }
        self.outbox.push((id, event));
    }

    pub fn fail(&mut self, id: RequestId, cause: String) {
        self.emit(id, Event::Failed(Failure::Request(cause)));
    }

    pub fn cancel(&mut self, id: RequestId) {
        self.remove(id);
        self.sinks.remove(&id);
    }

    pub fn drafters(&mut self) -> impl Iterator<Item = &mut Box<dyn Drafter>> {
        self.speculation.iter_mut().flat_map(Speculation::drafters)
    }

    pub fn would_draft(&mut self) -> bool {
        self.speculation.as_mut().is_some_and(|s| s.is_promising(&self.scheduler))
    }

    /// Returns whether a pick is left outstanding.
    pub fn draft(&mut self, backend: &mut dyn Backend) -> Result<bool> {
        let Some(speculation) = &mut self.speculation else { return Ok(false) };
        speculation
            .propose(&mut self.scheduler, backend, |id| self.replies[&id].sampler.gumbel_max())
    }

    /// Publishes the stats, then hands out the events.
    pub fn deliver(&mut self, mailbox: &Mailbox) {
        let scheduler = &self.scheduler;
        let stats = Stats {
            running: scheduler.running(),
            waiting: scheduler.waiting().count(),
            pages: scheduler.cache().page_occupancy(),
            slots: scheduler.cache().slot_occupancy(),
            preemptions: scheduler.preemptions(),
            ..self.totals
        };
        let tokens = scheduler.waiting().map(|task| task.tokens().len()).sum();
        mailbox.report(stats, Queue { requests: stats.waiting, tokens });
        for id in self.flush() {
            self.cancel(id);
        }
    }

    /// Fails every request, without touching a scheduler that a panic may have left broken.
    pub fn abandon(&mut self, unread: impl Iterator<Item = (RequestId, Sink)>, cause: &Stopped) {
        self.sinks.extend(unread);
        let failure = |&id| (id, Event::Failed(cause.clone().into()));
        self.outbox.extend(self.sinks.keys().map(failure));
        self.flush();
    }

    /// Returns the requests whose sinks panicked.
    fn flush(&mut self) -> Vec<RequestId> {
        let mut broken = Vec::new();
        for (id, event) in self.outbox.drain(..) {
            let Some(sink) = self.sinks.get_mut(&id) else { continue };
            let last = is_last(&event);
            let panicked = guarded(|| sink(event)).is_err();
            if last || panicked {
                self.sinks.remove(&id);
            }
            broken.extend(panicked.then_some(id));
        }
        broken
    }

    fn remove(&mut self, id: RequestId) {
        self.ended.extend(self.scheduler.remove(id));
        self.replies.remove(&id);
        self.backlogs.remove(&id);
        if let Some(speculation) = &mut self.speculation {
            speculation.forget(id);
        }
    }
}

fn is_last(event: &Event) -> bool {
    matches!(event, Event::Finished(_) | Event::Failed(_))
}
