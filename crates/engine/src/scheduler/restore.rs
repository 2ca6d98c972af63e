//! Seats a task while a stored prefix is brought into the cache for it.

use super::admit::Prepared;
use super::{Running, Scheduler};
use crate::RequestId;
use crate::cache::{Restored, Stored};

impl Scheduler {
    /// Says what a lower tier has of a task's prompt, and ends the hold that waited for the answer.
    pub fn offer(&mut self, id: RequestId, stored: Option<Stored>) {
        if let Some(task) = self.task_mut(id) {
            (task.stored, task.is_held) = (stored, false);
        }
    }

    /// Once this is false, the restore's units may be another's.
    pub fn is_restoring(&self, id: RequestId) -> bool {
        self.running_index(id).is_some_and(|index| self.running[index].is_restoring)
    }

    /// Returns the task to its place in the queue, from where it finds the prefix in the cache.
    pub fn finish_restore(&mut self, id: RequestId, restored: Restored) {
        let Some(index) = self.running_index(id).filter(|_| self.is_restoring(id)) else { return };
        let Running { task, blocks, .. } = &mut self.running[index];
        self.cache.finish_restore(blocks, &task.content, restored);
        task.stored = None;
        self.unseat(index);
    }

    /// If the cache has no room after all, the waiting task forgets what is stored.
    pub(super) fn begin_restore(&mut self, index: usize, prepared: &mut Prepared) {
        let task = &mut self.waiting[index];
        let begun = task.stored.clone().and_then(|it| self.cache.begin_restore(&task.content, it));
        let Some((blocks, landing)) = begun else { return task.stored = None };
        prepared.restores.push((task.id, landing));
        if let Some(task) = self.waiting.remove(index) {
            self.seat(Running { is_restoring: true, ..Running::new(task, blocks, None) });
        }
    }
}
