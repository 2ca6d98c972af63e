//! For each `general.architecture`: its config, and how to undo what llama.cpp's converter did.

mod deepseek;
mod gemma;
mod lfm;
mod llama;
mod mamba;
mod qwen;

use super::settings::Conversion;
use super::tensors::Renaming;
use crate::{Config, Result};
use serde_json::json;

/// Returns the names in which its layers differ from [`LAYER`].
type Convert = fn(&mut Conversion) -> Result<&'static [Renaming]>;

/// The name in GGUF, the `model_type` unless the function sets another, and the function.
const ARCHITECTURES: &[(&str, &str, Convert)] = &[
    ("llama", "llama", llama::llama),
    ("mistral3", "ministral3", llama::ministral3),
    ("granite", "granite", llama::granite),
    ("granitehybrid", "granitemoehybrid", mamba::granite),
    ("nemotron_h", "nemotron_h", mamba::nemotron),
    ("nemotron_h_moe", "nemotron_h", mamba::nemotron),
    ("minimax-m2", "minimax_m2", llama::minimax_m2),
    ("qwen2", "qwen2", dense),
    ("qwen3", "qwen3", dense),
    ("qwen3moe", "qwen3_moe", qwen::qwen_experts),
    ("qwen3vl", "qwen3_vl", dense),
    ("qwen3vlmoe", "qwen3_vl_moe", qwen::qwen_experts),
    ("qwen3next", "qwen3_next", qwen::delta_net),
    ("qwen35", "qwen3_5", qwen::delta_net),
    ("qwen35moe", "qwen3_5_moe", qwen::delta_net),
    ("qwen4exp", "qwen4_exp", qwen::qwen4),
    ("gemma2", "gemma2", gemma::gemma2),
    ("gemma3", "gemma3_text", gemma::gemma3),
    ("gemma4", "gemma4", gemma::gemma4),
    ("deepseek2", "deepseek_v2", deepseek::deepseek),
    ("glm4moe", "glm4_moe", deepseek::glm4_moe),
    ("laguna", "laguna", deepseek::laguna),
    ("gpt-oss", "gpt_oss", gpt_oss),
    ("phi3", "phi3", phi3),
    ("lfm2", "lfm2", lfm::lfm2),
    ("lfm2moe", "lfm2_moe", lfm::lfm2_moe),
    ("lfm3", "lfm3", lfm::lfm3),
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
    ("nextn.eh_proj", "eh_proj"),
    ("nextn.enorm", "enorm"),
    ("nextn.hnorm", "hnorm"),
    ("nextn.shared_head_norm", "shared_head.norm"),
    // The rest repeats the model's embeddings and output head.
    ("nextn", "nextn"),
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
        for layer in c.prefixes_with_head() {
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
    for layer in c.prefixes_with_head() {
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
