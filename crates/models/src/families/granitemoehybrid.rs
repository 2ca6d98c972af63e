//! Granite 4: Granite's multipliers, Mamba-2 in most layers, and perhaps experts beside the MLP.

use super::granite;
use crate::blocks::decoder::{Decoder, Layer};
use crate::blocks::experts::{Experts, Shared};
use crate::blocks::layer_types::{FULL, kinds_of_layers};
use crate::blocks::linear::unfuse;
use crate::blocks::mamba::{Mamba, MambaKeys};
use crate::blocks::mlp::GatedMlp;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Result, Weights};
use kiln_program::NetworkBuilder;
use kiln_program::op::{Affine, Combine};
use serde_json::json;

const MAMBA: MambaKeys = MambaKeys {
    heads: "mamba_n_heads",
    groups: "mamba_n_groups",
    state_width: "mamba_d_state",
    taps: "mamba_d_conv",
    convolution_bias: "mamba_conv_bias",
    bias: "mamba_proj_bias",
    activation: "hidden_act",
};

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "num_local_experts": 8, "num_experts_per_tok": 2, "shared_intermediate_size": 1024,
        "mamba_n_heads": 128, "mamba_n_groups": 1, "mamba_d_state": 256, "mamba_d_conv": 4,
        "mamba_expand": 2, "mamba_conv_bias": true,
    });
    let (decoder, mut attention) = granite::scaled(source, network, defaults)?;
    let (config, width) = (&decoder.config, decoder.width());
    if config.optional::<String>("position_embedding_type")?.is_none_or(|kind| kind != "rope") {
        attention = attention.without_positions();
    }
    let (inner, heads) = (config.size("mamba_expand")? * width, config.size(MAMBA.heads)?);
    if !inner.is_multiple_of(heads) {
        return Err(config.error(MAMBA.heads, "must divide mamba_expand times hidden_size"));
    }
    let mamba = Mamba::read(config, &MAMBA, inner / heads, config.get("rms_norm_eps")?)?;
    let names = ["mamba", "linear_attention", "attention", FULL];
    let kinds = kinds_of_layers(config, "layer_types", names, |_| "mamba")?;
    let mlp = GatedMlp::read(config, "shared_intermediate_size")?;
    let experts =
        config.optional_size("num_local_experts")?.map(|_| super::mixtral::experts(config));
    let experts = experts.transpose()?;
    decoder.pre_norm(
        |d, layer, x| match kinds[layer.index] {
            "attention" | FULL => attention.apply(&mut d.p, &layer.at("self_attn"), x),
            _ => mamba.apply(&mut d.p, &layer.at("mamba"), x),
        },
        |Decoder { p, .. }, layer, x| {
            let Some(experts) = &experts else {
                return mlp.run(p, x.normed, dense_weights(mlp, layer, width)?, Some(x.residual));
            };
            let module = layer.at("block_sparse_moe");
            let router = module.at_any("router.layer", &["router"]);
            let logits = p.linear(x.normed, router.matrix("", &[experts.count, width])?, None)?;
            let own = layer.at("shared_mlp");
            let weights = match own.has("gate_proj") {
                true => mlp.load(&own, width)?,
                false => fused(&own, &[], mlp.inner, width)?,
            };
            let shared = Some(Shared { mlp, weights, gate: None });
            let weights = expert_weights(experts, &module, width)?;
            let routed =
                experts.apply_beside(p, x.normed, experts.route(logits), weights, shared)?;
            Ok(p.push(Combine { residual: Some(x.residual), ..routed })?)
        },
    )
}

/// The gate, up and down weights of an MLP whose first two are one tensor, or of a `stack` of them.
fn fused(module: &Weights, stack: &[usize], inner: usize, width: usize) -> Result<[Affine; 3]> {
    let load = |name, shape: [usize; 2]| module.matrix(name, &[stack, &shape].concat());
    let [gate, up] = unfuse(&load("input_linear", [2 * inner, width])?.into(), [inner; 2])?;
    Ok([gate, up, load("output_linear", [width, inner])?.into()])
}

/// MLX's layout takes the MLP apart where it has no experts beside it.
fn dense_weights(mlp: GatedMlp, layer: &Layer, width: usize) -> Result<[Affine; 3]> {
    if !layer.weights.has("shared_mlp") {
        return mlp.load(&layer.at("mlp"), width);
    }
    let parts = fused(&layer.at("shared_mlp").as_stored(), &[], mlp.inner, width)?;
    for (name, Affine { weight, .. }) in GatedMlp::NAMES.iter().zip(&parts) {
        layer.at("mlp").define_matrix(name, &[weight.rows(), weight.columns()], weight);
    }
    Ok(parts)
}

fn expert_weights(experts: &Experts, module: &Weights, width: usize) -> Result<[Affine; 3]> {
    if !module.has("input_linear") {
        return experts.load(&module.at("experts"), &module.at("switch_mlp"), width);
    }
    let parts = fused(&module.as_stored(), &[experts.count], experts.mlp.inner, width)?;
    experts.define(&module.at("switch_mlp"), &parts, width);
    Ok(parts)
}
