//! Gemma 2: Gemma 3's layers, with capped scores in place of head norms, and a window on every other.

use super::gemma3;
use crate::blocks::attention::SelfAttention;
use crate::blocks::layer_types::{SLIDING, layer_types};
use crate::blocks::norm::StoredGain;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::NetworkBuilder;
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let config = source.config.with_defaults(json!({
        "vocab_size": 256000, "num_hidden_layers": 26, "max_position_embeddings": 8192,
        "rope_theta": 10000, "query_pre_attn_scalar": 256, "sliding_window": 4096,
        "attn_logit_softcapping": 50, "final_logit_softcapping": 30,
    }));
    config.only("use_bidirectional_attention", false)?;
    let source = Source { config, ..source.clone() };
    let mut d = gemma3::decoder(&source, network, json!({}))?;
    d.norms.stored = StoredGain::LessOne;
    let global = SelfAttention {
        scale: d.config.positive("query_pre_attn_scalar")?.sqrt().recip() as f32,
        soft_cap: gemma3::soft_cap(&d.config, "attn_logit_softcapping")?,
        ..SelfAttention::read(&d)?
    };
    let local = global.in_pool(d.pool(SLIDING)?);
    let kinds = layer_types(&d.config, SLIDING, |layer| layer % 2 == 1)?;
    gemma3::sandwiched(d, &kinds, [global, local])
}
