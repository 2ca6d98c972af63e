//! Connects the scheduler to the disk tier, between steps.

use super::Runner;
use crate::RequestId;
use crate::disk::Outcome;
use kiln_program::Result;
use std::time::{Duration, Instant};

/// A round gives restores this long, or a quarter of the time that the last one took.
const SHORTEST_SHARE: Duration = Duration::from_millis(2);

impl Runner {
    /// Holds those of a caller's new requests that the disk may have something for.
    pub(super) fn look_up(&mut self, requests: &[RequestId]) {
        let (Some(disk), scheduler) = (&mut self.disk, &mut self.requests.scheduler) else {
            return;
        };
        let tasks: Vec<_> = requests.iter().filter_map(|&id| scheduler.task(id)).collect();
        let mut held = Vec::new();
        for alike in tasks.chunk_by(|first, second| {
            first.most_cached() == second.most_cached()
                && first.content().shared_tokens(second.content()) >= first.most_cached()
        }) {
            let (ids, task): (Vec<_>, _) = (alike.iter().map(|task| task.id).collect(), alike[0]);
            let (cache, most) = (scheduler.cache(), task.most_cached());
            if disk.restorer.look_up(ids.clone(), cache, task.content(), most) {
                held.extend(ids);
            }
        }
        held.into_iter().for_each(|id| scheduler.hold(id, true));
    }

    /// Moves restores and saves on, the drafter's too.
    pub(super) fn tend_disk(&mut self) -> Result<()> {
        self.note_ended();
        let is_busy = self.requests.scheduler.running() > 0;
        self.requests.drafters().try_for_each(|drafter| drafter.tend(is_busy))?;
        let (Some(disk), Some(transfers)) = (&mut self.disk, self.backend.transfers()) else {
            return Ok(());
        };
        let scheduler = &mut self.requests.scheduler;
        disk.restorer.retain(|id| scheduler.is_restoring(id));
        for outcome in disk.restorer.advance(transfers, SHORTEST_SHARE.max(self.step_time / 4))? {
            match outcome {
                Outcome::Found(id, stored) => scheduler.offer(id, stored),
                Outcome::Restored(id, restored) => scheduler.finish_restore(id, restored),
            }
        }
        disk.saver.advance(scheduler.cache(), transfers, is_busy)
    }

    /// When a disk tier next wants a round, even if no request does.
    pub(super) fn next_turn_of_disk(&mut self) -> Option<Instant> {
        self.note_ended();
        let drafter = self.requests.drafters().filter_map(|drafter| drafter.next_turn());
        self.disk.iter().filter_map(|disk| disk.next_turn()).chain(drafter).min()
    }

    /// Ends the unfinished requests, and writes what is worth keeping.
    pub(super) fn flush_disk(&mut self) -> Result<()> {
        while let Some(&id) = self.requests.replies.keys().next() {
            self.requests.cancel(id);
        }
        self.note_ended();
        if let Some(disk) = &mut self.disk {
            disk.flush(self.requests.scheduler.cache(), &mut *self.backend)?;
        }
        self.requests.drafters().try_for_each(|drafter| drafter.flush())
    }

    fn note_ended(&mut self) {
        for task in self.requests.ended.drain(..) {
            if let Some(disk) = &mut self.disk {
                disk.saver.note(
                    self.requests.scheduler.cache(),
                    task.content(),
                    task.prompt_length(),
                );
            }
        }
    }
}
