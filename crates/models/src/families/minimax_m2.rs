//! MiniMax-M2: Mixtral with sigmoid routing, and a norm over all heads of the query and of the key.

use super::mixtral;
use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::Decoder;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::NetworkBuilder;
use kiln_program::op::{Combine, Route, Scoring};
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let config = &source.config;
    config.only("scoring_func", "sigmoid")?;
    config.only("use_qk_norm", true)?;
    config.only("qk_norm_type", "per_layer")?;
    config.only("shared_intermediate_size", 0)?;
    let width = config.optional_size("head_dim")?.unwrap_or(128);
    let rotated = config.optional_size("rotary_dim")?.unwrap_or(width);
    let defaults = json!({
        "max_position_embeddings": 196608, "num_key_value_heads": 8, "head_dim": width,
        "rope_theta": 5e6, "partial_rotary_factor": rotated as f64 / width as f64,
        "num_local_experts": 256, "num_experts_per_tok": 8,
    });
    let decoder = Decoder::new(source, network, defaults)?;
    let (attention, experts) =
        (SelfAttention::read_partial(&decoder)?, mixtral::experts(&decoder.config)?);
    decoder.pre_norm(
        |d, layer, x| {
            let module = layer.at("self_attn");
            let [query, key, value] =
                d.p.linears(x.normed, attention.projections(&module, x.normed)?)?;
            let parts =
                [d.norm(query, &module.at("q_norm"))?, d.norm(key, &module.at("k_norm"))?, value];
            let op = attention.attend(&mut d.p, &module, parts)?;
            attention.output(&mut d.p, &module, op, x.normed.width, Some(x.residual))
        },
        |d, layer, x| {
            let (p, module) = (&mut d.p, mixtral::mixture(layer));
            let router = module.matrix("gate", &[experts.count, x.normed.width])?;
            let selection_bias = Some(module.vector("e_score_correction_bias", &[experts.count])?);
            let plain = experts.route(p.linear(x.normed, router, None)?);
            let route = Route { scoring: Scoring::Sigmoid, selection_bias, ..plain };
            let routed = experts.apply_from(p, &module, x.normed, route)?;
            Ok(p.push(Combine { residual: Some(x.residual), ..routed })?)
        },
    )
}
