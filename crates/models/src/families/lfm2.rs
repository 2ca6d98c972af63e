//! LFM2: a gated short convolution in most layers, and attention in the rest.

use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Stream};
use crate::blocks::layer_types::{FULL, layer_types};
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mlp::GatedMlp;
use crate::blocks::recurrent::ShortConvolution;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::{Activation, Builder, NetworkBuilder, Value};
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 128000, "num_key_value_heads": 8, "rope_theta": 1e6,
        "norm_eps": 1e-5, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1, "block_multiple_of": 256,
        "tie_word_embeddings": source.config.optional("tie_embedding")?.unwrap_or(true),
    });
    let mut decoder = Decoder::new(source, network, defaults)?;
    decoder.norms.eps = decoder.config.positive("norm_eps")? as f32;
    decoder.last_norm = "embedding_norm";
    let config = &decoder.config;
    let listed: Option<Vec<usize>> = config.optional("full_attn_idxs")?;
    let kinds = layer_types(config, "conv", |layer| {
        listed.as_ref().is_none_or(|full| full.contains(&layer))
    })?;
    let attention = SelfAttention {
        head_norms: Some((decoder.norms, ["q_layernorm", "k_layernorm"])),
        output_name: "out_proj",
        ..SelfAttention::read(&decoder)?
    };
    let (taps, bias) = (config.size("conv_L_cache")?, Bias::from_flag(config, "conv_bias")?);
    let convolution = ShortConvolution { taps, bias, activation: Activation::Identity };
    let mlp = GatedMlp {
        names: ["w1", "w3", "w2"],
        ..GatedMlp::new(inner_width(config)?, Activation::Silu)
    };
    decoder.pre_norm_named(
        ["operator_norm", "ffn_norm"],
        |d, layer, x| match kinds[layer.index] {
            FULL => attention.apply(&mut d.p, &layer.at("self_attn"), x),
            _ => gated_convolution(convolution, &mut d.p, &layer.at("conv"), x),
        },
        |d, layer, x| mlp.apply(&mut d.p, x.normed, &layer.at("feed_forward"), Some(x.residual)),
    )
}

/// `out(c * convolve(b * x))`, where one projection gives `b`, `c` and `x`.
fn gated_convolution(
    convolution: ShortConvolution,
    p: &mut Builder,
    module: &Weights,
    x: Stream,
) -> Result<Value> {
    let width = x.normed.width;
    let load = |name, outputs| affine(&module.at(name), &[outputs, width], convolution.bias);
    let all = p.linear(x.normed, load("in_proj", 3 * width)?, None)?;
    let [before, after, input] = [0, 1, 2].map(|part| all.columns(part * width, width));
    let gated = p.multiply(before, input)?;
    let convolved = convolution.apply(p, &module.at("conv"), gated)?;
    let gated = p.multiply(after, convolved)?;
    Ok(p.linear(gated, load("out_proj", width)?, Some(x.residual))?)
}

/// The config gives the width of an ungated MLP with as many weights.
fn inner_width(config: &Config) -> Result<usize> {
    let width = config.size(if config.has("block_ff_dim") {
        "block_ff_dim"
    } else {
        "intermediate_size"
    })?;
    if !config.flag("block_auto_adjust_ff_dim")? {
        return Ok(width);
    }
    let Some(multiplier) = config.optional::<f64>("block_ffn_dim_multiplier")? else {
        return Ok(2 * width / 3);
    };
    let scaled = (multiplier * (2 * width / 3) as f64) as u32;
    Ok((scaled as usize).next_multiple_of(config.size("block_multiple_of")?))
}
