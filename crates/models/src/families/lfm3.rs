//! LFM3: LFM2's convolutions between full and windowed attention with a gate for each head, and a
//! norm after each half of a layer as well as before it.

use super::gemma3::add_normed;
use super::lfm2;
use crate::blocks::attention::{Heads, SelfAttention};
use crate::blocks::decoder::Decoder;
use crate::blocks::layer_types::{FULL, SLIDING, kinds_of_layers};
use crate::blocks::mlp::GatedMlp;
use crate::blocks::rope::RopeSpan;
use crate::source::{Outline, Source};
use kiln_checkpoint::{Result, Weights};
use kiln_program::op::Attention;
use kiln_program::{NetworkBuilder, Value};
use serde_json::json;

const CONVOLUTION: &str = "conv";

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "num_key_value_heads": 4, "head_dim": 128, "conv_L_cache": 7, "sliding_window": 256,
        "use_sandwich_norm": true, "use_attention_gate": true,
        "rope_parameters": {
            SLIDING: {"rope_theta": 10000},
            FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.5},
        },
    });
    let mut d = lfm2::decoder(source, network, defaults)?;
    let by_rule = |layer: usize| match layer % 4 {
        2 => FULL,
        0 if layer > 0 => SLIDING,
        _ => CONVOLUTION,
    };
    let kinds = kinds_of_layers(&d.config, "layer_types", [FULL, SLIDING, CONVOLUTION], by_rule)?;
    let mlp =
        GatedMlp { names: GatedMlp::NUMBERED, ..GatedMlp::read(&d.config, "intermediate_size")? };
    let sandwiched = d.config.flag("use_sandwich_norm")?;
    let add = |d: &mut Decoder, x, branch, norm: &Weights| match sandwiched {
        true => add_normed(d, x, branch, norm, 1.0),
        false => Ok(d.p.add(x, branch)?),
    };

    let mut x = d.embed(1.0)?;
    for layer in d.layers()? {
        let h = d.norm(x, &layer.at("operator_norm"))?;
        let h = match kinds[layer.index] {
            CONVOLUTION => lfm2::gated_convolution(&mut d, &layer.at("conv"), h, None)?,
            kind => attend(&mut d, kind, &layer.at("self_attn"), h)?,
        };
        x = add(&mut d, x, h, &layer.at("post_operator_norm"))?;
        let h = d.norm(x, &layer.at("ffn_norm"))?;
        let h = mlp.apply(&mut d.p, h, &layer.at("feed_forward"), None)?;
        x = add(&mut d, x, h, &layer.at("post_ffn_norm"))?;
    }
    let output_rows = d.p.output_rows(x)?;
    d.finish(output_rows)
}

fn attend(d: &mut Decoder, kind: &str, module: &Weights, input: Value) -> Result<Value> {
    // In transformers `partial_rotary_factor` counts only with the proportional type.
    let whole = |_: &_, width| Ok(RopeSpan::first(width));
    let plain = SelfAttention::rotating(d, &d.rope_of(kind)?, Heads::read(&d.config)?, whole)?;
    let attention = plain.with_head_norms(d.norms).in_pool(d.pool(kind)?);
    let op = if d.config.flag("use_attention_gate")? {
        let (op, gate) = attention.project_gated(&mut d.p, module, input, attention.heads.count)?;
        Attention { gate: Some(gate), ..op }
    } else {
        attention.project(&mut d.p, module, input)?
    };
    attention.output(&mut d.p, module, op, input.width, None)
}
