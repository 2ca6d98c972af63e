//! For each `general.architecture`: its config, and how to undo what llama.cpp's converter did.

use super::settings::Conversion;
use super::tensors::Renaming;
use crate::tensors::Prepared;
use crate::{Config, Result};
use serde_json::{Value, json};

/// Returns the names in which its layers differ from [`LAYER`].
type Convert = fn(&mut Conversion) -> Result<&'static [Renaming]>;

/// The name in GGUF, the `model_type` unless the function sets another, and the function.
const ARCHITECTURES: &[(&str, &str, Convert)] = &[
    ("llama", "llama", llama),
    ("qwen2", "qwen2", dense),
    ("qwen3", "qwen3", dense),
    ("qwen3moe", "qwen3_moe", qwen_experts),
    ("qwen3vl", "qwen3_vl", dense),
    ("qwen3vlmoe", "qwen3_vl_moe", qwen_experts),
    ("qwen3next", "qwen3_next", delta_net),
    ("qwen35", "qwen3_5", delta_net),
    ("qwen35moe", "qwen3_5_moe", delta_net),
    ("gemma3", "gemma3_text", gemma3),
    ("gemma4", "gemma4", gemma4),
    ("deepseek2", "deepseek_v2", deepseek),
    ("gpt-oss", "gpt_oss", gpt_oss),
    ("phi3", "phi3", phi3),
    ("lfm2", "lfm2", lfm2),
];

const TOP: &[Renaming] = &[
    ("token_embd", "model.embed_tokens"),
    ("output_norm", "model.norm"),
    ("output", "lm_head"),
    ("token_embd_norm", "model.embedding_norm"),
    ("per_layer_token_embd", "model.embed_tokens_per_layer"),
    ("per_layer_model_proj", "model.per_layer_model_projection"),
    ("per_layer_proj_norm", "model.per_layer_projection_norm"),
];

const LAYER: &[Renaming] = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("ffn_gate_exps", "mlp.switch_mlp.gate_proj"),
    ("ffn_up_exps", "mlp.switch_mlp.up_proj"),
    ("ffn_down_exps", "mlp.switch_mlp.down_proj"),
];

pub(super) struct Architecture(&'static (&'static str, &'static str, Convert));

impl Architecture {
    pub fn of(fields: &Config) -> Result<Self> {
        let name: String = fields.get("general.architecture")?;
        ARCHITECTURES.iter().find(|entry| entry.0 == name).map(Self).ok_or_else(|| {
            let known: Vec<_> = ARCHITECTURES.iter().map(|entry| entry.0).collect();
            fields
                .unsupported("general.architecture", &format!("GGUF files of {}", known.join(", ")))
        })
    }

    pub fn name(&self) -> &'static str {
        self.0.0
    }

    pub fn convert(&self, c: &mut Conversion) -> Result<()> {
        let (_, model_type, convert) = self.0;
        c.set(json!({"model_type": model_type}));
        for layer in c.prefixes() {
            if let Ok(fused) = c.tensors.get(&format!("{layer}ffn_gate_up_exps.weight")) {
                let inner = fused.outputs("weight")? / 2;
                c.tensors.split(
                    &layer,
                    "ffn_gate_up_exps",
                    &[("ffn_gate_exps", inner), ("ffn_up_exps", inner)],
                )?;
            }
        }
        let names = [convert(c)?, LAYER].concat();
        c.tensors.rename(TOP, ["blk.", "model.layers."], &names);
        Ok(())
    }
}

/// Takes apart Q, K and V where the converter was asked to fuse them. Q has `queries` outputs for
/// each input of the attention's output.
fn split_attention(c: &mut Conversion, queries: usize) -> Result<()> {
    for layer in c.prefixes() {
        let [fused, output] =
            ["attn_qkv", "attn_output"].map(|name| c.tensors.get(&format!("{layer}{name}.weight")));
        let (Ok(fused), Ok(output)) = (fused, output) else { continue };
        let query = queries * output.matrix.columns();
        let key = fused.matrix.rows().saturating_sub(query) / 2;
        c.tensors.split(
            &layer,
            "attn_qkv",
            &[("attn_q", query), ("attn_k", key), ("attn_v", key)],
        )?;
    }
    Ok(())
}

