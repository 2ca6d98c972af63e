//! Decides what each step computes. A pure state machine, with no tensor, I/O or clock.
//!
//! There are no phases: each task has known tokens and computed tokens, and a step closes those
//! gaps within a budget. A round is [`Scheduler::prepare`], the encodings that it asks for, then
//! [`Scheduler::plan`]. At most one earlier step may be unsettled then, and none with a draft.

mod admit;
mod budget;
mod plan;
mod restore;
mod seats;
mod task;

pub(crate) use admit::{Encoding, Target};
pub(crate) use plan::Span;
pub(crate) use task::{Observe, Task};

use crate::cache::{Cache, Layout};
use crate::{Options, RequestId, Site};
use kiln_program::{Capacity, Limits, Network, Token, TokenId};
use std::collections::VecDeque;
use task::Running;

pub(crate) struct Scheduler {
    limits: Limits,
    options: Options,
    cache: Cache,
    /// Both are in order of arrival.
    waiting: VecDeque<Task>,
    running: Vec<Running>,
    preemptions: u64,
    /// The latest place in the queue that was given out.
    turns: u64,
    changes: u64,
}

impl Scheduler {
    pub fn new(network: &Network, limits: Limits, capacity: &Capacity, options: Options) -> Self {
        let cache = Cache::new(Layout::new(network, &limits), capacity, options.prefix_cache);
        let (waiting, running) = (VecDeque::new(), Vec::new());
        Self { limits, options, cache, waiting, running, preemptions: 0, turns: 0, changes: 0 }
    }

    pub fn add(&mut self, mut task: Task) {
        self.turns += 1;
        task.turn = self.turns;
        self.enqueue(task);
    }

    /// Ends a task, even one that a submitted step includes. What it computed stays cached.
    pub fn remove(&mut self, id: RequestId) -> Option<Task> {
        self.changes += 1;
        if let Some(index) = self.running_index(id) {
            let task = self.running.remove(index).release(&mut self.cache);
            self.send_to_the_back(task.group);
            Some(task)
        } else {
            self.waiting.remove(self.waiting_index(id)?)
        }
    }

    pub fn task(&self, id: RequestId) -> Option<&Task> {
        let running = self.running_index(id).map(|index| &self.running[index].task);
        running.or_else(|| self.waiting_index(id).map(|index| &self.waiting[index]))
    }

    /// Gives a task the token that a step picked for it.
    pub fn push(&mut self, id: RequestId, token: TokenId) {
        let Some(task) = self.task_mut(id) else { return };
        task.content.tokens.push(token);
        task.awaited -= 1;
    }

    /// A held task keeps what it has, and is part of no step.
    pub fn hold(&mut self, id: RequestId, is_held: bool) {
        if let Some(task) = self.task_mut(id) {
            task.is_held = is_held;
        }
    }

    /// A paused task leaves its seat at the next [`Scheduler::prepare`].
    pub fn pause(&mut self, id: RequestId, is_paused: bool) {
        if let Some(task) = self.task_mut(id) {
            task.is_paused = is_paused;
        }
    }

    /// Rises whenever a task computes, or takes or leaves a seat. After a round in which it stands
    /// still, further rounds would do nothing either.
    pub fn changes(&self) -> u64 {
        self.changes
    }

    /// Says that the token just pushed was the drafted one, so that its row counts.
    pub fn accept_drafted(&mut self, id: RequestId) {
        if let Some(index) = self.running_index(id) {
            let running = &mut self.running[index];
            running.blocks.accept(1);
            running.task.awaited += 1;
            running.last_output = running.last_output.map(|row| row + 1);
        }
    }

    /// The tasks whose next step is one row, which a draft could follow.
    pub fn decoding(&self) -> impl Iterator<Item = &Task> {
        self.running.iter().filter(|running| running.is_decoding()).map(|running| &running.task)
    }

    /// How many drafted tokens the next step has room for.
    pub fn spare_rows(&self) -> usize {
        self.limits.output_rows.min(self.limits.step_rows).saturating_sub(self.running.len())
    }

    /// Where a draft head can go on from a decoding task, with pages for so many drafted tokens.
    pub fn site(&mut self, id: RequestId, drafted: usize) -> Option<Site> {
        let index = self.running_index(id)?;
        let Running { task, blocks, last_output, .. } = &mut self.running[index];
        let hidden_row = self.cache.first_hidden_row()? + (*last_output)?;
        let [position, ..] = task.position(blocks.computed());
        let has_pages = self.cache.grow(blocks, 1 + drafted);
        has_pages.then(|| Site { pages: blocks.pages(), position, hidden_row })
    }

    /// Offers a draft for the next step, which checks as much of it as there is room for.
    pub fn propose(&mut self, id: RequestId, draft: Vec<Token>) {
        if let Some(index) = self.running_index(id) {
            self.running[index].draft = draft;
        }
    }

    pub fn cache(&self) -> &Cache {
        &self.cache
    }

    pub fn running(&self) -> usize {
        self.running.len()
    }

    /// Those that want a seat, which a paused one does not.
    pub fn waiting(&self) -> impl Iterator<Item = &Task> {
        self.waiting.iter().filter(|task| !task.is_paused)
    }

    pub fn preemptions(&self) -> u64 {
        self.preemptions
    }

    fn enqueue(&mut self, task: Task) {
        let place = self.waiting.partition_point(|other| other.id < task.id);
        self.waiting.insert(place, task);
    }

    fn task_mut(&mut self, id: RequestId) -> Option<&mut Task> {
        match self.running_index(id) {
            Some(index) => Some(&mut self.running[index].task),
            None => self.waiting_index(id).map(|index| &mut self.waiting[index]),
        }
    }

    fn running_index(&self, id: RequestId) -> Option<usize> {
        self.running.binary_search_by_key(&id, |running| running.task.id).ok()
    }

    fn waiting_index(&self, id: RequestId) -> Option<usize> {
        self.waiting.binary_search_by_key(&id, |task| task.id).ok()
    }
}
