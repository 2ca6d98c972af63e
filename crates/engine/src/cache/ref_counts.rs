//! Counts who holds each page of a pool, or each slot.

use crate::Occupancy;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Holder {
    /// A running sequence.
    Sequence,
    /// The prefix cache, which lets go on demand.
    PrefixCache,
}

#[derive(Debug)]
pub(super) struct RefCounts {
    /// For each id, its count of each kind of holder.
    holders: Vec<[u32; 2]>,
    /// A stack, so that memory which is already resident is used again first.
    free: Vec<u32>,
    used: usize,
}

impl RefCounts {
    pub fn new(total: usize) -> Self {
        Self { holders: vec![[0; 2]; total], free: (0..total as u32).rev().collect(), used: 0 }
    }

    /// A free id, for one user.
    pub fn take(&mut self) -> Option<u32> {
        let id = self.free.pop()?;
        self.hold(id, Holder::Sequence);
        Some(id)
    }

    pub fn hold(&mut self, id: u32, holder: Holder) {
        let count = &mut self.holders[id as usize][holder as usize];
        self.used += usize::from(holder == Holder::Sequence && *count == 0);
        *count += 1;
    }

    /// The one place where an id becomes free.
    pub fn release(&mut self, id: u32, holder: Holder) {
        let counts = &mut self.holders[id as usize];
        let count = &mut counts[holder as usize];
        *count = count.checked_sub(1).expect("only a holder releases");
        self.used -= usize::from(holder == Holder::Sequence && *count == 0);
        if *counts == [0; 2] {
            self.free.push(id);
        }
    }

    pub fn count(&self, id: u32, holder: Holder) -> u32 {
        self.holders[id as usize][holder as usize]
    }

    /// How many are free, or would be if the prefix cache let go.
    pub fn available(&self) -> usize {
        self.holders.len() - self.used
    }

    pub fn occupancy(&self) -> Occupancy {
        let cached = self.available() - self.free.len();
        Occupancy { used: self.used, cached, total: self.holders.len() }
    }
}
