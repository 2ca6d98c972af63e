//! The hybrids with Mamba-2. Their attention has no positions, so the order that the converter gives
//! the numbers of its heads does not matter.

use super::llama::set_granite_multipliers;
use super::{Conversion, Renaming, split_attention};
use crate::Result;
use crate::tensors::Prepared;
use serde_json::json;

/// Returns the heads, their width, the groups, the state's width and the convolution's taps.
fn mixers(c: &mut Conversion) -> Result<[usize; 5]> {
    // The converter's word for heads that are rotated.
    c.fields.only(&c.key("rope.scaling.finetuned"), false)?;
    split_attention(c, 1)?;
    for layer in c.prefixes() {
        c.tensors.change(&format!("{layer}ssm_conv1d.weight"), Prepared::as_convolution)?;
        c.tensors.change(&format!("{layer}ssm_norm.weight"), |by_group| {
            let numbers = by_group.numbers()?;
            Prepared::from_numbers(by_group.matrix.name(), vec![numbers.len()], numbers)
        })?;
    }
    super::qwen::restore_decay_logs(c)?;
    let [heads, inner, groups, state, taps] =
        ["time_step_rank", "inner_size", "group_count", "state_size", "conv_kernel"]
            .map(|key| c.size(&format!("ssm.{key}")));
    let heads = heads?;
    Ok([heads, inner? / heads, groups?, state?, taps?])
}

pub fn granite(c: &mut Conversion) -> Result<&'static [Renaming]> {
    let [heads, head_width, groups, state, taps] = mixers(c)?;
    set_granite_multipliers(c)?;
    let is_mamba = |layer: String| c.tensors.has(&format!("{layer}ssm_in.weight"));
    let kinds = c.prefixes().map(|layer| if is_mamba(layer) { "mamba" } else { "attention" });
    c.set(json!({
        "layer_types": Vec::from_iter(kinds),
        "attention_bias": c.tensors.has_any("attn_q.bias"),
        "mamba_n_heads": heads,
        "mamba_expand": heads * head_width / c.known("hidden_size")?,
        "mamba_n_groups": groups,
        "mamba_d_state": state,
        "mamba_d_conv": taps,
        "mamba_conv_bias": c.tensors.has_any("ssm_conv1d.bias"),
        "mamba_proj_bias": c.tensors.has_any("ssm_in.bias"),
        "num_local_experts": c.optional::<usize>("expert_count")?.unwrap_or(0),
        "num_experts_per_tok": c.optional::<usize>("expert_used_count")?,
        "shared_intermediate_size": c.size("expert_shared_feed_forward_length")?,
    }));
    Ok(&[
        ("ssm_in", "mamba.in_proj"),
        ("ssm_conv1d", "mamba.conv1d"),
        ("ssm_dt.bias", "mamba.dt_bias"),
        ("ssm_a", "mamba.A_log"),
        ("ssm_d", "mamba.D"),
        ("ssm_norm", "mamba.norm"),
        ("ssm_out", "mamba.out_proj"),
        ("ffn_gate_inp", "block_sparse_moe.router.layer"),
        ("ffn_gate_exps", "block_sparse_moe.switch_mlp.gate_proj"),
        ("ffn_up_exps", "block_sparse_moe.switch_mlp.up_proj"),
        ("ffn_down_exps", "block_sparse_moe.switch_mlp.down_proj"),
        ("ffn_gate_shexp", "shared_mlp.gate_proj"),
        ("ffn_up_shexp", "shared_mlp.up_proj"),
        ("ffn_down_shexp", "shared_mlp.down_proj"),
    ])
}

pub fn nemotron(c: &mut Conversion) -> Result<&'static [Renaming]> {
    let [heads, head_width, groups, state, taps] = mixers(c)?;
    let kind = |layer: String| {
        let marks = [("ssm_in", 'M'), ("attn_output", '*'), ("ffn_gate_inp", 'E')];
        let found = marks.iter().find(|(name, _)| c.tensors.has(&format!("{layer}{name}.weight")));
        found.map_or('-', |mark| mark.1)
    };
    let pattern: String = c.prefixes().map(kind).collect();
    let mlp = pattern.find('-').map(|layer| c.tensors.get(&format!("blk.{layer}.ffn_up.weight")));
    c.set(json!({
        "hybrid_override_pattern": pattern,
        "layer_norm_epsilon": c.config["rms_norm_eps"],
        "intermediate_size": mlp.transpose()?.map(|up| up.matrix.rows()),
        "mlp_bias": c.tensors.has_any("ffn_up.bias") || c.tensors.has_any("ffn_up_shexp.bias"),
        "mamba_num_heads": heads,
        "mamba_head_dim": head_width,
        "n_groups": groups,
        "ssm_state_size": state,
        "conv_kernel": taps,
        "use_conv_bias": c.tensors.has_any("ssm_conv1d.bias"),
        "use_bias": c.tensors.has_any("ssm_in.bias"),
    }));
    if pattern.contains('E') {
        c.set(json!({
            "n_routed_experts": c.size("expert_count")?,
            "num_experts_per_tok": c.size("expert_used_count")?,
            "moe_intermediate_size": c.size("expert_feed_forward_length")?,
            "moe_shared_expert_intermediate_size": c.size("expert_shared_feed_forward_length")?,
            "moe_latent_size": c.optional::<usize>("moe_latent_size")?,
            "norm_topk_prob": c.get::<bool>("expert_weights_norm")?,
            "routed_scaling_factor": c.get::<f64>("expert_weights_scale")?,
            "n_group": c.optional::<usize>("expert_group_count")?,
            "topk_group": c.optional::<usize>("expert_group_used_count")?,
        }));
    }
    let top = [("token_embd", "model.embeddings"), ("output_norm", "model.norm_f")];
    c.tensors.rename(&top, ["blk.", "blk."], &[]);
    Ok(&[
        ("attn_norm", "norm"),
        ("ssm_in", "mixer.in_proj"),
        ("ssm_conv1d", "mixer.conv1d"),
        ("ssm_dt.bias", "mixer.dt_bias"),
        ("ssm_a", "mixer.A_log"),
        ("ssm_d", "mixer.D"),
        ("ssm_norm", "mixer.norm"),
        ("ssm_out", "mixer.out_proj"),
        ("attn_q", "mixer.q_proj"),
        ("attn_k", "mixer.k_proj"),
        ("attn_v", "mixer.v_proj"),
        ("attn_output", "mixer.o_proj"),
        ("ffn_up", "mixer.up_proj"),
        ("ffn_down", "mixer.down_proj"),
        ("ffn_gate_inp", "mixer.gate"),
        ("exp_probs_b.bias", "mixer.gate.e_score_correction_bias"),
        ("ffn_up_exps", "mixer.switch_mlp.fc1"),
        ("ffn_down_exps", "mixer.switch_mlp.fc2"),
        ("ffn_up_shexp", "mixer.shared_experts.up_proj"),
        ("ffn_down_shexp", "mixer.shared_experts.down_proj"),
        ("ffn_latent_down", "mixer.fc1_latent_proj"),
        ("ffn_latent_up", "mixer.fc2_latent_proj"),
    ])
}
