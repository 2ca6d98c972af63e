//! A model's own drafter: programs on the decoder's backend that read its hidden states.
//!
//! Whatever a head caches, the decoder's program writes for each token that it computes, in pools
//! that it shares. So a head's cache is filled in prefill, and lasts wherever a prefix does. Hidden
//! rows go from one program to the next through rows of the media store.

use crate::op::RowTable;
use crate::{ProgramId, TokenId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DraftHead {
    /// Its steps have the decoder's limits, and its logits the decoder's vocabulary.
    pub program: ProgramId,
    pub kind: DraftKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftKind {
    /// A row takes a token and the hidden row before it, and gives the next of both. It is cached
    /// in that token's place, so that a page depends on no later token.
    Chained,
    /// The same with no cache of its own. Every row has the newest token's position, and attends
    /// to what the decoder has cached before that.
    SharedKv,
    Block(DraftBlock),
}

/// One step takes the newest token and some masks, and each mask's row gives its own token.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DraftBlock {
    pub mask: TokenId,
    pub most_masks: usize,
    /// Table `n`, from 1 up to this, names the row that is `n` before each in its sequence.
    pub rows_behind: usize,
    pub selector: Option<Selector>,
}

/// Chooses among each row's likeliest tokens, from left to right. Its program takes the token
/// before and the row's hidden row, and its logits are added to the row's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Selector {
    pub program: ProgramId,
    pub candidates: usize,
}

impl DraftHead {
    /// In the steps of the decoder and of the head: where in the media store each row's hidden
    /// state goes.
    pub const HIDDEN_ROWS: RowTable = RowTable::Given(0);
}
