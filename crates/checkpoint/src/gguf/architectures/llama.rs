//! Llama, and the families that the converter treats as it does Llama.

use super::{Conversion, Renaming, dense};
use crate::Result;
use crate::tensors::Prepared;
use serde_json::json;

pub fn llama(c: &mut Conversion) -> Result<&'static [Renaming]> {
    if c.optional::<usize>("expert_count")?.is_some_and(|count| count > 0) {
        c.fields.only("general.architecture", "llama")?;
        c.set(json!({"model_type": "mixtral"}));
        set_mixtral_experts(c)?;
    }
    dense(c)?;
    c.set(json!({
        "attention_bias": c.tensors.has_any("attn_q.bias"),
        "mlp_bias": c.tensors.has_any("ffn_up.bias"),
    }));
    // The converter interleaves the halves of each head, for a RoPE that turns neighbours.
    let width = c.known("head_dim")?;
    let order: Vec<_> = (0..width).step_by(2).chain((1..width).step_by(2)).collect();
    for module in
        c.prefixes().flat_map(|layer| ["attn_q", "attn_k"].map(|name| format!("{layer}{name}")))
    {
        c.tensors.change(&format!("{module}.weight"), |weight| {
            let matrix = weight.matrix.shuffle_rows(width, order.clone())?;
            Ok(Prepared { shape: weight.shape.clone(), matrix })
        })?;
        c.tensors.change(&format!("{module}.bias"), |bias| {
            let numbers = bias.numbers()?;
            let heads = numbers.chunks_exact(width);
            bias.with_numbers(
                heads.flat_map(|head| order.iter().map(|&place| head[place])).collect(),
            )
        })?;
    }
    // All that is left of Llama 3's scaling is a divisor for each frequency, which LongRoPE has too.
    if let Some(divisors) = c.tensors.take_numbers("rope_freqs.weight")? {
        c.fields.only(&c.key("rope.scaling.factor"), 1)?;
        c.set(json!({"rope_scaling": {
            "rope_type": "longrope", "short_factor": divisors, "attention_factor": 1,
        }}));
    }
    Ok(&[])
}

fn set_mixtral_experts(c: &mut Conversion) -> Result<()> {
    c.set(json!({
        "num_local_experts": c.size("expert_count")?,
        "num_experts_per_tok": c.size("expert_used_count")?,
    }));
    Ok(())
}

pub fn granite(c: &mut Conversion) -> Result<&'static [Renaming]> {
    // The converter's word for heads that are not rotated.
    c.fields.only(&c.key("rope.scaling.finetuned"), true)?;
    set_granite_multipliers(c)?;
    llama(c)
}

pub fn set_granite_multipliers(c: &mut Conversion) -> Result<()> {
    c.set(json!({
        "attention_multiplier": c.optional::<f64>("attention.scale")?,
        "embedding_multiplier": c.optional::<f64>("embedding_scale")?,
        "residual_multiplier": c.optional::<f64>("residual_scale")?,
        "logits_scaling": c.optional::<f64>("logit_scale")?,
    }));
    Ok(())
}

pub fn ministral3(c: &mut Conversion) -> Result<&'static [Renaming]> {
    let names = llama(c)?;
    c.set_yarn_strength(1.0)?;
    c.config["rope_scaling"]["llama_4_scaling_beta"] =
        c.optional::<f64>("attention.temperature_scale")?.into();
    Ok(names)
}

pub fn minimax_m2(c: &mut Conversion) -> Result<&'static [Renaming]> {
    dense(c)?;
    set_mixtral_experts(c)?;
    Ok(&[("exp_probs_b.bias", "mlp.e_score_correction_bias")])
}
