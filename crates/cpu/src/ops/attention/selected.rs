//! The pages that each row of a sparse attention reads, and the tokens that it sees in each.

use crate::ops::Pass;
use kiln_program::op::Selection;
use kiln_program::{PAGE_TOKENS, PageId, PoolId};
use std::ops::Range;

#[derive(Default)]
pub struct SelectedPages {
    pub pages: Vec<PageId>,
    /// A bit for each token of the page.
    pub masks: Vec<u16>,
    /// Where each row's pages end.
    ends: Vec<usize>,
}

impl SelectedPages {
    pub const ENTRY_BYTES: usize = size_of::<PageId>() + size_of::<u16>();

    pub fn with_room(rows: usize, entries: usize) -> Self {
        let (pages, masks) = (Vec::with_capacity(entries), Vec::with_capacity(entries));
        Self { pages, masks, ends: Vec::with_capacity(rows) }
    }

    pub fn list(&mut self, pass: &Pass, selection: Selection, pool: PoolId) {
        let Self { pages, masks, ends } = self;
        pages.clear();
        masks.clear();
        ends.clear();
        let groups = pass.rows(selection.groups);
        for sequence in &pass.step.sequences {
            for row in sequence.rows.clone() {
                let mut latest = None;
                for run in selection.runs(sequence.token_of(row), groups.row(row)) {
                    let entry = run.start / PAGE_TOKENS;
                    if latest.replace(entry) != Some(entry) {
                        pages.push(sequence.pages[pool.index()][entry]);
                        masks.push(0);
                    }
                    let bits = u16::MAX >> (PAGE_TOKENS - run.len());
                    masks[pages.len() - 1] |= bits << (run.start % PAGE_TOKENS);
                }
                ends.push(pages.len());
            }
        }
    }

    pub fn of_row(&self, row: usize) -> Range<usize> {
        row.checked_sub(1).map_or(0, |before| self.ends[before])..self.ends[row]
    }
}
