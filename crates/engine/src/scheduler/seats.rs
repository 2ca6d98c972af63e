//! Shares the seats among callers, however many sequences each has asked for.

use super::{Running, Scheduler, Task};
use crate::RequestId;
use std::collections::BTreeMap;

impl Scheduler {
    /// The waiting task whose group has the fewest seats, and among those has waited longest.
    pub(super) fn next_in_line(&self, passed_over: &[RequestId]) -> Option<usize> {
        let is_ready =
            |task: &Task| !task.is_held && !task.is_paused && !passed_over.contains(&task.id);
        let mut ready = self.waiting.iter().enumerate().filter(|(_, t)| is_ready(t)).peekable();
        ready.peek()?;
        let seats = self.seats_by_group();
        ready.min_by_key(|(_, task)| (seats.get(&task.group), task.turn)).map(|(index, _)| index)
    }

    /// The running task that must make way for this one: the newest of a group that has at least
    /// two seats more, or of any if none can compute and this one may hold what they wait for.
    pub(super) fn over_its_share(&self, task: &Task) -> Option<usize> {
        let (seats, index) = (self.seats_by_group(), self.first_to_go(0)?);
        let own = seats.get(&task.group).copied().unwrap_or(0);
        let has_started = task.tokens().len() > task.prompt_length();
        let unblocks = has_started && self.running.iter().all(|running| running.task.is_held);
        (unblocks || seats[&self.running[index].task.group] >= own + 2).then_some(index)
    }

    /// Of the running tasks from that index on, the newest of the group with the most seats.
    pub(super) fn first_to_go(&self, from: usize) -> Option<usize> {
        let seats = self.seats_by_group();
        (from..self.running.len()).max_by_key(|&index| seats[&self.running[index].task.group])
    }

    pub(super) fn seat(&mut self, running: Running) {
        let place = self.running.partition_point(|other| other.task.id < running.task.id);
        self.running.insert(place, running);
        self.changes += 1;
    }

    /// Returns a running task to the queue. What it computed stays cached while there is room.
    pub(super) fn unseat(&mut self, index: usize) -> RequestId {
        let running = self.running.remove(index);
        self.preemptions += u64::from(!running.task.is_paused && !running.is_restoring);
        let task = running.release(&mut self.cache);
        let id = task.id;
        self.changes += 1;
        self.enqueue(task);
        id
    }

    /// Once a task has had its turn, the rest of its group queues behind all who are waiting.
    pub(super) fn send_to_the_back(&mut self, group: RequestId) {
        self.turns += 1;
        for task in self.waiting.iter_mut().filter(|task| task.group == group) {
            task.turn = self.turns;
        }
    }

    fn seats_by_group(&self) -> BTreeMap<RequestId, usize> {
        let mut seats = BTreeMap::new();
        for running in &self.running {
            *seats.entry(running.task.group).or_default() += 1;
        }
        seats
    }
}
