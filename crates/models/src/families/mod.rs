//! One file for each family, and the table that finds it.

mod deepseek;
mod gemma2;
pub mod gemma3;
pub mod gemma4;
mod glm4_moe;
mod gpt_oss;
mod granite;
mod granitemoehybrid;
mod laguna;
mod lfm2;
mod lfm2_moe;
mod lfm3;
mod llama;
mod minimax_m2;
mod ministral3;
mod mixtral;
mod nemotron_h;
mod phi3;
pub mod qwen;
mod qwen3_5;
mod qwen3_vl;
mod qwen4;
mod smolvlm;

use crate::source::{Outline, Source};
use crate::speech::{qwen3_asr, whisper};
use crate::vision::{GEMMA4, QWEN, SMOLVLM, TowerKind};
use kiln_checkpoint::{Config, Result};
use kiln_program::NetworkBuilder;

pub struct Family {
    pub model_type: &'static str,
    pub name: &'static str,
    pub build: Build,
    pub tower: Option<&'static TowerKind>,
}

type Build = fn(&Source, &mut NetworkBuilder) -> Result<Outline>;

const FAMILIES: &[Family] = &[
    family("llama", "Llama", llama::llama),
    family("mistral", "Mistral", llama::mistral),
    family("mixtral", "Mixtral", mixtral::build),
    family("ministral3", "Ministral 3", ministral3::build),
    family("mistral3", "Mistral 3", ministral3::mistral3),
    family("granite", "Granite", granite::build),
    family("granitemoehybrid", "Granite 4", granitemoehybrid::build),
    family("nemotron_h", "Nemotron-H", nemotron_h::build),
    family("qwen2", "Qwen2", qwen::qwen2),
    family("qwen3", "Qwen3", qwen::qwen3),
    family("qwen3_moe", "Qwen3-MoE", qwen::qwen3_moe),
    family("qwen3_next", "Qwen3-Next", qwen3_5::qwen3_next),
    family("qwen3_5", "Qwen3.5", qwen3_5::dense).seeing(&QWEN),
    family("qwen3_5_text", "Qwen3.5", qwen3_5::dense),
    family("qwen3_5_moe", "Qwen3.5-MoE", qwen3_5::mixture).seeing(&QWEN),
    family("qwen3_5_moe_text", "Qwen3.5-MoE", qwen3_5::mixture),
    family("qwen3_vl", "Qwen3-VL", qwen3_vl::dense).seeing(&QWEN),
    family("qwen3_vl_moe", "Qwen3-VL-MoE", qwen3_vl::mixture).seeing(&QWEN),
    family("qwen4", "Qwen4", qwen4::dense),
    family("qwen4_text", "Qwen4", qwen4::dense),
    family("qwen4_moe", "Qwen4-MoE", qwen4::mixture),
    family("qwen4_moe_text", "Qwen4-MoE", qwen4::mixture),
    family("qwen4_exp", "Qwen4-Exp", qwen4::mixture),
    family("qwen4_exp_text", "Qwen4-Exp", qwen4::mixture),
    family("gemma2", "Gemma 2", gemma2::build),
    family("gemma3", "Gemma 3", gemma3::multimodal),
    family("gemma3_text", "Gemma 3", gemma3::text),
    family("gemma4", "Gemma 4", gemma4::multimodal).seeing(&GEMMA4),
    family("gemma4_text", "Gemma 4", gemma4::text),
    family("gemma4_unified", "Gemma 4", gemma4::unified),
    family("gemma4_unified_text", "Gemma 4", gemma4::unified),
    family("deepseek_v2", "DeepSeek-V2", deepseek::v2),
    family("deepseek_v3", "DeepSeek-V3", deepseek::v3),
    family("glm4_moe_lite", "GLM-4.7-Flash", deepseek::glm4_moe_lite),
    family("glm4_moe", "GLM-4.5", glm4_moe::build),
    family("minimax_m2", "MiniMax-M2", minimax_m2::build),
    family("laguna", "Laguna", laguna::build),
    family("gpt_oss", "gpt-oss", gpt_oss::build),
    family("phi3", "Phi-3", phi3::build),
    family("lfm2", "LFM2", lfm2::build),
    family("lfm2_moe", "LFM2-MoE", lfm2_moe::build),
    family("lfm3", "LFM3", lfm3::build),
    family("idefics3", "SmolVLM", smolvlm::build).seeing(&SMOLVLM),
    family("smolvlm", "SmolVLM", smolvlm::build).seeing(&SMOLVLM),
    family("whisper", "Whisper", whisper::build),
    family("qwen3_asr", "Qwen3-ASR", qwen3_asr::build),
];

const fn family(model_type: &'static str, name: &'static str, build: Build) -> Family {
    Family { model_type, name, build, tower: None }
}

impl Family {
    const fn seeing(self, tower: &'static TowerKind) -> Self {
        Self { tower: Some(tower), ..self }
    }

    pub fn of(config: &Config) -> Result<&'static Self> {
        let model_type: String = config.get("model_type")?;
        FAMILIES.iter().find(|family| family.model_type == model_type).ok_or_else(|| {
            let known: Vec<_> = FAMILIES.iter().map(|family| family.model_type).collect();
            config.unsupported("model_type", &format!("the architectures {}", known.join(", ")))
        })
    }
}
