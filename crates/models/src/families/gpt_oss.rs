//! gpt-oss: attention sinks, a window on every other layer, and experts with a clamped gate.

use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Stream};
use crate::blocks::experts::Experts;
use crate::blocks::layer_types::{SLIDING, layer_types};
use crate::blocks::mlp::GatedMlp;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Result, Weights};
use kiln_program::op::{Affine, Attention, Combine};
use kiln_program::{Activation, Builder, NetworkBuilder, Value};
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 131072, "head_dim": 64, "num_key_value_heads": 8,
        "attention_bias": true, "sliding_window": 128, "rms_norm_eps": 1e-5, "rope_theta": 150000,
        "num_experts_per_tok": 4, "swiglu_alpha": 1.702, "swiglu_limit": 7,
        "rope_parameters": {
            "rope_type": "yarn", "factor": 32, "truncate": false,
            "original_max_position_embeddings": 4096,
        },
    });
    let decoder = Decoder::new(source, network, defaults)?;
    let config = &decoder.config;
    let kinds = layer_types(config, SLIDING, |layer| layer % 2 == 1)?;
    let attention = SelfAttention::read(&decoder)?;
    let gate = Activation::ClampedSwish {
        alpha: config.get("swiglu_alpha")?,
        limit: config.get("swiglu_limit")?,
    };
    let mlp = GatedMlp::new(config.size("intermediate_size")?, gate);
    let experts = Experts::read(config, ["num_local_experts", "num_experts_per_tok"], mlp)?;
    decoder.pre_norm(
        |d, layer, x| {
            let (attention, module) =
                (attention.in_pool(d.pool(kinds[layer.index])?), layer.at("self_attn"));
            let sinks = Some(module.vector("sinks", &[attention.heads.count])?);
            let op = Attention { sinks, ..attention.project(&mut d.p, &module, x.normed)? };
            attention.output(&mut d.p, &module, op, x.normed.width, Some(x.residual))
        },
        |d, layer, x| mixture(&experts, &mut d.p, &layer.at("mlp"), x),
    )
}

fn mixture(experts: &Experts, p: &mut Builder, module: &Weights, x: Stream) -> Result<Value> {
    let router = Affine {
        weight: module.matrix("router", &[experts.count, x.normed.width])?,
        bias: Some(module.vector("router.bias", &[experts.count])?),
    };
    let route = experts.route(p.linear(x.normed, router, None)?);
    let weights = experts.load_interleaved(&module.at("experts"), x.normed.width)?;
    let routed = experts.apply(p, x.normed, route, weights)?;
    Ok(p.push(Combine { residual: Some(x.residual), ..routed })?)
}
