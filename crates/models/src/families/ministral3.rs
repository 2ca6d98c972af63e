//! Ministral 3: Mistral, with queries that grow each time the trained length is passed. Mistral 3
//! wraps it, or Mistral, with a vision tower.

use super::llama;
use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::Decoder;
use crate::blocks::layer_types::SLIDING;
use crate::blocks::linear::repeat;
use crate::blocks::mlp::GatedMlp;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::op::{Embed, EmbedIndex};
use kiln_program::{Matrix, NetworkBuilder, Value};
use serde_json::json;

pub fn mistral3(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    source.ignore_towers(&["vision_tower", "multi_modal_projector"]);
    let text = source.language_model()?;
    match text.config.optional::<String>("model_type")?.as_deref() {
        None | Some("mistral") => llama::mistral(&text, network),
        Some("ministral3") => build(&text, network),
        _ => Err(text.config.unsupported("model_type", "mistral and ministral3 in this wrapper")),
    }
}

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let defaults = json!({
        "max_position_embeddings": 262144, "num_key_value_heads": 8, "head_dim": 128,
        "rms_norm_eps": 1e-5,
        "rope_parameters": {
            "rope_type": "yarn", "rope_theta": 1e6, "factor": 16, "mscale": 1, "mscale_all_dim": 1,
            "original_max_position_embeddings": 16384, "llama_4_scaling_beta": 0.1,
        },
    });
    let mut decoder = Decoder::new(source, network, defaults)?;
    let attention = SelfAttention::read(&decoder)?.in_pool(decoder.pool(SLIDING)?);
    let mlp = GatedMlp::read(&decoder.config, "intermediate_size")?;
    let gains = query_gains(&mut decoder, attention.heads.query_width())?;
    decoder.pre_norm(
        |d, layer, x| {
            let (p, module) = (&mut d.p, layer.at("self_attn"));
            let [query, key, value] =
                p.linears(x.normed, attention.projections(&module, x.normed)?)?;
            let query = gains.map_or(Ok(query), |gains| p.multiply(query, gains))?;
            let op = attention.attend(p, &module, [query, key, value])?;
            attention.output(p, &module, op, x.normed.width, Some(x.residual))
        },
        |d, layer, x| mlp.apply(&mut d.p, x.normed, &layer.at("mlp"), Some(x.residual)),
    )
}

/// Each row's gain, so many times over. `None` if the context is so short that all are 1.
fn query_gains(d: &mut Decoder, width: usize) -> Result<Option<Value>> {
    let strength: f64 = d.rope.config().optional("llama_4_scaling_beta")?.unwrap_or(0.0);
    let (trained, context) = (d.rope.original_length(), d.context_length);
    if strength == 0.0 || context as f64 <= trained {
        return Ok(None);
    }
    let gain =
        |position: usize| (1.0 + strength * (position as f64 / trained).floor().ln_1p()) as f32;
    let table = Matrix::from_f32("query gains", [context, 1], (0..context).map(gain).collect())?;
    let gains = d.p.push(Embed { table, index: EmbedIndex::Position(0), scale: 1.0 })?;
    repeat(&mut d.p, gains, width).map(Some)
}
