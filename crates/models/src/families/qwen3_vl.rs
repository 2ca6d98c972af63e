//! The decoder of Qwen3-VL: Qwen3 or Qwen3-MoE, with M-RoPE.

use super::llama;
use super::qwen::Mixture;
use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::Decoder;
use crate::blocks::layer_types::FULL;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::NetworkBuilder;
use serde_json::json;

pub fn dense(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let source = language_model(source)?;
    let (decoder, attention) = decoder(&source, network, json!({"head_dim": 128}))?;
    let kinds = vec![FULL; decoder.layers()?.len()];
    llama::dense(decoder, &attention, &kinds)
}

pub fn mixture(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let source = language_model(source)?;
    source.config.only("norm_topk_prob", true)?;
    let defaults = json!({"norm_topk_prob": true, "num_experts_per_tok": 4});
    let (decoder, attention) = decoder(&source, network, defaults)?;
    let mixture = Mixture::read_renamed(&decoder.config)?;
    decoder.pre_norm(
        |d, layer, x| attention.apply(&mut d.p, &layer.at("self_attn"), x),
        |d, layer, x| mixture.apply(d, layer, x),
    )
}

fn language_model<'a>(source: &Source<'a>) -> Result<Source<'a>> {
    source.ignore_towers(&["visual", "vision_tower"]);
    let mut text = source.language_model()?;
    let defaults = json!({"max_position_embeddings": 128000, "rope_theta": 500000});
    text.config = text.config.with_defaults(defaults);
    Ok(text)
}

fn decoder<'a>(
    source: &'a Source,
    network: &'a mut NetworkBuilder,
    defaults: serde_json::Value,
) -> Result<(Decoder<'a>, SelfAttention)> {
    let mut decoder = Decoder::new(source, network, defaults)?;
    decoder.rope = decoder.rope.with_axes([24, 20, 20]);
    let attention = SelfAttention::read(&decoder)?.with_head_norms(decoder.norms);
    Ok((decoder, attention))
}
