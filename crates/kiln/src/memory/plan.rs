//! The plan as users see it.

use super::format_bytes;
use crate::KvCache;
use std::fmt;

/// The most memory that a model will take, and what that buys. Its `Display` is a few lines
/// for people, whose wording may change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The whole process at its peak, on the host and the device together.
    pub total_bytes: u64,
    /// The weights, with those of a draft model.
    pub weight_bytes: u64,
    /// Pages, recurrent slots, snapshots and encoded images.
    pub cache_bytes: u64,
    /// The most tokens in a prompt and its reply.
    pub context_length: usize,
    /// The most sequences that run at once.
    pub sequences: usize,
    /// What one token takes in the pages of all layers.
    pub kv_bytes_per_token: u64,
    pub(crate) activation_bytes: u64,
    pub(crate) cache_tokens: usize,
    pub(crate) slots: usize,
    pub(crate) kv_cache: KvCache,
    pub(crate) wanted_context: usize,
    pub(crate) ceiling: u64,
    pub(crate) ceiling_reason: &'static str,
}

impl MemoryPlan {
    /// Says so, with what would help, if the context had to be shortened to fit.
    pub fn shortfall(&self) -> Option<String> {
        let Self { context_length: context, wanted_context, .. } = self;
        (context < wanted_context).then(|| {
            let compress =
                if self.kv_cache == KvCache::default() { "--kv-cache k8v4 or " } else { "" };
            format!(
                "the context is shortened from {wanted_context} to {context} tokens to fit in \
                 memory; {compress}a larger --max-memory would lengthen it"
            )
        })
    }
}

impl fmt::Display for MemoryPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let host = self.total_bytes - self.weight_bytes - self.cache_bytes - self.activation_bytes;
        let [total, ceiling, weights, cache, activations, host] = [
            self.total_bytes,
            self.ceiling,
            self.weight_bytes,
            self.cache_bytes,
            self.activation_bytes,
            host,
        ]
        .map(format_bytes);
        let Self {
            context_length, sequences, cache_tokens, kv_cache, ceiling_reason, slots, ..
        } = self;
        writeln!(f, "memory: at most {total} of the {ceiling} that {ceiling_reason}")?;
        writeln!(f, "  weights {weights}, cache {cache}, activations {activations}, host {host}")?;
        let plural = if *sequences == 1 { "" } else { "s" };
        write!(f, "  context {context_length} tokens, {sequences} sequence{plural} at a time")?;
        write!(f, ", {cache_tokens} tokens of {kv_cache} cache")?;
        if *slots > 0 {
            write!(f, ", {slots} recurrent states")?;
        }
        Ok(())
    }
}