fn dense(c: &mut Conversion) -> Result<&'static [Renaming]> {
    split_attention(c, 1)?;
    c.partial_rope()?;
    Ok(&[])
}

fn llama(c: &mut Conversion) -> Result<&'static [Renaming]> {
    c.fields.only(&c.key("expert_count"), 0)?;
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

fn qwen_experts(c: &mut Conversion) -> Result<&'static [Renaming]> {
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
fn delta_net(c: &mut Conversion) -> Result<&'static [Renaming]> {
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

/// Sets what both generations have, and returns whether each layer has a window.
fn gemma(c: &mut Conversion) -> Result<Vec<bool>> {
    const PATTERN: &str = "attention.sliding_window_pattern";
    split_attention(c, 1)?;
    let window = c.optional::<usize>("attention.sliding_window")?.filter(|&window| window > 0);
    let sliding: Vec<bool> = match c.get::<Vec<bool>>(PATTERN) {
        Ok(listed) => listed,
        Err(_) => {
            let period = c.optional::<usize>(PATTERN)?.unwrap_or(6);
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

fn gemma3(c: &mut Conversion) -> Result<&'static [Renaming]> {
    /// No key holds the scale of the scores. Only the 27B model does not take its heads' width.
    const LAYERS_OF_27B: usize = 62;
    gemma(c)?;
    c.tensors.map_numbers(|name| name.ends_with("norm.weight"), |gain| gain - 1.0)?;
    let scalar = match c.layers {
        LAYERS_OF_27B => c.known("hidden_size")? / c.known("num_attention_heads")?,
        _ => c.known("head_dim")?,
    };
    c.set(json!({
        "query_pre_attn_scalar": scalar,
        "rope_local_base_freq": c.optional("rope.freq_base_swa")?.unwrap_or(10_000.0),
    }));
    Ok(GEMMA)
}

fn gemma4(c: &mut Conversion) -> Result<&'static [Renaming]> {
    let sliding = gemma(c)?;
    let key_heads = c.by_layer("attention.head_count_kv")?;
    let key_heads = |of_sliding: bool| {
        let layer = sliding.iter().position(|&sliding| sliding == of_sliding);
        layer.and_then(|layer| key_heads.get(layer)).or(key_heads.first())
    };
    let global = json!({"head_dim": c.size("attention.key_length")?, "num_key_value_heads": key_heads(false)});
    let global_layers = (0..sliding.len()).filter(|&layer| !sliding[layer]);
    let per_layer_config =
        Value::from_iter(global_layers.map(|layer| (layer.to_string(), global.clone())));
    // The frequencies that are not turned are divided by 1e30.
    let divisors = c.tensors.get("rope_freqs.weight")?.numbers()?;
    let turned = divisors.iter().filter(|&&divisor| divisor < 1e20).count();
    c.tensors.0.remove("rope_freqs.weight");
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
            "full_attention": {
                "rope_type": "proportional",
                "partial_rotary_factor": ((turned as f64 + 0.5) / divisors.len() as f64).min(1.0),
            },
            "sliding_attention": {"rope_theta": c.optional("rope.freq_base_swa")?.unwrap_or(10_000.0)},
        },
    }));
    Ok(GEMMA)
}

