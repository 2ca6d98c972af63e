//! Before a step: which waiting tasks start, and what the encoders must supply.

use super::{Running, Scheduler, Task};
use crate::cache::{BlockTable, Encoded, Landing};
use crate::{EncoderJob, RequestId};
use kiln_program::PAGE_TOKENS;
use std::sync::Arc;

/// How far down the queue to look for shared prefixes, and past tasks that wait for one.
const LOOKAHEAD: usize = 32;

#[derive(Default)]
pub(crate) struct Prepared {
    /// The admitted tasks, with how many of their tokens were cached.
    pub admitted: Vec<(RequestId, usize)>,
    /// Each must be filled, or its task removed, before the step is planned.
    pub encodings: Vec<Encoding>,
    /// Each task waits in its seat for [`Scheduler::finish_restore`], while the others go on.
    pub restores: Vec<(RequestId, Landing)>,
}

/// An encoder output that a task now holds. Another task may have filled it already.
pub(crate) struct Encoding {
    pub request: RequestId,
    pub target: Target,
    pub encoded: Arc<Encoded>,
    pub jobs: Vec<EncoderJob>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Target {
    MediaStore,
    Source { keep: bool },
}

impl Scheduler {
    pub fn prepare(&mut self) -> Prepared {
        while let Some(index) = self.running.iter().position(|running| running.task.is_paused) {
            self.unseat(index);
        }
        for Running { task, blocks, media, .. } in &mut self.running {
            self.cache.publish(blocks, &task.content);
            media.retain(|(index, _)| task.content.media[*index].tokens.end > blocks.computed());
        }
        let mut prepared = Prepared::default();
        self.admit(&mut prepared);
        self.hold_media(&mut prepared.encodings);
        prepared
    }

    /// Starts tasks in their turn, while each running one has room for its known tokens.
    fn admit(&mut self, prepared: &mut Prepared) {
        let seats = self.limits.sequences.min(self.limits.output_rows).min(self.limits.step_rows);
        // One that has just lost its seat may still have a token in flight.
        let mut passed_over = Vec::new();
        while passed_over.len() < LOOKAHEAD
            && let Some(index) = self.next_in_line(&passed_over)
        {
            let (task, has_seat) = (&self.waiting[index], self.running.len() < seats);
            // Those that were started in this round have been promised their encodings.
            let rival = self.over_its_share(task).filter(|_| prepared.admitted.is_empty());
            if !has_seat && rival.is_none() {
                return;
            }
            let blocks = self.cache.attach(&task.content, task.most_cached());
            let follows = self.cache.shares_prefixes() && follow(task, &blocks, &mut self.running);
            let fits = has_seat && !follows && self.has_room(task, &blocks);
            let source = task.content.source.as_ref().filter(|_| fits);
            let source = source.map(|source| self.cache.sources.acquire(source.hash, 1));
            if !fits || matches!(source, Some(None)) {
                self.cache.release(blocks, &task.content);
                match rival {
                    _ if follows => passed_over.push(task.id),
                    Some(rival) => passed_over.push(self.unseat(rival)),
                    None => return,
                }
            } else if task.stored_tokens() > blocks.computed() {
                self.cache.release(blocks, &task.content);
                self.begin_restore(index, prepared);
            } else if let Some(task) = self.waiting.remove(index) {
                self.start(Running::new(task, blocks, source.flatten()), prepared);
            }
        }
    }

    fn has_room(&self, task: &Task, blocks: &BlockTable) -> bool {
        let others = self.running.iter().map(|running| (&running.blocks, &running.task));
        // A page to grow into keeps the newcomer from being preempted at once.
        let tokens = |task: &Task| task.tokens().len() + task.tokens_left().min(PAGE_TOKENS);
        let block_tables =
            others.chain([(blocks, task)]).map(|(blocks, task)| (blocks, tokens(task)));
        let rows = self.options.prefill_rows.min(self.limits.step_rows);
        self.running.is_empty() || self.cache.has_room(block_tables, rows)
    }

    fn start(&mut self, mut running: Running, prepared: &mut Prepared) {
        let Running { task, blocks, source, .. } = &mut running;
        let (request, content, end) = (task.id, &task.content, task.prompt_length());
        if let Some(point) = content.point_for_a_repeat(end) {
            blocks.mark(content, point);
        }
        if request == task.group && task.tokens().len() == end {
            self.cache.count_use(blocks);
        }
        for other in self.waiting.iter().take(LOOKAHEAD) {
            blocks.mark(content, shared_boundary(other, task));
        }
        if let (Some(encoded), Some(source)) = (source.clone(), &content.source) {
            let (target, jobs) = (Target::Source { keep: source.keep }, vec![source.job.clone()]);
            prepared.encodings.push(Encoding { request, target, encoded, jobs });
        }
        prepared.admitted.push((request, blocks.computed()));
        running.task.stored = None;
        self.seat(running);
    }

    /// Finds rows of the media store for the spans that the next step may reach. It stops at the
    /// first that does not fit, so that small spans cannot starve a large one.
    fn hold_media(&mut self, encodings: &mut Vec<Encoding>) {
        for running in self.running.iter_mut().filter(|running| !running.is_restoring) {
            let reach = running.blocks.computed() + self.limits.step_rows;
            let spans = running.task.content.media.iter().enumerate().skip(running.next_span());
            for (index, span) in spans.take_while(|(_, span)| span.tokens.start < reach) {
                let Some(encoded) = self.cache.media.acquire(span.hash, span.tokens.len()) else {
                    return;
                };
                running.media.push_back((index, encoded.clone()));
                let (request, jobs) = (running.task.id, span.jobs.clone());
                encodings.push(Encoding { request, target: Target::MediaStore, encoded, jobs });
            }
        }
    }
}

/// Whether a running task is about to compute more of this one's prompt than the cache has. If
/// so, that task is asked for a snapshot where they part.
fn follow(task: &Task, blocks: &BlockTable, running: &mut [Running]) -> bool {
    let mut leaders = running.iter_mut().filter(|it| it.is_prefilling() || it.is_restoring);
    leaders.any(|leader| {
        let shared = shared_boundary(task, &leader.task);
        if leader.is_restoring {
            // Sharing only the start of a long restore is no reason to wait for all of it.
            return shared > blocks.computed() && 2 * shared >= leader.task.stored_tokens();
        }
        let ahead = shared > blocks.computed().max(leader.blocks.computed());
        if ahead {
            leader.blocks.mark(&leader.task.content, shared);
        }
        ahead
    })
}

/// The most tokens that `task` could take over from `leader`.
fn shared_boundary(task: &Task, leader: &Task) -> usize {
    task.content.boundary(task.content.shared_tokens(&leader.content).min(task.most_cached()))
}
