//! Several residual streams, which lie side by side in a row, and the hashed embeddings that Qwen4
//! adds to them.

use crate::{Matrix, Value};
use std::sync::Arc;

/// The sum over the streams of `weights * input`.
#[derive(Clone, Debug)]
pub struct MergeStreams {
    pub input: Value,
    /// As wide as `input`.
    pub weights: Value,
    pub streams: usize,
}

/// For each stream, `residual + scale * sigmoid(gates[stream]) * input`.
#[derive(Clone, Debug)]
pub struct SpreadStreams {
    pub input: Value,
    pub streams: usize,
    pub gates: Option<Value>,
    pub scale: f32,
    pub residual: Option<Value>,
}

/// For each head, the row of `table` that a hash of the latest tokens names. Equal shares of the
/// heads hash the last 2 tokens, the last 3, and so on.
#[derive(Clone, Debug)]
pub struct EmbedNgrams {
    /// The heads' entries, one after another.
    pub table: Matrix,
    /// The row's token and those before it, each less `separator`.
    pub tokens: Value,
    /// Once this token is met before the row's own, it stands for all earlier ones too.
    pub separator: u32,
    /// One for each of `tokens`.
    pub multipliers: Arc<[u64]>,
    /// The number of each head's entries.
    pub sizes: Arc<[u32]>,
}

impl EmbedNgrams {
    /// The heads that hash equally many tokens.
    pub fn heads_alike(&self) -> usize {
        self.sizes.len() / (self.tokens.width - 1)
    }

    /// A head's row of the table, for a row of `tokens`.
    pub fn entry(&self, head: usize, tokens: &[f32]) -> usize {
        let (mut hash, mut separated) = (0, false);
        for (back, &token) in tokens[..head / self.heads_alike() + 2].iter().enumerate() {
            separated |= back > 0 && token == 0.0;
            let id = self.separator.wrapping_add_signed(if separated { 0 } else { token as i32 });
            hash ^= u64::from(id).wrapping_mul(self.multipliers[back]);
        }
        let before: u32 = self.sizes[..head].iter().sum();
        before as usize + (hash % u64::from(self.sizes[head])) as usize
    }
}
