//! The plan as users see it.

use crate::KvCache;
use kiln_runtime::{Breakdown, Ceiling, Limit, format_bytes};
use std::fmt;

/// The most memory that a model will take, and what that buys. Its `Display` is a few lines
/// for people, whose wording may change.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryPlan {
    /// The whole process at its peak, on the host and the device together.
    pub total_bytes: u64,
    /// The part of that which is this model's, and is free again once it is unloaded.
    pub model_bytes: u64,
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
    pub(crate) kv_cache: KvCache,
    pub(crate) breakdown: Breakdown,
}

#[doc(hidden)]
impl From<&kiln_runtime::Plan> for MemoryPlan {
    fn from(&kiln_runtime::Plan { breakdown, limits, .. }: &kiln_runtime::Plan) -> Self {
        let model_bytes = breakdown.footprint.bytes;
        Self {
            total_bytes: breakdown.process_bytes + breakdown.beside_bytes + model_bytes,
            model_bytes,
            weight_bytes: breakdown.weight_bytes,
            cache_bytes: breakdown.cache_bytes,
            context_length: limits.context,
            sequences: breakdown.sequences,
            kv_bytes_per_token: breakdown.kv_bytes_per_token,
            kv_cache: KvCache(limits.kv_format),
            breakdown,
        }
    }
}

impl MemoryPlan {
    /// Says so, with what would help, if the context had to be shortened to fit.
    pub fn shortfall(&self) -> Option<String> {
        let (context, wanted_context) = (self.context_length, self.breakdown.wanted_context);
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
        let Breakdown { activation_bytes, beside_bytes, cache_tokens, slots, .. } = &self.breakdown;
        let Self {
            total_bytes,
            weight_bytes,
            cache_bytes,
            context_length,
            sequences,
            kv_cache,
            ..
        } = self;
        let host = total_bytes - weight_bytes - cache_bytes - activation_bytes - beside_bytes;
        let [total, weights, cache, activations, host] =
            [*total_bytes, *weight_bytes, *cache_bytes, *activation_bytes, host].map(format_bytes);
        writeln!(f, "memory: at most {total} of {}", describe_ceiling(self.breakdown.ceiling))?;
        write!(f, "  weights {weights}, cache {cache}, activations {activations}, host {host}")?;
        if *beside_bytes > 0 {
            write!(f, ", other models {}", format_bytes(*beside_bytes))?;
        }
        writeln!(f)?;
        let plural = if *sequences == 1 { "" } else { "s" };
        write!(f, "  context {context_length} tokens, {sequences} sequence{plural} at a time")?;
        if self.breakdown.long_sequences < *sequences {
            write!(f, " ({} beyond the sliding window)", self.breakdown.long_sequences)?;
        }
        write!(f, ", {cache_tokens} tokens of {kv_cache} cache")?;
        if *slots > 0 {
            write!(f, ", {slots} recurrent states")?;
        }
        Ok(())
    }
}

/// A ceiling and what sets it, as in "the 8.0 GB that this machine has available".
pub fn describe_ceiling(Ceiling { bytes, limit }: Ceiling) -> String {
    let reason = match limit {
        Limit::Chosen => "--max-memory allows",
        Limit::Cgroup => "the cgroup's limit leaves",
        Limit::WorkingSet => "Metal recommends for this Mac's GPU",
        Limit::Available => "this machine has available",
        Limit::Device => "the GPU has free",
        Limit::AddressSpace => "can be addressed",
    };
    format!("the {} that {reason}", format_bytes(bytes))
}
