//! Llama, and Mistral, which is Llama with a sliding window.

use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::Decoder;
use crate::blocks::layer_types::{SLIDING, layer_types};
use crate::blocks::linear::Bias;
use crate::blocks::mlp::GatedMlp;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::NetworkBuilder;
use serde_json::json;

pub fn llama(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let decoder = Decoder::new(source, network, json!({"max_position_embeddings": 2048}))?;
    let attention = SelfAttention::read(&decoder)?;
    let kinds = layer_types(&decoder.config, SLIDING, |_| true)?;
    dense(decoder, &attention, &kinds)
}

pub fn mistral(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096,
    });
    let decoder = Decoder::new(source, network, defaults)?;
    let attention = SelfAttention::read(&decoder)?;
    let kinds = layer_types(&decoder.config, SLIDING, |_| false)?;
    dense(decoder, &attention, &kinds)
}

/// Llama's layers, each with that attention over the pages that its kind calls for.
pub fn dense(decoder: Decoder, attention: &SelfAttention, kinds: &[&str]) -> Result<Outline> {
    let bias = Bias::from_flag(&decoder.config, "mlp_bias")?;
    let mlp = GatedMlp { bias, ..GatedMlp::read(&decoder.config, "intermediate_size")? };
    decoder.pre_norm(
        |d, layer, x| {
            let attention = attention.in_pool(d.pool(kinds[layer.index])?);
            attention.apply(&mut d.p, &layer.at("self_attn"), x)
        },
        |d, layer, x| mlp.apply(&mut d.p, x.normed, &layer.at("mlp"), Some(x.residual)),
    )
}
