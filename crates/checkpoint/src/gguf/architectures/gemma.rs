//! Gemma 2, 3 and 4.

use super::{Conversion, Renaming, split_attention};
use crate::Result;
use serde_json::{Value, json};

const GEMMA: &[Renaming] = &[
    ("ffn_norm", "pre_feedforward_layernorm"),
    ("post_ffw_norm", "post_feedforward_layernorm"),
    ("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
    ("post_ffw_norm_1", "post_feedforward_layernorm_1"),
    ("post_ffw_norm_2", "post_feedforward_layernorm_2"),
    ("layer_output_scale.weight", "layer_scalar"),
    ("inp_gate", "per_layer_input_gate"),
    ("proj", "per_layer_projection"),
    ("post_norm", "post_per_layer_input_norm"),
    ("ffn_gate_inp.scale", "router.scale"),
    ("ffn_gate_inp", "router.proj"),
    ("ffn_down_exps.scale", "router.per_expert_scale"),
    ("ffn_gate_exps", "experts.switch_glu.gate_proj"),
    ("ffn_up_exps", "experts.switch_glu.up_proj"),
    ("ffn_down_exps", "experts.switch_glu.down_proj"),
];

/// Sets what all generations have, and returns whether each layer has a window.
fn gemma(c: &mut Conversion, usual_period: usize) -> Result<Vec<bool>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    split_attention(c, 1)?;
    let window = c.optional::<usize>("attention.sliding_window")?.filter(|&window| window > 0);
    let sliding: Vec<bool> = match c.get::<Vec<bool>>(PATTERN) {
        Ok(listed) => listed,
        Err(_) => {
            let period = c.optional::<usize>(PATTERN)?.unwrap_or(usual_period);
            (1..=c.layers).map(|layer| window.is_some() && !layer.is_multiple_of(period)).collect()
        }
    };
    let kind = |&sliding: &bool| if sliding { "sliding_attention" } else { "full_attention" };
    c.set(json!({
        "sliding_window": window,
        "layer_types": Value::from_iter(sliding.iter().map(kind)),
        "final_logit_softcapping": c.optional::<f64>("final_logit_softcapping")?.filter(|&cap| cap > 0.0),
    }));
    Ok(sliding)
}

pub fn gemma2(c: &mut Conversion) -> Result<&'static [Renaming]> {
    gemma(c, 2)?;
    c.set(json!({"attn_logit_softcapping": c.get::<f64>("attn_logit_softcapping")?}));
    before_gemma4(c, 46)
}

pub fn gemma3(c: &mut Conversion) -> Result<&'static [Renaming]> {
    gemma(c, 6)?;
    c.set(json!({"rope_local_base_freq": c.optional("rope.freq_base_swa")?.unwrap_or(10_000.0)}));
    before_gemma4(c, 62)
}

/// No key holds the scale of the scores. Only the 27B models do not take their heads' width.
fn before_gemma4(c: &mut Conversion, layers_of_27b: usize) -> Result<&'static [Renaming]> {
    c.tensors.map_numbers(|name| name.ends_with("norm.weight"), |gain| gain - 1.0)?;
    let scalar = match c.layers == layers_of_27b {
        true => c.known("hidden_size")? / c.known("num_attention_heads")?,
        false => c.known("head_dim")?,
    };
    c.set(json!({"query_pre_attn_scalar": scalar}));
    Ok(GEMMA)
}

pub fn gemma4(c: &mut Conversion) -> Result<&'static [Renaming]> {
    let sliding = gemma(c, 6)?;
    let key_heads = c.by_layer("attention.head_count_kv")?;
    let key_heads = |of_sliding: bool| {
        let layer = sliding.iter().position(|&sliding| sliding == of_sliding);
        layer.and_then(|layer| key_heads.get(layer)).or(key_heads.first())
    };
    let global = json!({"head_dim": c.size("attention.key_length")?, "num_key_value_heads": key_heads(false)});
    let global_layers = (0..sliding.len()).filter(|&layer| !sliding[layer]);
    let per_layer_config =
        Value::from_iter(global_layers.map(|layer| (layer.to_string(), global.clone())));
    let global_rope = c.proportional_rope()?;
    let widths = c.by_layer("feed_forward_length")?;
    let lacks_values = |layer: String| {
        c.tensors.has(&format!("{layer}attn_k.weight"))
            && !c.tensors.has(&format!("{layer}attn_v.weight"))
    };
    let experts = c.optional::<usize>("expert_count")?.unwrap_or(0);
    c.set(json!({
        "head_dim": c.size("attention.key_length_swa")?,
        "num_key_value_heads": key_heads(true),
        "per_layer_config": per_layer_config,
        "attention_k_eq_v": c.prefixes().any(lacks_values),
        "num_kv_shared_layers": c.optional::<usize>("attention.shared_kv_layers")?,
        "use_double_wide_mlp": widths.first() != widths.last(),
        "hidden_size_per_layer_input": c.optional::<usize>("embedding_length_per_layer_input")?.unwrap_or(0),
        "vocab_size_per_layer_input": c.tensors.get("per_layer_token_embd.weight").ok().map(|table| table.matrix.rows()),
        "enable_moe_block": experts > 0,
        "num_experts": experts,
        "top_k_experts": c.optional::<usize>("expert_used_count")?,
        "moe_intermediate_size": c.optional::<usize>("expert_feed_forward_length")?,
        "rope_scaling": null,
        "rope_parameters": {
            "full_attention": global_rope,
            "sliding_attention": {"rope_theta": c.optional("rope.freq_base_swa")?.unwrap_or(10_000.0)},
        },
    }));
    Ok(GEMMA)
}
