//! What mlx-lm and mlx-vlm expect of a checkpoint, beyond the tensors that a family reads.

use crate::blocks::layer_types::{FULL, SLIDING};
use crate::blocks::rope::RopeSettings;
use crate::families::{gemma3, gemma4};
use crate::speech::whisper;
use kiln_checkpoint::mlx::{Export, Precision};
use kiln_checkpoint::{Config, Result};

/// A tower is a small part of a model, and its sight suffers from few bits. MLX has no quantized
/// form of the last.
const FLOAT_MODULES: [&str; 5] =
    ["vision_tower.", "vision_model.", "embed_vision.", "connector.", "audio_tower.conv_out."];
const ROUTERS: [&str; 6] =
    [".gate", ".gate.proj", ".shared_expert_gate", ".router", ".router.proj", ".router.layer"];

pub fn precision(decoder: Option<&Config>, tensor: &str) -> Precision {
    if FLOAT_MODULES.iter().any(|module| tensor.starts_with(module)) {
        return Precision::Float;
    }
    if decoder
        .is_some_and(|config| config.get::<String>("model_type").is_ok_and(|own| own == "mixtral"))
    {
        return Precision::Usual;
    }
    let module = tensor.trim_end_matches(".weight");
    // All that an MTP head knows passes through this, and it is small.
    if module.ends_with("mtp.fc") || module.ends_with(".eh_proj") {
        return Precision::Fine;
    }
    match ROUTERS.iter().any(|router| module.ends_with(router)) {
        // In mlx-lm DeepSeek's router is no linear layer.
        true if decoder.is_some_and(|config| config.has("n_routed_experts")) => Precision::Float,
        true => Precision::Fine,
        false => Precision::Usual,
    }
}

/// Adds the fields that mlx-lm knows only by another spelling than transformers now saves.
pub fn respell(export: &mut Export, top: &Config, decoder: Option<&Config>) -> Result<()> {
    let Some(decoder) = decoder else {
        for (name, mlx_name) in whisper::SIZES {
            export.set(top, mlx_name, top.size(if top.has(mlx_name) { mlx_name } else { name })?);
        }
        return Ok(());
    };
    export.set(decoder, "tie_word_embeddings", export.shape("lm_head.weight").is_none());
    set_rope(export, decoder, &RopeSettings::read(decoder)?)?;
    let model_type: String = top.get("model_type")?;
    if model_type.starts_with("gemma") && top.has("text_config") {
        // mlx-lm takes it from the top level only.
        let entries = export.shape("embed_tokens.weight").map(|shape| shape[0]);
        export.set(top, "vocab_size", entries);
    }
    if let Some(limits) = decoder.optional::<Vec<f64>>("time_step_limit")? {
        // As plain numbers, which transformers does not save an infinity as.
        export.set(
            decoder,
            "time_step_limit",
            Vec::from_iter(limits.iter().map(|it| it.min(1e30))),
        );
    }
    match model_type.trim_end_matches("_text") {
        "gemma3" => {
            set_interval(export, decoder, "sliding_window_pattern")?;
            set_rope(export, decoder, &gemma3::rope(decoder, FULL)?)?;
            let local: f64 = gemma3::rope(decoder, SLIDING)?.config().get("rope_theta")?;
            export.set(decoder, "rope_local_base_freq", local);
        }
        "gemma4" | "gemma4_unified" => {
            // mlx-lm has one set of defaults for both variants, and does not read `per_layer_config`.
            let per_layer = decoder.optional_size("hidden_size_per_layer_input")?;
            export.set(decoder, "hidden_size_per_layer_input", per_layer.unwrap_or(0));
            let heads = gemma4::heads(decoder, FULL)?;
            export.set(decoder, "global_head_dim", heads.width);
            export.set(decoder, "num_global_key_value_heads", heads.cached);
        }
        "qwen3_moe" | "qwen3_vl_moe" if decoder.has("num_local_experts") => {
            export.set(decoder, "num_experts", decoder.size("num_local_experts")?);
        }
        "granitemoehybrid" => {
            let kinds: Vec<String> = decoder.optional("layer_types")?.unwrap_or_default();
            let older = |kind: &String| {
                if kind == FULL || kind == "attention" { "attention" } else { "mamba" }
            };
            export.set(decoder, "layer_types", Vec::from_iter(kinds.iter().map(older)));
            if !decoder.has("position_embedding_type") {
                export.set(decoder, "position_embedding_type", "nope");
            }
        }
        // mlx-lm knows Qwen3.5 only by the wrapper's `model_type`, even where there is no wrapper.
        wrapper @ ("qwen3_next" | "qwen3_5" | "qwen3_5_moe") => {
            export.set(top, "model_type", wrapper);
            set_interval(export, decoder, "full_attention_interval")?;
        }
        _ => {}
    }
    Ok(())
}

/// mlx-lm finds the full-attention layers by an interval, which transformers no longer saves.
fn set_interval(export: &mut Export, decoder: &Config, key: &str) -> Result<()> {
    let kinds: Vec<String> = decoder.optional("layer_types")?.unwrap_or_default();
    let first = kinds.iter().position(|kind| kind == FULL);
    export.set(decoder, key, first.map_or_else(|| decoder.size(key), |first| Ok(first + 1))?);
    Ok(())
}

/// Most of mlx-lm's families read only the older spelling, and would fall back on a default.
fn set_rope(export: &mut Export, decoder: &Config, rope: &RopeSettings) -> Result<()> {
    let rope = rope.config();
    if rope.has("rope_theta") {
        export.set(decoder, "rope_theta", rope.get::<f64>("rope_theta")?);
        if rope.has("factor") || rope.has("short_factor") {
            export.set(decoder, "rope_scaling", rope.fields().clone());
        }
    }
    Ok(())
}
