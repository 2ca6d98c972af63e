//! Gemma 3: mostly sliding windows, and a norm after each half of a layer as well as before it.

use crate::blocks::attention::{Heads, SelfAttention};
use crate::blocks::decoder::Decoder;
use crate::blocks::layer_types::{FULL, SLIDING, layer_types};
use crate::blocks::mlp::{GatedMlp, activation};
use crate::blocks::norm::StoredGain;
use crate::blocks::rope::RopeSettings;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::Norm;
use kiln_program::{Activation, NetworkBuilder, Value};
use serde_json::json;

pub fn multimodal(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    source.ignore_towers(&["vision_tower", "multi_modal_projector"]);
    text(&language_model(source)?, network)
}

pub fn text(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "vocab_size": 262208, "num_hidden_layers": 26, "query_pre_attn_scalar": 256,
        "sliding_window": 4096, "sliding_window_pattern": 6, "rope_local_base_freq": 10000,
    });
    source.config.only("use_bidirectional_attention", false)?;
    source.config.only("per_layer_config", json!({}))?;
    let mut d = decoder(source, network, defaults)?;
    d.norms.stored = StoredGain::LessOne;
    let pattern = d.config.size("sliding_window_pattern")?;
    let kinds = layer_types(&d.config, SLIDING, |layer| (layer + 1) % pattern == 0)?;
    let [global, local] = [attention(&d, source, FULL)?, attention(&d, source, SLIDING)?];
    sandwiched(d, &kinds, [global, local])
}

/// The layers of Gemma 2 and 3, each with the attention of its kind.
pub fn sandwiched(
    mut d: Decoder,
    kinds: &[&str],
    [global, local]: [SelfAttention; 2],
) -> Result<Outline> {
    let mlp = GatedMlp::new(
        d.config.size("intermediate_size")?,
        activation(&d.config, "hidden_activation")?,
    );

    let mut x = d.embed((d.width() as f32).sqrt())?;
    for layer in d.layers()? {
        let attention = if kinds[layer.index] == FULL { &global } else { &local };
        let (h, module) = (d.norm(x, &layer.at("input_layernorm"))?, layer.at("self_attn"));
        let projected = attention.project(&mut d.p, &module, h)?;
        let h = attention.output(&mut d.p, &module, projected, x.width, None)?;
        x = add_normed(&mut d, x, h, &layer.at("post_attention_layernorm"), 1.0)?;
        let h = d.norm(x, &layer.at("pre_feedforward_layernorm"))?;
        let h = mlp.apply(&mut d.p, h, &layer.at("mlp"), None)?;
        x = add_normed(&mut d, x, h, &layer.at("post_feedforward_layernorm"), 1.0)?;
    }
    let output_rows = d.p.output_rows(x)?;
    d.finish(output_rows)
}

/// The RoPE of one kind of layer.
pub fn rope(config: &Config, kind: &str) -> Result<RopeSettings> {
    let mut section = config.section("rope_parameters")?.section(kind)?;
    if kind == SLIDING {
        section =
            section.with_defaults(json!({"rope_theta": config.positive("rope_local_base_freq")?}));
    } else if config.has("rope_scaling") {
        section = config.section("rope_scaling")?.with_defaults(section.fields().clone().into());
    }
    RopeSettings::from_section(config, section)
}

/// transformers reads `attn_logit_softcapping` but does not apply it, and so neither does this.
fn attention(d: &Decoder, source: &Source, kind: &str) -> Result<SelfAttention> {
    let rope = rope(&d.config, kind)?;
    let plain =
        SelfAttention::rotating(d, &rope, Heads::read(&d.config)?, RopeSettings::whole_span)?;
    Ok(SelfAttention {
        scale: d.config.positive("query_pre_attn_scalar")?.sqrt().recip() as f32,
        pool: d.pool(kind)?,
        visibility: source.media.visibility(),
        ..plain.with_head_norms(d.norms)
    })
}

/// The text model of a multimodal Gemma.
pub fn language_model<'a>(source: &Source<'a>) -> Result<Source<'a>> {
    let mut text = source.language_model()?;
    // Published configs leave the size out, and some conversions have trimmed the table's padding.
    if let Some(&[entries, _]) = text.body.shape("embed_tokens.weight") {
        text.config = text.config.with_defaults(json!({"vocab_size": entries}));
    }
    Ok(text)
}

/// A decoder with what both generations of Gemma have in common.
pub fn decoder<'a>(
    source: &'a Source,
    network: &'a mut NetworkBuilder,
    mut defaults: serde_json::Value,
) -> Result<Decoder<'a>> {
    let common = [
        ("hidden_size", json!(2304)),
        ("intermediate_size", json!(9216)),
        ("num_attention_heads", json!(8)),
        ("num_key_value_heads", json!(4)),
        ("head_dim", json!(256)),
        ("hidden_activation", json!("gelu_pytorch_tanh")),
        ("max_position_embeddings", json!(131072)),
        ("rope_theta", json!(1e6)),
        ("tie_word_embeddings", json!(true)),
    ];
    common.into_iter().for_each(|(key, value)| defaults[key] = value);
    let mut decoder = Decoder::new(source, network, defaults)?;
    if let Some(cap) = soft_cap(&decoder.config, "final_logit_softcapping")? {
        decoder.head_activation = Activation::SoftCap(cap);
    }
    Ok(decoder)
}

pub fn soft_cap(config: &Config, key: &str) -> Result<Option<f32>> {
    config.optional::<f32>(key)?.map(|_| Ok(config.positive(key)? as f32)).transpose()
}

/// `scale * (residual + norm(input))`.
pub fn add_normed(
    d: &mut Decoder,
    residual: Value,
    input: Value,
    norm: &Weights,
    scale: f32,
) -> Result<Value> {
    Ok(d.p.push(Norm { residual: Some(residual), scale, ..d.norms.of(input, norm)? })?)
}
