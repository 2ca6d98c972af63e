//! GLM-4.5 to 4.7: DeepSeek-V3's experts, with plain attention whose heads are half rotated.

use super::deepseek::Mixture;
use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::Decoder;
use crate::blocks::linear::Bias;
use crate::blocks::mlp::GatedMlp;
use crate::drafters::mtp::HeadGains;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::NetworkBuilder;
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5,
        "partial_rotary_factor": 0.5, "num_experts_per_tok": 8, "n_shared_experts": 1,
        "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "norm_topk_prob": true,
        "first_k_dense_replace": 1, "num_mtp_layers": 1,
    });
    let mut decoder = Decoder::new(source, network, defaults)?;
    decoder.mtp = Some(HeadGains::Plain);
    decoder.ignore_draft_layers()?;
    let config = &decoder.config;
    let mut attention =
        SelfAttention { output_bias: Bias::Without, ..SelfAttention::read_partial(&decoder)? };
    if config.flag("use_qk_norm")? {
        attention = attention.with_head_norms(decoder.norms);
    }
    let (mlp, mixture) = (GatedMlp::read(config, "intermediate_size")?, Mixture::sigmoid(config)?);
    let dense_layers: usize = config.get("first_k_dense_replace")?;
    decoder.pre_norm(
        |d, layer, x| attention.apply(&mut d.p, &layer.at("self_attn"), x),
        |d, layer, x| match layer.index < dense_layers {
            true => mlp.apply(&mut d.p, x.normed, &layer.at("mlp"), Some(x.residual)),
            false => mixture.apply(d, layer, x),
        },
    )
}
