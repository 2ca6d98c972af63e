//! Mixtral: Mistral with experts in place of the MLP.

use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Layer};
use crate::blocks::experts::Experts;
use crate::blocks::layer_types::SLIDING;
use crate::blocks::mlp::GatedMlp;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::NetworkBuilder;
use kiln_program::op::Combine;
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
        "rope_theta": 1e6, "num_local_experts": 8, "num_experts_per_tok": 2,
    });
    let decoder = Decoder::new(source, network, defaults)?;
    let attention = SelfAttention::read(&decoder)?.in_pool(decoder.pool(SLIDING)?);
    let experts = experts(&decoder.config)?;
    decoder.pre_norm(
        |d, layer, x| attention.apply(&mut d.p, &layer.at("self_attn"), x),
        |d, layer, x| {
            let (p, module) = (&mut d.p, mixture(layer));
            let router = module.matrix("gate", &[experts.count, x.normed.width])?;
            let route = experts.route(p.linear(x.normed, router, None)?);
            let routed = experts.apply_from(p, &module, x.normed, route)?;
            Ok(p.push(Combine { residual: Some(x.residual), ..routed })?)
        },
    )
}

pub fn experts(config: &Config) -> Result<Experts> {
    let mlp = GatedMlp::read(config, "intermediate_size")?;
    Experts::read(config, ["num_local_experts", "num_experts_per_tok"], mlp)
}

/// The module of a layer's router and experts.
pub fn mixture<'a>(layer: &Layer<'a>) -> Weights<'a> {
    layer.weights.at_any("block_sparse_moe", &["mlp"])
}
