//! Laguna: full and windowed layers with their own head counts, a softplus gate on each head, and
//! sigmoid-routed experts beside a shared one.

use crate::blocks::attention::{Heads, SelfAttention};
use crate::blocks::decoder::{Decoder, Layer, Stream};
use crate::blocks::experts::Experts;
use crate::blocks::layer_types::{FULL, SLIDING, kinds_of_layers, layer_types};
use crate::blocks::linear::affine;
use crate::blocks::mlp::GatedMlp;
use crate::blocks::rope::RopeSettings;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Result};
use kiln_program::op::{Combine, Elementwise, Operand, Projection, Route, Scoring};
use kiln_program::{Activation, NetworkBuilder, Value};
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "head_dim": 128,
        "sliding_window": 512, "num_experts": 256, "num_experts_per_tok": 8,
        "moe_routed_scaling_factor": 1, "moe_router_logit_softcapping": 0,
        "rope_parameters": {FULL: {"rope_theta": 500000, "partial_rotary_factor": 0.5}},
    });
    let decoder = Decoder::new(source, network, defaults)?;
    let config = &decoder.config;
    config.only("moe_apply_router_weight_on_input", false)?;
    config.only("moe_router_score_func", "sigmoid")?;
    config.only("norm_topk_prob", true)?;
    let kinds = layer_types(config, SLIDING, |_| true)?;
    let by_rule = |layer| if layer == 0 { "dense" } else { "sparse" };
    let mlp_kinds = kinds_of_layers(config, "mlp_layer_types", ["dense", "sparse"], by_rule)?;
    let dense = GatedMlp::read(config, "intermediate_size")?;
    decoder.pre_norm(
        |d, layer, x| attend(d, kinds[layer.index], layer, x),
        |d, layer, x| match mlp_kinds[layer.index] {
            "dense" => dense.apply(&mut d.p, x.normed, &layer.at("mlp"), Some(x.residual)),
            _ => mixture(d, layer, x),
        },
    )
}

fn heads(config: &Config, layer: usize) -> Result<Heads> {
    const KEY: &str = "num_attention_heads_per_layer";
    let usual = Heads::read(config)?;
    let Some(counts) = config.optional::<Vec<usize>>(KEY)? else { return Ok(usual) };
    let fits =
        |count: &&usize| (1..=1 << 16).contains(*count) && count.is_multiple_of(usual.cached);
    let problem = "must give each layer a multiple of num_key_value_heads";
    Ok(Heads {
        count: *counts.get(layer).filter(fits).ok_or_else(|| config.error(KEY, problem))?,
        ..usual
    })
}

fn attend(d: &mut Decoder, kind: &str, layer: &Layer, x: Stream) -> Result<Value> {
    let (heads, module) = (heads(&d.config, layer.index)?, layer.at("self_attn"));
    let plain = SelfAttention::rotating(d, &d.rope_of(kind)?, heads, RopeSettings::partial_span)?;
    let attention = plain.with_head_norms(d.norms).in_pool(d.pool(kind)?);
    let per_head = d.config.only("gating", true).or(d.config.only("gating", "per-head")).is_ok();
    let gates = if per_head { heads.count } else { heads.query_width() };
    let (op, gate) = attention.project_gated(&mut d.p, &module, x.normed, gates)?;
    let product = Elementwise::new(gate, Operand::Multiply(d.p.push(op)?));
    let gated = d.p.push(Elementwise { activation: Activation::Softplus, ..product })?;
    let output =
        affine(&module.at("o_proj"), &[x.normed.width, gated.width], attention.output_bias)?;
    Ok(d.p.linear(gated, output, Some(x.residual))?)
}

fn mixture(d: &mut Decoder, layer: &Layer, x: Stream) -> Result<Value> {
    let (p, config, module) = (&mut d.p, &d.config, layer.at("mlp"));
    let mlp = GatedMlp::read(config, "moe_intermediate_size")?;
    let experts = Experts::read(config, ["num_experts", "num_experts_per_tok"], mlp)?;
    let router =
        module.at_any("gate.proj", &["gate"]).matrix("", &[experts.count, x.normed.width])?;
    let cap: f32 = config.get("moe_router_logit_softcapping")?;
    let activation = if cap > 0.0 { Activation::SoftCap(cap) } else { Activation::Identity };
    let bias = module.at_any("gate.e_score_correction_bias", &["experts.e_score_correction_bias"]);
    let route = Route {
        scoring: Scoring::Sigmoid,
        selection_bias: Some(bias.vector("", &[experts.count])?),
        scale: config.get("moe_routed_scaling_factor")?,
        ..experts.route(p.linear(x.normed, Projection { activation, ..router.into() }, None)?)
    };
    let shared = GatedMlp::read(config, "shared_expert_intermediate_size")?;
    let shared =
        shared.apply(p, x.normed, &module.at_any("shared_expert", &["shared_experts"]), None)?;
    let routed = experts.apply_from(p, &module, x.normed, route)?;
    Ok(p.push(Combine { shared: Some(shared), residual: Some(x.residual), ..routed })?)
}
