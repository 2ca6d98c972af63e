//! Qwen3-Next and Qwen3.5: Gated DeltaNet in most layers, and gated attention in the rest.

use super::qwen::Mixture;
use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::{Decoder, Layer, Stream};
use crate::blocks::layer_types::{FULL, layer_types};
use crate::blocks::mlp::GatedMlp;
use crate::blocks::norm::StoredGain;
use crate::blocks::recurrent::{DeltaInputs, GatedDeltaNet, ShortConvolution};
use crate::drafters::mtp::HeadGains;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::{NetworkBuilder, Value};
use serde_json::json;

pub fn qwen3_next(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    with_experts(decoder(source, network)?, DeltaInputs::ByKeyHead)
}

pub fn dense(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let source = language_model(source)?;
    let decoder = decoder(&source, network)?;
    let mlp = GatedMlp::read(&decoder.config, "intermediate_size")?;
    hybrid(decoder, DeltaInputs::Apart, |d, layer, x| {
        mlp.apply(&mut d.p, x.normed, &layer.at("mlp"), Some(x.residual))
    })
}

pub fn mixture(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let source = language_model(source)?;
    source.config.only("norm_topk_prob", true)?;
    with_experts(decoder(&source, network)?, DeltaInputs::Apart)
}

fn language_model<'a>(source: &Source<'a>) -> Result<Source<'a>> {
    source.ignore_towers(&["visual", "vision_tower"]);
    source.language_model()
}

fn decoder<'a>(source: &'a Source, network: &'a mut NetworkBuilder) -> Result<Decoder<'a>> {
    let defaults = json!({
        "max_position_embeddings": 32768, "head_dim": 256, "partial_rotary_factor": 0.25,
        "full_attention_interval": 4, "norm_topk_prob": true, "linear_conv_kernel_dim": 4,
        "linear_num_key_heads": 16, "linear_num_value_heads": 32,
        "linear_key_head_dim": 128, "linear_value_head_dim": 128,
    });
    source.config.only("attn_output_gate", true)?;
    let gate_is = |name: &str| source.config.only("output_gate_type", name);
    gate_is("swish").or_else(|_| gate_is("silu"))?;
    // The layers that draft several tokens at once.
    for prefix in
        [&source.root, &source.root.at("model"), &source.root.at("language_model"), &source.body]
    {
        prefix.ignore("mtp");
    }
    let mut decoder = Decoder::new(source, network, defaults)?;
    decoder.ignore_draft_layers()?;
    decoder.mtp = Some(HeadGains::EitherWay);
    // mlx-lm adds the 1 to the norms when it turns the convolutions, and records neither.
    let mut convolutions =
        decoder.layers()?.into_iter().map(|layer| layer.at("linear_attn.conv1d"));
    decoder.norms.stored = match convolutions.find(|module| module.has("")) {
        Some(module) if ShortConvolution::has_taps_last(&module) => {
            StoredGain::LessOneUntilConverted
        }
        None if !source.root.is_random() => StoredGain::LessOne,
        _ => StoredGain::AsIs,
    };
    Ok(decoder)
}

fn with_experts(decoder: Decoder, inputs: DeltaInputs) -> Result<Outline> {
    let shared = GatedMlp::read(&decoder.config, "shared_expert_intermediate_size")?;
    let mixture = Mixture::read(&decoder.config, "num_experts", Some(shared))?;
    hybrid(decoder, inputs, |d, layer, x| mixture.apply(d, layer, x))
}

fn hybrid<'a>(
    mut decoder: Decoder<'a>,
    inputs: DeltaInputs,
    feed_forward: impl Fn(&mut Decoder<'a>, &Layer, Stream) -> Result<Value>,
) -> Result<Outline> {
    if inputs == DeltaInputs::Apart {
        decoder.rope = decoder.rope.with_axes([11, 11, 10]);
    }
    let interval = decoder.config.size("full_attention_interval")?;
    let kinds =
        layer_types(&decoder.config, "linear_attention", |layer| (layer + 1) % interval == 0)?;
    let attention = SelfAttention::read_partial(&decoder)?;
    let delta_net = GatedDeltaNet::read(&decoder.config, inputs, decoder.norms.eps)?;
    let mix = |d: &mut Decoder<'a>, layer: &Layer, x: Stream| match kinds.get(layer.index).copied()
    {
        Some(FULL) | None => {
            let attention = attention.clone().with_head_norms(d.norms);
            let (p, module) = (&mut d.p, layer.at("self_attn"));
            let gated = attention.project_with_output_gate(p, &module, x.normed)?;
            attention.output(p, &module, gated, x.normed.width, Some(x.residual))
        }
        _ => delta_net.apply(&mut d.p, &layer.at("linear_attn"), x),
    };
    decoder.pre_norm(mix, feed_forward)
}
