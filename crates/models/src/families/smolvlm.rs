//! The decoder of SmolVLM, which is Llama under other names.

use super::llama;
use crate::source::{Outline, Source};
use kiln_checkpoint::Result;
use kiln_program::NetworkBuilder;

pub fn build(source: &Source, network: &mut NetworkBuilder) -> Result<Outline> {
    source.ignore_towers(&["vision_model", "connector"]);
    let body = source.root.at_any("language_model", &["model.text_model"]);
    let text = Source { body, ..source.language_model()? };
    text.config.only("model_type", "llama")?;
    llama::llama(&text, network)
}
