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

/// The converter stores the negated rates.
pub fn restore_decay_logs(c: &mut Conversion) -> Result<()> {
    let is_rate = |name: &str| name.ends_with(".ssm_a");
    c.tensors.map_numbers(is_rate, |rate| rate.abs().max(f32::MIN_POSITIVE).ln())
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
    restore_decay_logs(c)?;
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

pub fn qwen4(c: &mut Conversion) -> Result<&'static [Renaming]> {
    let (streams, rank) = (c.size("hyper_connection.count")?, c.size("hyper_connection.low_rank")?);
    for layer in c.prefixes() {
        for half in ["hc_attn", "hc_ffn"] {
            let [fused, down, inject] =
                ["down_inject", "down", "inject"].map(|part| format!("{half}_{part}"));
            c.tensors.split(&layer, &fused, &[(&down, rank), (&inject, streams)])?;
        }
    }
    let names = delta_net(c)?;
    let mut ratios = c.by_layer("attention.compress_ratios")?;
    ratios.retain(|&ratio| ratio > 0);
    ratios.dedup();
    if ratios.len() > 1 {
        return Err(c
            .fields
            .unsupported(&c.key("attention.compress_ratios"), "one for all layers"));
    }
    c.set(json!({
        // The converter drops this. It is the published model's.
        "output_gate_type": "sigmoid",
        "hc_count": streams,
        "hc_lowrank": rank,
        "indexer_n_heads": c.size("attention.indexer.head_count")?,
        "indexer_head_dim": c.size("attention.indexer.key_length")?,
        "indexer_budget": c.size("attention.indexer.top_k")?,
        "indexer_compress_ratio": ratios.first(),
    }));
    set_ngrams(c)?;
    let top = [
        ("output_hc_norm", "model.hyper_connection_mixer.hc_norm"),
        ("output_hc_down", "model.hyper_connection_mixer.input_mix_weight_down"),
        ("output_hc_up", "model.hyper_connection_mixer.input_mix_weight_up"),
    ];
    let layers = [
        ("hc_attn_norm", "attn_hyper_connection.hc_norm"),
        ("hc_attn_down", "attn_hyper_connection.input_mix_weight_down"),
        ("hc_attn_up", "attn_hyper_connection.input_mix_weight_up"),
        ("hc_attn_inject", "attn_hyper_connection.block_inject_weight"),
        ("hc_ffn_norm", "mlp_hyper_connection.hc_norm"),
        ("hc_ffn_down", "mlp_hyper_connection.input_mix_weight_down"),
        ("hc_ffn_up", "mlp_hyper_connection.input_mix_weight_up"),
        ("hc_ffn_inject", "mlp_hyper_connection.block_inject_weight"),
        ("indexer.q_norm", "self_attn.indexer.q_layernorm"),
        ("indexer.k_norm", "self_attn.indexer.k_layernorm"),
        ("indexer", "self_attn.indexer"),
        ("ple_table", "ple.ple_embedding.ngram_embedding"),
        ("ple_key", "ple.key_proj"),
        ("ple_value", "ple.value_proj"),
        ("ple_norm_key", "ple.norm_key"),
        ("ple_norm_query", "ple.norm_query"),
        ("ple_norm_conv", "ple.norm_conv"),
        ("ple_conv1d", "ple.conv1d"),
    ];
    c.tensors.rename(&top, ["blk.", "model.layers."], &layers);
    Ok(names)
}

/// GGUF has room for one layer's n-gram embeddings.
fn set_ngrams(c: &mut Conversion) -> Result<()> {
    const TABLE: &str = "per_layer_token_embd.weight";
    let Some(&layer) = c.by_layer("ple.layers")?.first() else { return Ok(()) };
    let table = c.tensors.get(TABLE)?.clone();
    let sizes = c.by_layer("ple.head_vocab_sizes")?;
    c.set(json!({
        "ple_layer_ids": [layer.saturating_add(1)],
        "ple_embed_dim": sizes.len() * table.matrix.columns(),
        "ple_conv_kernel_size": c.size("ple.conv_kernel")?,
        "ngram_size": c.size("ple.ngram_size")?,
        "heads_per_ngram": c.size("ple.heads_per_ngram")?,
        "eos_token_id": c.get::<usize>("ple.eos_token_id")?,
        "ngram_vocab_size_base": sizes.first(),
        "ngram_heads_vocab_sizes": sizes,
        "layer_multipliers": c.fields.fields().get(&c.key("ple.layer_multipliers")),
    }));
    c.tensors.0.remove(TABLE);
    c.tensors.0.insert(format!("blk.{layer}.ple_table.weight"), table);
    c.tensors.change(&format!("blk.{layer}.ple_conv1d.weight"), Prepared::as_convolution)?;
    c.tensors.map_numbers(|name| name.contains(".ple_norm_"), |gain| gain - 1.0)
}
