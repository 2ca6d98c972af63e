//! Granite: Llama with a multiplier on the embeddings, the scores, each branch and the logits.

use super::llama;
use crate::blocks::attention::SelfAttention;
use crate::blocks::decoder::Decoder;
use crate::blocks::layer_types::FULL;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::NetworkBuilder;
use serde_json::json;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    let (decoder, attention) = scaled(source, network, json!({}))?;
    let kinds = vec![FULL; decoder.layers()?.len()];
    llama::dense(decoder, &attention, &kinds)
}

/// Applies the multipliers.
pub fn scaled<'a>(
    source: &'a Source,
    network: &'a mut NetworkBuilder,
    own_defaults: serde_json::Value,
) -> Result<(Decoder<'a>, SelfAttention)> {
    let defaults = json!({
        "max_position_embeddings": 2048, "embedding_multiplier": 1, "attention_multiplier": 1,
        "residual_multiplier": 1, "logits_scaling": 1,
    });
    let mut decoder = Decoder::new(source, network, defaults)?;
    decoder.config = decoder.config.with_defaults(own_defaults);
    let config = decoder.config.clone();
    let number = |key| config.positive(key).map(|number| number as f32);
    // The stream is held divided by the branches' multiplier, which only the norms' eps feels.
    let branch = number("residual_multiplier")?;
    decoder.embedding_scale = number("embedding_multiplier")? / branch;
    decoder.norms.eps /= branch * branch;
    decoder.logit_scale = number("logits_scaling")?.recip();
    let attention =
        SelfAttention { scale: number("attention_multiplier")?, ..SelfAttention::read(&decoder)? };
    Ok((decoder, attention))
}
