//! ModernBERT: norms first, rotary attention that is mostly local, and a gated GELU.

use super::encoder::{Encoder, embed};
use super::{Body, Head, Parts, Pooling, Reader};
use crate::blocks::layer_types::{FULL, SLIDING, layer_types};
use crate::blocks::linear::{Bias, affine, unfuse};
use crate::blocks::mlp::{GatedMlp, activation};
use crate::blocks::rope::RopeSettings;
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{EmbedIndex, Norm, NormKind, Projection};
use kiln_program::{Builder, NetworkBuilder, Value};
use serde_json::json;

pub fn build(parts: &Parts, network: &mut NetworkBuilder) -> Result<Body> {
    let config = &parts.config.with_defaults(json!({
        "hidden_activation": "gelu", "norm_eps": 1e-5, "max_position_embeddings": 8192,
        "local_attention": 128, "global_attn_every_n_layers": 3,
        "global_rope_theta": 160000, "local_rope_theta": 10000,
        "classifier_pooling": "cls", "classifier_activation": "gelu",
    }));
    config.only("rope_scaling", serde_json::Value::Null)?;
    let (root, body) = (parts.root, parts.root.at_any("", &["model"]));
    let context = parts.pipeline.context(config.size("max_position_embeddings")?, parts.options)?;
    let (encoder, mut builder) = Encoder::new(network, context);
    let p = &mut builder;
    let heads = encoder.heads(p, config)?;
    let rope = |kind, base| {
        let model = config.with_defaults(json!({"rope_theta": config.positive(base)?}));
        let section = config.section("rope_parameters")?.section(kind)?;
        let rope = RopeSettings::from_section(&model, section)?;
        rope.build(rope.whole_span(heads.width)?, context)
    };
    let global = (heads, rope(FULL, "global_rope_theta")?);
    let local =
        (heads.within(config.size("local_attention")? / 2), rope(SLIDING, "local_rope_theta")?);
    let period = config.size("global_attn_every_n_layers")?;
    let (width, inner) = (config.size("hidden_size")?, config.size("intermediate_size")?);
    let mlp = GatedMlp::new(inner, activation(config, "hidden_activation")?);

    let words = ("tok_embeddings", "vocab_size", EmbedIndex::Token);
    let x = embed(p, &body.at("embeddings"), config, &[words])?;
    let mut x = norm(p, x, &body.at("embeddings.norm"), config)?;
    for (index, kind) in
        layer_types(config, SLIDING, |layer| layer % period == 0)?.iter().enumerate()
    {
        let layer = body.at("layers").at(index);
        let linear = |name, shape: [usize; 2], bias| {
            affine(&layer.at(name), &shape, Bias::from_flag(config, bias)?)
        };
        let (heads, rope) = if *kind == FULL { &global } else { &local };
        let normed = if index == 0 { x } else { norm(p, x, &layer.at("attn_norm"), config)? };
        let fused =
            p.linear(normed, linear("attn.Wqkv", [3 * width, width], "attention_bias")?, None)?;
        let [query, key, value] = [0, 1, 2].map(|part| fused.columns(part * width, width));
        heads.store(p, [key, value], Some(rope.clone()))?;
        let attended = heads.attend(p, query, Some(rope.clone()))?;
        x = p.linear(attended, linear("attn.Wo", [width; 2], "attention_bias")?, Some(x))?;

        let normed = norm(p, x, &layer.at("mlp_norm"), config)?;
        let [gate, up] = unfuse(&linear("mlp.Wi", [2 * inner, width], "mlp_bias")?, [inner; 2])?;
        x =
            mlp.run(p, normed, [gate, up, linear("mlp.Wo", [width, inner], "mlp_bias")?], Some(x))?;
    }
    let rows = norm(p, x, &body.at("final_norm"), config)?;
    p.keep(rows);

    let classifies = parts.classifies(&root.at("classifier"))?;
    let classifier = classifies.then(|| classifier(network, root, config)).transpose()?;
    // The head for pretraining.
    ["head", "decoder"].iter().for_each(|module| root.ignore(module));
    let (reader, vocabulary) = (Reader::Encoder(encoder), config.size("vocab_size")?);
    Ok(Body { family: "ModernBERT", reader, width, vocabulary, context, classifier })
}

fn norm(p: &mut Builder, input: Value, module: &Weights, config: &Config) -> Result<Value> {
    let vector = |name| module.vector(name, &[input.width]);
    let bias = config.flag("norm_bias")?.then(|| vector("bias")).transpose()?;
    let norm = Norm::rms(input, vector("weight")?, config.positive("norm_eps")? as f32);
    Ok(p.push(Norm { kind: NormKind::Layer, bias, ..norm })?)
}

fn classifier(
    network: &mut NetworkBuilder,
    root: &Weights,
    config: &Config,
) -> Result<(Pooling, Head)> {
    let pooling = match config.get::<String>("classifier_pooling")?.as_str() {
        "cls" => Pooling::First,
        "mean" => Pooling::Mean,
        _ => return Err(config.unsupported("classifier_pooling", "cls and mean")),
    };
    let (width, bias) = (config.size("hidden_size")?, Bias::from_flag(config, "classifier_bias")?);
    let head = Head::new(network, width, |p, pooled| {
        let dense = affine(&root.at("head.dense"), &[width; 2], bias)?;
        let activation = activation(config, "classifier_activation")?;
        let x = p.linear(pooled, Projection { activation, ..dense.into() }, None)?;
        let x = norm(p, x, &root.at("head.norm"), config)?;
        Ok(p.linear(x, affine(&root.at("classifier"), &[1, width], Bias::With)?, None)?)
    })?;
    Ok((pooling, head))
}
