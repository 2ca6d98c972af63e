//! Loads and unloads for the table, so that neither is cut short when a client leaves.

use std::sync::{Arc, PoisonError};
use std::time::Instant;

use super::{Loader, ModelId, Retention, Slot, Table};
use crate::error::Result;

pub struct Steward<L: Loader> {
    table: Arc<Table<L>>,
    /// The model that the first in line wants, while room is made for it.
    planned: Option<(ModelId, L::Plan)>,
}

enum Task {
    Grant(ModelId),
    Plan(ModelId),
    Load,
    Unload(ModelId),
}

impl<L: Loader> Steward<L> {
    pub fn new(table: Arc<Table<L>>) -> Self {
        Self { table, planned: None }
    }

    /// Serves the line until the table is closed.
    pub fn run(mut self) {
        loop {
            while self.step(Instant::now()) {}
            let mut state = self.table.lock();
            if state.closed {
                return;
            }
            if !state.has_news {
                let (changed, now) = (&self.table.changed, Instant::now());
                state = match state.slots.iter().filter_map(Slot::expires).min() {
                    Some(at) => {
                        let woken = changed.wait_timeout(state, at.saturating_duration_since(now));
                        woken.unwrap_or_else(PoisonError::into_inner).0
                    }
                    None => changed.wait(state).unwrap_or_else(PoisonError::into_inner),
                };
            }
            state.has_news = false;
        }
    }

    /// Does one thing, and returns whether there was any to do.
    pub fn step(&mut self, now: Instant) -> bool {
        let table = self.table.clone();
        let mut state = table.lock();
        let slots = &mut state.slots;
        match self.next_task(slots, now) {
            None => return false,
            Some(Task::Grant(id)) => {
                let model = slots[id.0].model.clone().expect("only a loaded model is granted");
                drop(state);
                self.answer(id, Ok(model));
            }
            Some(Task::Plan(id)) => {
                drop(state);
                match table.plan(id) {
                    Ok(plan) => self.planned = Some((id, plan)),
                    Err(error) => self.answer(id, Err(error)),
                }
            }
            Some(Task::Load) => {
                let (id, plan) = self.planned.take().expect("a load follows its plan");
                let source = slots[id.0].source.clone();
                drop(state);
                self.answer(id, table.loader.load(&source, plan));
            }
            Some(Task::Unload(id)) => {
                let slot = &mut slots[id.0];
                let model = slot.model.take().expect("only a loaded model is unloaded");
                let (source, _stopping) = (slot.source.clone(), std::mem::take(&mut slot.stopping));
                drop(state);
                table.loader.unload(&source, model);
            }
        }
        true
    }

    fn next_task(&mut self, slots: &mut [Slot<L>], now: Instant) -> Option<Task> {
        for slot in &mut *slots {
            slot.waiting.retain(|(_, sender)| !sender.is_closed());
        }
        let arrivals = slots
            .iter()
            .enumerate()
            .filter_map(|(index, slot)| slot.waiting.first().map(|&(arrival, _)| (arrival, index)));
        let first = arrivals.min().map(|(_, index)| ModelId(index));
        self.planned.take_if(|(id, _)| Some(*id) != first);
        let victims =
            self.planned.as_ref().map_or(Vec::new(), |(_, plan)| self.victims(slots, plan));
        for (index, slot) in slots.iter_mut().enumerate() {
            slot.draining = victims.contains(&index);
        }

        for (index, slot) in slots.iter().enumerate().filter(|(_, slot)| slot.model.is_some()) {
            let must_go = self.table.must_go(slot) || slot.expires().is_some_and(|at| at <= now);
            if must_go && slot.leases == 0 {
                return Some(Task::Unload(ModelId(index)));
            }
            if !must_go && !slot.draining && !slot.waiting.is_empty() {
                return Some(Task::Grant(ModelId(index)));
            }
        }
        let first = first.filter(|id| slots[id.0].model.is_none())?;
        match victims.first() {
            _ if self.planned.is_none() => Some(Task::Plan(first)),
            None => Some(Task::Load),
            // None goes until all can, as the first in line may yet leave.
            Some(&victim) => (victims.iter().all(|&index| slots[index].leases == 0))
                .then_some(Task::Unload(ModelId(victim))),
        }
    }

    /// The models to unload for a plan: idle before busy, and the least recently used first.
    fn victims(&self, slots: &[Slot<L>], plan: &L::Plan) -> Vec<usize> {
        let suffice = |victims: &[usize]| {
            let models: Vec<_> = victims.iter().filter_map(|&at| slots[at].model.clone()).collect();
            self.table.loader.has_room(plan, &models)
        };
        let may_go =
            |&at: &usize| slots[at].model.is_some() && slots[at].retention != Retention::Pinned;
        let mut victims: Vec<_> = (0..slots.len()).filter(may_go).collect();
        // Keeping to those that already drain is what ends the wait under steady traffic.
        victims.sort_by_key(|&at| (slots[at].leases > 0, !slots[at].draining, slots[at].last_used));
        // From the most valued on, each stays if the others make enough room.
        for place in (0..victims.len()).rev() {
            let spared = victims.remove(place);
            if !suffice(&victims) {
                victims.insert(place, spared);
            }
        }
        victims
    }

    /// Gives all who wait for a model their lease, or the reason why there is none.
    fn answer(&self, id: ModelId, outcome: Result<L::Model>) {
        let mut state = self.table.lock();
        let slot = &mut state.slots[id.0];
        (slot.model, slot.draining) = (outcome.as_ref().ok().cloned(), false);
        slot.last_used = Instant::now();
        let waiting = std::mem::take(&mut slot.waiting);
        let answer = |(_, sender)| {
            (sender, outcome.clone().map(|model| self.table.lease_of(slot, id, model)))
        };
        let answers: Vec<_> = waiting.into_iter().map(answer).collect();
        drop(state);
        for (sender, answer) in answers {
            // One that has left meanwhile gives its lease back here.
            sender.send(answer).ok();
        }
    }
}
