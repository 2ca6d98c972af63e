//! One pass of a program over any mix of sequences. There is no padding and no mask tensor.

use crate::op::{RowTable, Visibility};
use crate::{PageId, Pool, PoolId, SlotId, Space, TokenId};
use std::ops::Range;

/// Tokens in a page, in every pool.
pub const PAGE_TOKENS: usize = 16;

/// The most rows of a sequence that one step can leave uncommitted: the longest draft.
pub const MAX_TENTATIVE: usize = 8;

/// In a table of rows: none.
pub const NO_ROW: u32 = u32::MAX;

#[derive(Clone, Debug, Default)]
pub struct Step {
    /// One for each row, or none if the program embeds no tokens.
    pub tokens: Vec<Token>,
    /// One for each row. Text has the same number on all three axes.
    pub positions: Vec<[u32; 3]>,
    /// Their rows follow each other and cover the step.
    pub sequences: Vec<Sequence>,
    /// The rows whose logits are wanted.
    pub outputs: Vec<u32>,
    /// For each row, its row of the media store or [`NO_ROW`]. Empty if no row has one.
    pub media_rows: Vec<u32>,
    /// The rows of each of [`crate::Program::inputs`], with no padding.
    pub inputs: Vec<Vec<f32>>,
    /// The row count of each [`Space::Extra`].
    pub extra_rows: Vec<usize>,
    /// The tables that [`RowTable::Given`] names.
    pub tables: Vec<Vec<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Token {
    Known(TokenId),
    /// The result of that pick in the latest [`crate::Backend::pick`], which the host need not
    /// have waited for.
    Picked(u32),
}

/// A span of consecutive tokens of one sequence.
///
/// A sequence may read pages that another one writes in the same step. It never reads a slot that
/// another one writes in the same step.
#[derive(Clone, Debug, Default)]
pub struct Sequence {
    /// Its rows of the step; never empty.
    pub rows: Range<usize>,
    /// How many of its tokens come before those rows.
    pub context: usize,
    /// For each pool, the page of every [`PAGE_TOKENS`] tokens from the first. The entries behind
    /// a window are stale and never read. A pool that the program does not use may be empty.
    /// The rest of a page may hold anything that was ever stored there.
    pub pages: Vec<Vec<PageId>>,
    /// Present when the network has states.
    pub recurrence: Option<Recurrence>,
    /// Runs of tokens, counted from the sequence's start, that see each other both ways. Each
    /// lies wholly within this step.
    pub two_way: Vec<Range<usize>>,
}

/// How a sequence's recurrent state moves through a step.
///
/// A draft is checked without being committed: its rows are `tentative`, so their outputs are
/// computed but only their inputs are saved. The next step `replay`s those that were accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Recurrence {
    /// `None` starts from zeros. It is left as it is, unless it is also the destination.
    pub source: Option<SlotId>,
    pub destination: SlotId,
    /// So many of the source's saved inputs are applied first, with no output.
    pub replay: usize,
    /// So many of the last rows stay out of the destination's state.
    pub tentative: usize,
}

impl Step {
    pub fn rows(&self, space: Space) -> usize {
        match space {
            Space::Step => self.positions.len(),
            Space::Outputs => self.outputs.len(),
            Space::Extra(index) => self.extra_rows[index],
        }
    }

    pub fn table(&self, table: RowTable) -> &[u32] {
        match table {
            RowTable::Outputs => &self.outputs,
            RowTable::Given(index) => &self.tables[index],
        }
    }
}

impl Sequence {
    /// Its length once the step has run.
    pub fn length(&self) -> usize {
        self.context + self.rows.len()
    }

    /// Which of its tokens a row of the step is.
    pub fn token_of(&self, row: usize) -> usize {
        self.context + row - self.rows.start
    }

    /// Where a token lives in a pool, counted in tokens from the pool's start.
    pub fn place(&self, pool: PoolId, token: usize) -> usize {
        self.pages[pool.index()][token / PAGE_TOKENS].index() * PAGE_TOKENS + token % PAGE_TOKENS
    }

    /// The tokens that a row attends to. Neither end falls from one row to the next.
    pub fn visible(&self, row: usize, pool: Pool, visibility: Visibility) -> Range<usize> {
        let token = self.token_of(row);
        let end = match visibility {
            Visibility::Causal => token + 1,
            Visibility::AfterFirst => return token.min(1)..token + 1,
            Visibility::TwoWaySpans => {
                let span = self.two_way.iter().find(|span| span.contains(&token));
                span.map_or(token + 1, |span| span.end)
            }
            Visibility::Whole => self.length(),
            Visibility::Within(radius) => {
                return token.saturating_sub(radius)..self.length().min(token + radius + 1);
            }
        };
        match pool {
            Pool::Full | Pool::Scratch { .. } => 0..end,
            Pool::Window(window) => (token + 1).saturating_sub(window)..end,
            Pool::Source { tokens } => 0..tokens,
        }
    }
}
