//! nomic-embed: BERT's norms around rotary attention and a SwiGLU, with no biases.

use super::encoder::{Encoder, TYPES, WORDS, embed};
use super::{Body, Parts, Reader};
use crate::blocks::encoder::layer_norm;
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mlp::GatedMlp;
use crate::blocks::rope::RopeSettings;
use kiln_checkpoint::{Config, Result};
use kiln_program::NetworkBuilder;
use serde_json::{Value, json};

/// transformers' name for a field, and the name that the first configs have.
const RENAMED: [(&str, &str); 7] = [
    ("hidden_size", "n_embd"),
    ("num_attention_heads", "n_head"),
    ("num_hidden_layers", "n_layer"),
    ("intermediate_size", "n_inner"),
    ("layer_norm_eps", "layer_norm_epsilon"),
    ("max_position_embeddings", "max_trained_positions"),
    ("rope_theta", "rotary_emb_base"),
];

pub fn build(parts: &Parts, network: &mut NetworkBuilder) -> Result<Body> {
    let config = &read_config(parts.config)?;
    let trained = config.size("max_position_embeddings")?;
    // Past its trained length, a scaling factor would make the rotations depend on the text's.
    let longer =
        config.optional_size("n_positions")?.filter(|_| !config.has("rotary_scaling_factor"));
    let context = parts.pipeline.context(longer.unwrap_or(trained), parts.options)?;
    let (mut encoder, mut builder) = Encoder::new(network, context);
    encoder.last_token_type = config.size("type_vocab_size")? as u32 - 1;
    let (p, root) = (&mut builder, parts.root);
    let (heads, rope) = (encoder.heads(p, config)?, RopeSettings::read(config)?);
    let rope = Some(rope.build(rope.whole_span(heads.width)?, context)?);
    let mlp = GatedMlp::read(config, "intermediate_size")?;
    let mlp = GatedMlp { names: ["fc12", "fc11", "fc2"], ..mlp };
    let (width, eps) = (config.size("hidden_size")?, config.positive("layer_norm_eps")? as f32);

    let x = embed(p, &root.at("embeddings"), config, &[WORDS, TYPES])?;
    let mut x = layer_norm(p, x, &root.at("emb_ln"), eps)?;
    for index in 0..config.size("num_hidden_layers")? {
        let layer = root.at("encoder.layers").at(index);
        let linear = |name, outputs| affine(&layer.at(name), &[outputs, width], Bias::Without);
        let fused = p.linear(x, linear("attn.Wqkv", 3 * width)?, None)?;
        let [query, key, value] = [0, 1, 2].map(|part| fused.columns(part * width, width));
        heads.store(p, [key, value], rope.clone())?;
        let attended = heads.attend(p, query, rope.clone())?;
        x = p.linear(attended, linear("attn.out_proj", width)?, Some(x))?;
        x = layer_norm(p, x, &layer.at("norm1"), eps)?;
        x = mlp.apply(p, x, &layer.at("mlp"), Some(x))?;
        x = layer_norm(p, x, &layer.at("norm2"), eps)?;
    }
    p.keep(x);
    let (reader, vocabulary) = (Reader::Encoder(encoder), config.size("vocab_size")?);
    Ok(Body { family: "nomic-embed", reader, width, vocabulary, context, classifier: None })
}

fn read_config(stored: &Config) -> Result<Config> {
    for switch in ["prenorm", "parallel_block", "causal", "use_rms_norm", "rotary_emb_interleaved"]
    {
        stored.only(switch, false)?;
    }
    stored.only("activation_function", "swiglu")?;
    stored.only("rotary_emb_fraction", 1.0)?;
    stored.only("rotary_emb_scale_base", Value::Null)?;
    stored.only("moe_every_n_layers", 0)?;
    let older = RENAMED.iter().filter(|(_, old)| stored.has(old));
    let older = older.map(|&(new, old)| (new, stored.fields()[old].clone()));
    Ok(stored.with_defaults(Value::from_iter(older)).with_defaults(json!({
        "hidden_act": "silu", "layer_norm_eps": 1e-12, "type_vocab_size": 2,
        "max_position_embeddings": 2048, "rope_theta": 1000,
    })))
}
