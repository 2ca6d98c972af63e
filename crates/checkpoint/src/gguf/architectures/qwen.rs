//! Qwen's experts and hybrids.

use super::{Conversion, Renaming, dense, split_attention};
use crate::Result;
use crate::tensors::Prepared;
use serde_json::json;

pub fn qwen_experts(c: &mut Conversion) -> Result<&'static [Renaming]> {
    set_qwen_experts(c)?;
    dense(c)
}

fn set_qwen_experts(c: &mut Conversion) -> Result<()> {
    let is_dense = |(_, layer): &(usize, String)| c.tensors.has(&format!("{layer}ffn_up.weight"));
    let dense_layers: Vec<_> =
        c.prefixes().enumerate().filter(is_dense).map(|(index, _)| index).collect();
    c.set(json!({
        "num_experts": c.size("expert_count")?,
        "num_experts_per_tok": c.size("expert_used_count")?,
        "moe_intermediate_size": c.size("expert_feed_forward_length")?,
        "shared_expert_intermediate_size": c.optional::<usize>("expert_shared_feed_forward_length")?,
        "mlp_only_layers": dense_layers,
        "norm_topk_prob": true,
    }));
    Ok(())
}

/// Qwen3-Next and Qwen3.5.
pub fn delta_net(c: &mut Conversion) -> Result<&'static [Renaming]> {
    if c.architecture != "qwen35" {
        set_qwen_experts(c)?;
    }
    split_attention(c, 2)?;
    c.partial_rope()?;
    let (key_heads, key_width) = (c.size("ssm.group_count")?, c.size("ssm.state_size")?);
    let (value_heads, values) = (c.size("ssm.time_step_rank")?, c.size("ssm.inner_size")?);
    let (mut kinds, share) = (Vec::new(), value_heads / key_heads);
    for layer in c.prefixes() {
        let is_linear = c.tensors.has(&format!("{layer}ssm_out.weight"));
        kinds.push(if is_linear { "linear_attention" } else { "full_attention" });
        let mixed = 2 * key_heads * key_width + values;
        c.tensors.split(&layer, "attn_qkv_gate", &[("attn_qkv", mixed), ("attn_gate", values)])?;
        c.tensors.split(
            &layer,
            "ssm_beta_alpha",
            &[("ssm_beta", value_heads), ("ssm_alpha", value_heads)],
        )?;
        if !c.tensors.has(&format!("{layer}ssm_in.weight")) {
            c.tensors.split(&layer, "ssm_ba", &[("ssm_beta", share), ("ssm_alpha", share)])?;
        }
        c.tensors.change(&format!("{layer}ssm_conv1d.weight"), Prepared::as_convolution)?;
    }
    c.tensors.map_numbers(
        |name| name.ends_with(".ssm_a"),
        |rate| rate.abs().max(f32::MIN_POSITIVE).ln(),
    )?;
    let is_shifted =
        |name: &str| name.ends_with("norm.weight") && !name.ends_with("ssm_norm.weight");
    c.tensors.map_numbers(is_shifted, |gain| gain - 1.0)?;
    c.set(json!({
        "layer_types": kinds,
        "linear_conv_kernel_dim": c.size("ssm.conv_kernel")?,
        "linear_num_key_heads": key_heads,
        "linear_key_head_dim": key_width,
        "linear_num_value_heads": value_heads,
        "linear_value_head_dim": values / value_heads,
        // Putting them back would move columns of `ssm_out` from one quantized block to another.
        "linear_value_heads_tiled": c.architecture != "qwen3next",
    }));
    Ok(&[
        ("attn_qkv", "linear_attn.in_proj_qkv"),
        ("attn_gate", "linear_attn.in_proj_z"),
        ("ssm_beta", "linear_attn.in_proj_b"),
        ("ssm_alpha", "linear_attn.in_proj_a"),
        ("ssm_in", "linear_attn.in_proj_qkvz"),
        ("ssm_ba", "linear_attn.in_proj_ba"),
        ("ssm_conv1d", "linear_attn.conv1d"),
        ("ssm_a", "linear_attn.A_log"),
        ("ssm_dt.bias", "linear_attn.dt_bias"),
        ("ssm_norm", "linear_attn.norm"),
        ("ssm_out", "linear_attn.out_proj"),
        ("ffn_gate_inp_shexp", "mlp.shared_expert_gate"),
        ("ffn_gate_shexp", "mlp.shared_expert.gate_proj"),
        ("ffn_up_shexp", "mlp.shared_expert.up_proj"),
        ("ffn_down_shexp", "mlp.shared_expert.down_proj"),
    ])
}
