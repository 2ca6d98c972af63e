//! What one running sequence holds.

use super::snapshots::Resume;
use super::trie::NodeId;
use crate::Prompt;
use kiln_program::{PageId, SlotId};
use std::collections::BTreeSet;

/// Comes from [`super::Cache::attach`], and must go back to [`super::Cache::release`].
#[derive(Debug, Default)]
pub(crate) struct BlockTable {
    pub(super) computed: usize,
    /// One for each pool.
    pub(super) tables: Vec<Table>,
    /// The node of the last page that is in the trie, and how many pages that is.
    pub(super) tip: NodeId,
    pub(super) published: usize,
    /// The state after the computed tokens. `None` is the zero state.
    pub(super) state: Option<Resume>,
    /// The slot that the latest step read. It is held so that no other sequence of that step
    /// writes to it.
    pub(super) spent_slot: Option<SlotId>,
    /// Page boundaries whose snapshots are worth keeping after the sequence has moved on.
    pub(super) points: BTreeSet<usize>,
    /// Its two latest snapshots at other boundaries, the newest first. One of them ends the reply
    /// or the interrupted prefill, even if a stop string is noticed a few tokens late.
    pub(super) trailing: [Option<NodeId>; 2],
}

#[derive(Debug, Default)]
pub(super) struct Table {
    pub pages: Vec<PageId>,
    /// So many leading entries are behind the window, and stale.
    pub released: usize,
}

impl Table {
    pub fn held(&self) -> &[PageId] {
        &self.pages[self.released..]
    }
}

impl BlockTable {
    /// The tokens that the submitted steps cover. Drafted ones count once they are accepted.
    pub fn computed(&self) -> usize {
        self.computed
    }

    /// For each pool.
    pub fn pages(&self) -> Vec<Vec<PageId>> {
        self.tables.iter().map(|table| table.pages.clone()).collect()
    }

    /// Asks for a lasting snapshot at the last possible boundary within so many tokens.
    pub fn mark(&mut self, content: &Prompt, tokens: usize) {
        self.points.extend(content.cuts(tokens));
    }

    /// Keeps so many of the latest step's tentative rows.
    pub fn accept(&mut self, rows: usize) {
        self.computed += rows;
        if let Some(state) = &mut self.state {
            state.replay += rows;
        }
    }
}