/// DeepSeek-V2 and -V3, and GLM-4.7-Flash.
fn deepseek(c: &mut Conversion) -> Result<&'static [Renaming]> {
    const SIGMOID: usize = 2;
    let gating = c.optional::<usize>("expert_gating_func")?;
    if gating.is_some_and(|gating| gating > SIGMOID) {
        return Err(c.fields.unsupported(&c.key("expert_gating_func"), "1 and 2"));
    }
    let groups = c.optional::<usize>("expert_group_count")?.unwrap_or(1).max(1);
    if gating == Some(SIGMOID) || c.tensors.has_any("exp_probs_b.bias") {
        let is_glm = c.fields.only("tokenizer.ggml.pre", "glm4").is_ok();
        c.set(json!({"model_type": if is_glm { "glm4_moe_lite" } else { "deepseek_v3" }}));
    } else if groups > 1 {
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
        "first_k_dense_replace": c.optional::<usize>("leading_dense_block_count")?.unwrap_or(0),
        "n_routed_experts": c.size("expert_count")?,
        "num_experts_per_tok": c.size("expert_used_count")?,
        "n_shared_experts": c.optional::<usize>("expert_shared_count")?,
        "moe_intermediate_size": c.size("expert_feed_forward_length")?,
        "routed_scaling_factor": c.optional("expert_weights_scale")?.unwrap_or(1.0),
        "norm_topk_prob": c.optional("expert_weights_norm")?.unwrap_or(false),
        "n_group": groups,
        "topk_group": c.optional::<usize>("expert_group_used_count")?.unwrap_or(1).max(1),
    }));
    // The converter keeps one of the two strengths, which are equal in every published model.
    if let Some(tenth) = c.optional::<f64>("rope.scaling.yarn_log_multiplier")? {
        for key in ["mscale", "mscale_all_dim"] {
            c.config["rope_scaling"][key] = (10.0 * tenth).into();
        }
    }
    Ok(&[
        ("attn_q_a", "self_attn.q_a_proj"),
        ("attn_q_a_norm", "self_attn.q_a_layernorm"),
        ("attn_q_b", "self_attn.q_b_proj"),
        ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
        ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
        ("attn_kv_b", "self_attn.kv_b_proj"),
        ("attn_k_b", "self_attn.embed_q"),
        ("attn_v_b", "self_attn.unembed_out"),
        ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
        ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
        ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
        ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
    ])
}

fn gpt_oss(c: &mut Conversion) -> Result<&'static [Renaming]> {
    dense(c)?;
    if c.config["rope_scaling"]["truncate"].is_null() {
        c.config["rope_scaling"]["truncate"] = false.into();
    }
    c.set(json!({
        "sliding_window": c.size("attention.sliding_window")?,
        "intermediate_size": c.size("expert_feed_forward_length")?,
        "num_local_experts": c.size("expert_count")?,
        "num_experts_per_tok": c.size("expert_used_count")?,
    }));
    Ok(&[
        ("attn_sinks.weight", "self_attn.sinks"),
        ("ffn_gate_inp", "mlp.router"),
        ("ffn_gate_exps", "mlp.experts.gate_proj"),
        ("ffn_up_exps", "mlp.experts.up_proj"),
        ("ffn_down_exps", "mlp.experts.down_proj"),
    ])
}

fn phi3(c: &mut Conversion) -> Result<&'static [Renaming]> {
    c.partial_rope()?;
    let original = c.optional::<usize>("rope.scaling.original_context_length")?;
    c.set(json!({
        "sliding_window": c.optional::<usize>("attention.sliding_window")?.filter(|&window| window > 0),
        "original_max_position_embeddings": original,
    }));
    if let Some(long) = c.tensors.take_numbers("rope_factors_long.weight")? {
        let short = c.tensors.take_numbers("rope_factors_short.weight")?;
        c.set(json!({"rope_scaling": {
            "rope_type": "longrope", "long_factor": long, "short_factor": short,
            "attention_factor": c.optional::<f64>("rope.scaling.attn_factor")?,
        }}));
    }
    Ok(&[("attn_qkv", "self_attn.qkv_proj"), ("ffn_up", "mlp.gate_up_proj")])
}

fn lfm2(c: &mut Conversion) -> Result<&'static [Renaming]> {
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
        ("ffn_gate", "feed_forward.w1"),
        ("ffn_up", "feed_forward.w3"),
        ("ffn_down", "feed_forward.w2"),
    ])
}
