//! Sparse attention. An indexer scores the groups of tokens before a row, the best are selected,
//! and [`super::Attention`] reads only those.
//!
//! A group is `group` consecutive tokens, and a page holds whole ones. A row's candidates are the
//! groups that are complete once its own token is there.

use super::{HeadNorm, Rope};
use crate::{CacheId, Value};
use std::sync::Arc;

/// A row that completes a group stores its `key` as that group's: normed, and rotated as if it
/// stood at the group's first token. Each head of `query` is normed and rotated, and a candidate's
/// score is `Σ max(0, head · key)`. The rest of the row is zeros.
#[derive(Clone, Debug)]
pub struct IndexScores {
    /// It has one head and no value. The tokens of a group each hold a share of its key.
    pub cache: CacheId,
    pub query: Value,
    pub key: Value,
    pub query_norm: HeadNorm,
    pub key_norm: HeadNorm,
    pub rope: Arc<Rope>,
    pub group: usize,
    /// The width of the output. Later groups are not scored.
    pub groups: usize,
}

impl IndexScores {
    /// A key's width is a multiple of this.
    pub const WIDTH_STEP: usize = 32;
}

/// The indices of a row's `count` best candidates, as floats in rising order. The lower index wins
/// a tie. A row with no more candidates than that gets the numbers from 0 on.
#[derive(Clone, Debug)]
pub struct SelectGroups {
    pub scores: Value,
    pub group: usize,
    pub count: usize,
}

/// A row sees the selected candidates, and the tokens after its last candidate.
#[derive(Clone, Copy, Debug)]
pub struct Selection {
    /// The output of a [`SelectGroups`].
    pub groups: Value,
    pub group: usize,
}

impl Selection {
    /// The most that a row sees.
    pub fn most_tokens(&self) -> usize {
        (self.groups.width + 1) * self.group - 1
    }

    /// The runs of tokens that `token` sees, given its row of `groups`.
    pub fn runs<'a>(
        &self,
        token: usize,
        selected: &'a [f32],
    ) -> impl Iterator<Item = std::ops::Range<usize>> + use<'a> {
        let (group, candidates) = (self.group, (token + 1) / self.group);
        let indices = selected.iter().take(candidates);
        let starts = indices.map(move |&index| (index as usize).min(candidates - 1) * group);
        let rest = Some(candidates * group..token + 1).filter(|rest| !rest.is_empty());
        starts.map(move |start| start..start + group).chain(rest)
    }
}
