//! The recurrent state and the windows at some nodes of the trie, with an LRU of their own.

use super::trie::NodeId;
use kiln_program::{PageId, SlotId};
use std::collections::{BTreeMap, BTreeSet};

/// A recurrent state: what a slot holds, once so many of its tentative rows are replayed.
#[derive(Clone, Copy, Debug)]
pub(super) struct Resume {
    pub slot: SlotId,
    pub replay: usize,
}

#[derive(Debug)]
pub(super) struct Snapshot {
    pub state: Option<Resume>,
    /// For each pool, the pages of its window, or none if it has no window.
    pub windows: Vec<Vec<PageId>>,
    /// Tells it from a later snapshot of the same prefix.
    pub serial: u64,
    /// How many callers have resumed from it.
    pub uses: u32,
}

/// All superseded snapshots go before any other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Superseded,
    Wanted,
}

type Age = (Rank, u64);

#[derive(Debug, Default)]
pub(super) struct Snapshots {
    by_node: BTreeMap<NodeId, (Age, Snapshot)>,
    by_age: BTreeSet<(Age, NodeId)>,
    clock: u64,
}

impl Snapshots {
    pub fn len(&self) -> usize {
        self.by_node.len()
    }

    pub fn get(&self, node: NodeId) -> Option<&Snapshot> {
        self.by_node.get(&node).map(|(_, snapshot)| snapshot)
    }

    pub fn count_use(&mut self, node: NodeId) {
        if let Some((_, snapshot)) = self.by_node.get_mut(&node) {
            snapshot.uses = snapshot.uses.saturating_add(1);
        }
    }

    pub fn next_serial(&self) -> u64 {
        self.clock
    }

    pub fn rank(&self, node: NodeId) -> Option<Rank> {
        self.by_node.get(&node).map(|&((rank, _), _)| rank)
    }

    /// The node must have none yet.
    pub fn insert(&mut self, node: NodeId, snapshot: Snapshot, rank: Rank) {
        self.clock += 1;
        self.by_age.insert(((rank, self.clock), node));
        self.by_node.insert(node, ((rank, self.clock), snapshot));
    }

    pub fn remove(&mut self, node: NodeId) -> Option<Snapshot> {
        let (age, snapshot) = self.by_node.remove(&node)?;
        self.by_age.remove(&(age, node));
        Some(snapshot)
    }

    /// Makes the node's snapshot, if it has one, the newest of that rank.
    pub fn touch(&mut self, node: NodeId, rank: Rank) {
        if let Some(snapshot) = self.remove(node) {
            self.insert(node, snapshot, rank);
        }
    }

    /// The first in eviction order that passes the test.
    pub fn oldest(&self, test: impl Fn(&Snapshot) -> bool) -> Option<NodeId> {
        self.by_age.iter().map(|&(_, node)| node).find(|node| test(&self.by_node[node].1))
    }
}
