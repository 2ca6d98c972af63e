//! A built model: its programs, and the caches and states that they need.

use crate::op::Op;
use crate::{BufferId, CacheId, DraftHead, Limits, Matrix, PoolId, ProgramId};
use std::collections::HashSet;

/// Everything a backend loads. Weights are named here and read only by the backend.
#[derive(Clone, Debug, Default)]
pub struct Network {
    /// The decoder, then those of any draft head, then any encoders.
    pub programs: Vec<Program>,
    pub pools: Vec<Pool>,
    pub caches: Vec<Cache>,
    pub states: Vec<State>,
    /// Floats in a row of the media store, where encoders leave rows for the decoder. May be 0.
    pub media_width: usize,
    pub draft_head: Option<DraftHead>,
}

/// A straight line of ops over f32 `[rows, width]` activations.
#[derive(Clone, Debug, Default)]
pub struct Program {
    pub buffers: Vec<Buffer>,
    pub nodes: Vec<Node>,
    /// Filled from [`crate::Step::inputs`] before the first op.
    pub inputs: Vec<Value>,
    /// The most rows of each [`Space::Extra`].
    pub extra_spaces: Vec<usize>,
    /// The most rows of an encoder's step. Other programs' come from [`Limits`].
    pub step_rows: Option<usize>,
    /// A whole buffer in [`Space::Outputs`], from which tokens are picked.
    pub logits: Option<Value>,
    /// Values that outlive the step, for [`crate::Backend::read`].
    pub kept: Vec<Value>,
}

#[derive(Clone, Debug)]
pub struct Node {
    pub op: Op,
    /// Always a whole buffer that no other op writes. Ops that only store have none.
    pub output: Option<Value>,
}

/// What the rows of a buffer stand for, and so how many a step has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Space {
    /// One for each token, or patch or frame, of the step's sequences.
    Step,
    /// One for each of [`crate::Step::outputs`]. With none, such ops are skipped.
    Outputs,
    /// An encoder's rows before or after merging, counted by [`crate::Step::extra_rows`].
    Extra(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Buffer {
    pub space: Space,
    pub width: usize,
}

/// A run of columns of a buffer. Neither `start` nor `width` has any alignment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Value {
    pub buffer: BufferId,
    pub start: usize,
    pub width: usize,
}

impl Value {
    /// Some of these columns, at no cost. The builder checks the range when an op reads it.
    pub fn columns(self, start: usize, width: usize) -> Self {
        Self { buffer: self.buffer, start: self.start + start, width }
    }
}

/// How long the pages of a pool are needed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    /// For the whole sequence.
    Full,
    /// While they hold one of the last so many tokens, the newest included.
    Window(usize),
    /// Written by an encoder, `tokens` for each sequence, and read by cross-attention.
    Source { tokens: usize },
    /// Only within an encoder's step, whose caller numbers the pages as it likes.
    Scratch { pages: usize },
}

/// One layer's paged keys and values. A token has a key and a value for each head.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Cache {
    pub pool: PoolId,
    pub heads: usize,
    pub key_width: usize,
    pub value: CachedValue,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum CachedValue {
    /// Stored beside the key, and as wide.
    Separate,
    /// The first so many numbers of the key, stored once: MLA's latent.
    KeyPrefix(usize),
    /// An indexer's cache has only keys.
    Absent,
}

impl Cache {
    pub fn value_width(&self) -> usize {
        match self.value {
            CachedValue::Separate => self.key_width,
            CachedValue::KeyPrefix(width) => width,
            CachedValue::Absent => 0,
        }
    }
}

/// One layer's share of a slot, in f32. A backend also keeps there the inputs of up to
/// [`crate::MAX_TENTATIVE`] uncommitted rows (see [`crate::Recurrence`]).
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    /// The last `taps - 1` input rows.
    Convolution { channels: usize, taps: usize },
    /// A `[key_width, value_width]` matrix for each value head.
    Delta { key_heads: usize, value_heads: usize, key_width: usize, value_width: usize },
    /// The same, for a selective scan.
    Scan { key_heads: usize, value_heads: usize, key_width: usize, value_width: usize },
}

impl State {
    pub fn floats(&self) -> usize {
        match *self {
            Self::Convolution { channels, taps } => channels * (taps - 1),
            Self::Delta { value_heads, key_width, value_width, .. }
            | Self::Scan { value_heads, key_width, value_width, .. } => {
                value_heads * key_width * value_width
            }
        }
    }

    /// The inputs of a row that its replay needs.
    pub fn input_floats(&self) -> usize {
        match *self {
            Self::Convolution { channels, .. } => channels,
            Self::Delta { key_heads, value_heads, key_width, value_width } => {
                2 * key_heads * key_width + value_heads * (value_width + 2)
            }
            Self::Scan { key_heads, value_heads, key_width, value_width } => {
                2 * key_heads * key_width + value_heads * (value_width + 1)
            }
        }
    }
}

impl Network {
    pub fn program(&self, id: ProgramId) -> &Program {
        &self.programs[id.index()]
    }

    pub fn cache(&self, id: CacheId) -> &Cache {
        &self.caches[id.index()]
    }

    pub fn pool(&self, id: PoolId) -> Pool {
        self.pools[id.index()]
    }

    /// The width of the logits.
    pub fn vocabulary(&self) -> usize {
        self.programs.first().and_then(|decoder| decoder.logits).map_or(0, |logits| logits.width)
    }

    /// Whether a step of that program is followed by a pick.
    pub fn picks_after(&self, id: ProgramId) -> bool {
        id == ProgramId::DECODER || self.program(id).logits.is_some()
    }

    /// The rows of the media store that are kept for a draft head: one for each output row.
    pub fn hidden_rows(&self, limits: &Limits) -> usize {
        self.draft_head.map_or(0, |_| limits.output_rows)
    }

    /// Every matrix once, however many ops share it, in order of first use.
    pub fn matrices(&self) -> Vec<&Matrix> {
        let mut seen = HashSet::new();
        let nodes = self.programs.iter().flat_map(|program| &program.nodes);
        nodes.flat_map(|node| node.op.matrices()).filter(|m| seen.insert(m.id())).collect()
    }
}

impl Program {
    pub fn buffer(&self, value: Value) -> Buffer {
        self.buffers[value.buffer.index()]
    }

    /// The most rows that a step can have in `space`.
    pub fn max_rows(&self, space: Space, limits: &Limits) -> usize {
        match space {
            Space::Step => self.step_rows.unwrap_or(limits.step_rows),
            Space::Outputs => limits.output_rows,
            Space::Extra(index) => self.extra_spaces[index],
        }
    }

    /// The most sequences that a step can have. An encoder's each own a row and a scratch page.
    pub fn max_sequences(&self, limits: &Limits) -> usize {
        self.step_rows.map_or(limits.sequences, |rows| rows.div_ceil(crate::PAGE_TOKENS))
    }
}
