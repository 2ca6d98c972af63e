//! Liquid's families.

use super::{Conversion, Renaming, dense};
use crate::Result;
use crate::tensors::Prepared;
use serde_json::json;

pub fn lfm2(c: &mut Conversion) -> Result<&'static [Renaming]> {
    dense(c)?;
    let mut kinds = Vec::new();
    for convolution in c.prefixes().map(|layer| format!("{layer}shortconv.conv.weight")) {
        kinds.push(if c.tensors.has(&convolution) { "conv" } else { "full_attention" });
        c.tensors.change(&convolution, Prepared::as_convolution)?;
    }
    c.set(json!({
        "layer_types": kinds,
        "norm_eps": c.config["rms_norm_eps"],
        "conv_L_cache": c.size("shortconv.l_cache")?,
        "conv_bias": c.tensors.has_any("shortconv.conv.bias"),
        "block_auto_adjust_ff_dim": false,
    }));
    Ok(&[
        ("attn_norm", "operator_norm"),
        ("ffn_norm", "ffn_norm"),
        ("attn_output", "self_attn.out_proj"),
        ("attn_q_norm", "self_attn.q_layernorm"),
        ("attn_k_norm", "self_attn.k_layernorm"),
        ("shortconv", "conv"),
        ("ffn_gate_inp", "feed_forward.gate"),
        ("exp_probs_b.bias", "feed_forward.expert_bias"),
        ("ffn_gate_exps", "feed_forward.switch_mlp.gate_proj"),
        ("ffn_up_exps", "feed_forward.switch_mlp.up_proj"),
        ("ffn_down_exps", "feed_forward.switch_mlp.down_proj"),
        ("ffn_gate", "feed_forward.w1"),
        ("ffn_up", "feed_forward.w3"),
        ("ffn_down", "feed_forward.w2"),
    ])
}

pub fn lfm2_moe(c: &mut Conversion) -> Result<&'static [Renaming]> {
    c.set(json!({
        "num_dense_layers": c.get::<usize>("leading_dense_block_count")?,
        "num_experts": c.size("expert_count")?,
        "num_experts_per_tok": c.size("expert_used_count")?,
        "moe_intermediate_size": c.size("expert_feed_forward_length")?,
        "use_expert_bias": c.tensors.has_any("exp_probs_b.bias"),
    }));
    lfm2(c)
}

pub fn lfm3(c: &mut Conversion) -> Result<&'static [Renaming]> {
    lfm2(c)?;
    let sliding: Vec<bool> = c.get("attention.sliding_window_pattern")?;
    let kinds = c.config["layer_types"].as_array_mut().into_iter().flatten();
    kinds
        .zip(sliding)
        .filter(|pair| pair.1)
        .for_each(|(kind, _)| *kind = "sliding_attention".into());
    let global = c.proportional_rope()?;
    c.set(json!({
        "sliding_window": c.size("attention.sliding_window")?,
        "use_sandwich_norm": c.tensors.has_any("post_ffw_norm.weight"),
        "use_attention_gate": c.tensors.has_any("attn_gate.weight"),
        "rope_parameters": {
            "full_attention": global,
            "sliding_attention": {"rope_theta": c.optional::<f64>("rope.freq_base_swa")?},
        },
    }));
    c.tensors.rename(&[("output_norm", "token_embd_norm")], ["blk.", "blk."], &[]);
    Ok(&[
        ("attn_norm", "operator_norm"),
        ("post_attention_norm", "post_operator_norm"),
        ("ffn_norm", "ffn_norm"),
        ("post_ffw_norm", "post_ffn_norm"),
        ("attn_gate", "self_attn.g_proj"),
        ("shortconv", "conv"),
        ("ffn_gate", "feed_forward.w1"),
        ("ffn_up", "feed_forward.w3"),
        ("ffn_down", "feed_forward.w2"),
    ])
}
