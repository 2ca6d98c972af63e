//! The families with a shared expert beside routed ones, as DeepSeek has.

use super::{Conversion, Renaming, dense};
use crate::Result;
use serde_json::json;

/// DeepSeek-V2 and -V3, and GLM-4.7-Flash.
pub fn deepseek(c: &mut Conversion) -> Result<&'static [Renaming]> {
    const SIGMOID: usize = 2;
    let gating = c.optional::<usize>("expert_gating_func")?;
    if gating.is_some_and(|gating| gating > SIGMOID) {
        return Err(c.fields.unsupported(&c.key("expert_gating_func"), "1 and 2"));
    }
    if gating == Some(SIGMOID) || c.tensors.has_any("exp_probs_b.bias") {
        let is_glm = c.fields.only("tokenizer.ggml.pre", "glm4").is_ok();
        c.set(json!({"model_type": if is_glm { "glm4_moe_lite" } else { "deepseek_v3" }}));
    } else if c.optional::<usize>("expert_group_count")? > Some(1) {
        c.set(json!({"topk_method": "group_limited_greedy"}));
    }
    // Files with `attn_kv_b` whole give the true sizes under the plain keys.
    let true_size = |key: &str| c.size(&format!("{key}_mla")).or_else(|_| c.size(key));
    let rotated = c.size("rope.dimension_count")?;
    c.set(json!({
        "qk_nope_head_dim": true_size("attention.key_length")?.saturating_sub(rotated),
        "qk_rope_head_dim": rotated,
        "v_head_dim": true_size("attention.value_length")?,
        "kv_lora_rank": c.size("attention.kv_lora_rank")?,
        "q_lora_rank": c.optional::<usize>("attention.q_lora_rank")?,
        "attention_bias": c.tensors.has_any("attn_output.bias"),
        "mlp_bias": c.tensors.has_any("ffn_up_shexp.bias"),
    }));
    c.set_yarn_strength(10.0)?;
    set_experts(c)?;
    Ok(NAMES)
}

const NAMES: &[Renaming] = &[
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_k_b", "self_attn.embed_q"),
    ("attn_v_b", "self_attn.unembed_out"),
    ("attn_gate", "self_attn.g_proj"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

fn set_experts(c: &mut Conversion) -> Result<()> {
    c.set(json!({
        "first_k_dense_replace": c.optional::<usize>("leading_dense_block_count")?.unwrap_or(0),
        "n_routed_experts": c.size("expert_count")?,
        "num_experts_per_tok": c.size("expert_used_count")?,
        "n_shared_experts": c.optional::<usize>("expert_shared_count")?,
        "moe_intermediate_size": c.size("expert_feed_forward_length")?,
        "routed_scaling_factor": c.optional("expert_weights_scale")?.unwrap_or(1.0),
        "norm_topk_prob": c.optional("expert_weights_norm")?.unwrap_or(false),
        "n_group": c.optional::<usize>("expert_group_count")?.unwrap_or(1).max(1),
        "topk_group": c.optional::<usize>("expert_group_used_count")?.unwrap_or(1).max(1),
    }));
    Ok(())
}

pub fn glm4_moe(c: &mut Conversion) -> Result<&'static [Renaming]> {
    dense(c)?;
    set_experts(c)?;
    c.set(json!({
        "attention_bias": c.tensors.has_any("attn_q.bias"),
        "use_qk_norm": c.tensors.has_any("attn_q_norm.weight"),
    }));
    Ok(NAMES)
}

pub fn laguna(c: &mut Conversion) -> Result<&'static [Renaming]> {
    /// No key says which layers have a window.
    const FULL_EVERY: usize = 4;
    let window = c.optional::<usize>("attention.sliding_window")?;
    let kind = |layer: usize| match window.is_none() || layer.is_multiple_of(FULL_EVERY) {
        true => "full_attention",
        false => "sliding_attention",
    };
    let dense_layers = c.optional("leading_dense_block_count")?.unwrap_or(0);
    let mlp_kind = |layer: usize| if layer < dense_layers { "dense" } else { "sparse" };
    let mut global = c.config["rope_scaling"].take();
    global["partial_rotary_factor"] = c.rotated_share("rope.dimension_count")?.into();
    let local = json!({
        "rope_theta": c.optional::<f64>("rope.freq_base_swa")?,
        "partial_rotary_factor": c.rotated_share("rope.dimension_count_swa")?,
    });
    let [gates, queries] =
        ["gate", "q"].map(|name| c.tensors.get(&format!("blk.0.attn_{name}.weight")));
    let per_head = gates?.matrix.rows() < queries?.matrix.rows();
    c.set(json!({
        "layer_types": Vec::from_iter((0..c.layers).map(kind)),
        "mlp_layer_types": Vec::from_iter((0..c.layers).map(mlp_kind)),
        "sliding_window": window,
        "rope_parameters": {"full_attention": global, "sliding_attention": local},
        "num_attention_heads_per_layer": c.by_layer("attention.head_count")?,
        "gating": per_head,
        "attention_bias": c.tensors.has_any("attn_q.bias"),
        "num_experts": c.size("expert_count")?,
        "num_experts_per_tok": c.size("expert_used_count")?,
        "moe_intermediate_size": c.size("expert_feed_forward_length")?,
        "shared_expert_intermediate_size": c.size("expert_shared_feed_forward_length")?,
        "moe_routed_scaling_factor": c.optional::<f64>("expert_weights_scale")?,
    }));
    Ok(NAMES)
}
