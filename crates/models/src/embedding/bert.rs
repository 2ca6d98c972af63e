//! BERT and XLM-RoBERTa: learned positions, and a layer norm after each residual.

use super::encoder::{Encoder, POSITIONS, TYPES, WORDS, embed};
use super::head::TANH;
use super::{Body, Head, Parts, Pooling, Reader};
use crate::blocks::encoder::{Heads, PlainMlp, layer_norm};
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mlp::activation;
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::Projection;
use kiln_program::{Builder, NetworkBuilder, Value};
use serde_json::json;

pub fn build(parts: &Parts, network: &mut NetworkBuilder) -> Result<Body> {
    let is_roberta = parts.config.get::<String>("model_type")? != "bert";
    let config = &parts.config.with_defaults(json!({
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
        "pad_token_id": 1,
        "position_embedding_type": "absolute",
        "is_decoder": false,
    }));
    config.only("position_embedding_type", "absolute")?;
    config.only("is_decoder", false)?;
    let first_position =
        if is_roberta { config.get::<usize>("pad_token_id")?.saturating_add(1) } else { 0 };
    let positions = config.size("max_position_embeddings")?.saturating_sub(first_position);
    let context = parts.pipeline.context(positions, parts.options)?;
    let (mut encoder, mut builder) = Encoder::new(network, context);
    encoder.first_position = first_position as u32;
    encoder.last_token_type = config.size("type_vocab_size")? as u32 - 1;

    let (p, root) = (&mut builder, parts.root);
    let (body, heads) = (root.at_any("", &["bert", "roberta"]), encoder.heads(p, config)?);
    let x = embed(p, &body.at("embeddings"), config, &[WORDS, TYPES, POSITIONS])?;
    let eps = config.positive("layer_norm_eps")? as f32;
    let mut x = layer_norm(p, x, &body.at("embeddings.LayerNorm"), eps)?;
    for index in 0..config.size("num_hidden_layers")? {
        x = layer(p, x, &body.at("encoder.layer").at(index), config, heads)?;
    }
    p.keep(x);

    let modules = match is_roberta {
        true => [root.at("classifier.dense"), root.at("classifier.out_proj")],
        false => [body.at("pooler.dense"), root.at("classifier")],
    };
    let head = || Head::new(network, x.width, |p, first| score(p, first, &modules));
    let head = parts.classifies(&modules[1])?.then(head).transpose()?;
    // Heads for pretraining.
    body.ignore("pooler");
    ["cls", "lm_head"].iter().for_each(|head| root.ignore(head));
    Ok(Body {
        family: if is_roberta { "XLM-RoBERTa" } else { "BERT" },
        reader: Reader::Encoder(encoder),
        width: x.width,
        vocabulary: config.size("vocab_size")?,
        context,
        classifier: head.map(|head| (Pooling::First, head)),
    })
}

fn layer(
    p: &mut Builder,
    x: Value,
    layer: &Weights,
    config: &Config,
    heads: Heads,
) -> Result<Value> {
    let eps = config.positive("layer_norm_eps")? as f32;
    let square = |name: &str| affine(&layer.at("attention").at(name), &[x.width; 2], Bias::With);
    let [query, key, value] =
        p.linears(x, [square("self.query")?, square("self.key")?, square("self.value")?])?;
    heads.store(p, [key, value], None)?;
    let attended = heads.attend(p, query, None)?;
    let x = p.linear(attended, square("output.dense")?, Some(x))?;
    let x = layer_norm(p, x, &layer.at("attention.output.LayerNorm"), eps)?;

    let (inner, activation) =
        (config.size("intermediate_size")?, activation(config, "hidden_act")?);
    let modules = [layer.at("intermediate.dense"), layer.at("output.dense")];
    let x = PlainMlp { inner, outputs: x.width, activation }.apply(p, x, &modules, Some(x))?;
    layer_norm(p, x, &layer.at("output.LayerNorm"), eps)
}

fn score(p: &mut Builder, first: Value, [dense, out]: &[Weights; 2]) -> Result<Value> {
    let dense = affine(dense, &[first.width; 2], Bias::With)?;
    let pooled = p.linear(first, Projection { activation: TANH, ..dense.into() }, None)?;
    Ok(p.linear(pooled, affine(out, &[1, first.width], Bias::With)?, None)?)
}
