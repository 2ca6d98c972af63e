//! LFM2: a gated short convolution in most layers, and attention in the rest.

use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Layer, Stream};
use crate::blocks::layer_types::{FULL, layer_types};
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mlp::GatedMlp;
use crate::blocks::recurrent::ShortConvolution;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::{Activation, NetworkBuilder, Value};
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "num_key_value_heads": 8, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1, "block_multiple_of": 256,
    });
    let decoder = decoder(source, network, defaults)?;
    let mlp = GatedMlp {
        names: GatedMlp::NUMBERED,
        ..GatedMlp::new(inner_width(&decoder.config)?, Activation::Silu)
    };
    hybrid(decoder, |d, layer, x| {
        mlp.apply(&mut d.p, x.normed, &layer.at("feed_forward"), Some(x.residual))
    })
}

/// A decoder with what all of Liquid's families have in common.
pub fn decoder<'a>(
    source: &'a Source,
    network: &'a mut NetworkBuilder,
    mut defaults: serde_json::Value,
) -> Result<Decoder<'a>> {
    defaults["max_position_embeddings"] = 128000.into();
    defaults["rope_theta"] = 1e6.into();
    defaults["norm_eps"] = 1e-5.into();
    defaults["tie_word_embeddings"] =
        source.config.optional("tie_embedding")?.unwrap_or(true).into();
    let mut decoder = Decoder::new(source, network, defaults)?;
    decoder.norms.eps = decoder.config.positive("norm_eps")? as f32;
    decoder.last_norm = "embedding_norm";
    Ok(decoder)
}

pub fn hybrid<'a>(
    decoder: Decoder<'a>,
    feed_forward: impl Fn(&mut Decoder<'a>, &Layer, Stream) -> Result<Value>,
) -> Result<Outline> {
    let listed: Option<Vec<usize>> = decoder.config.optional("full_attn_idxs")?;
    let kinds = layer_types(&decoder.config, "conv", |layer| {
        listed.as_ref().is_none_or(|full| full.contains(&layer))
    })?;
    let attention = SelfAttention {
        head_norms: Some((decoder.norms, ["q_layernorm", "k_layernorm"])),
        output_name: "out_proj",
        ..SelfAttention::read(&decoder)?
    };
    let mix = |d: &mut Decoder<'a>, layer: &Layer, x: Stream| match kinds[layer.index] {
        FULL => attention.apply(&mut d.p, &layer.at("self_attn"), x),
        _ => gated_convolution(d, &layer.at("conv"), x.normed, Some(x.residual)),
    };
    decoder.pre_norm_named(["operator_norm", "ffn_norm"], mix, feed_forward)
}

/// `out(c * convolve(b * x))`, where one projection gives `b`, `c` and `x`.
pub fn gated_convolution(
    d: &mut Decoder,
    module: &Weights,
    normed: Value,
    residual: Option<Value>,
) -> Result<Value> {
    let (taps, bias) = (d.config.size("conv_L_cache")?, Bias::from_flag(&d.config, "conv_bias")?);
    let convolution = ShortConvolution { taps, bias, activation: Activation::Identity };
    let (p, width) = (&mut d.p, normed.width);
    let load = |name, outputs| affine(&module.at(name), &[outputs, width], convolution.bias);
    let all = p.linear(normed, load("in_proj", 3 * width)?, None)?;
    let [before, after, input] = [0, 1, 2].map(|part| all.columns(part * width, width));
    let gated = p.multiply(before, input)?;
    let convolved = convolution.apply(p, &module.at("conv"), gated)?;
    let gated = p.multiply(after, convolved)?;
    Ok(p.linear(gated, load("out_proj", width)?, residual)?)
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
