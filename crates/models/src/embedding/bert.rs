//! BERT and XLM-RoBERTa: learned positions, and a layer norm after each residual.

use super::{Embedder, Output, Pipeline};
use crate::Options;
use crate::blocks::encoder::{Heads, PlainMlp, layer_norm};
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mlp::activation;
use kiln_checkpoint::{Config, Package, Result, Weights};
use kiln_program::op::{Embed, EmbedIndex, GatherRows, Join, Projection, RowTable};
use kiln_program::{Activation, Builder, NetworkBuilder, PAGE_TOKENS, Value};
use serde_json::json;

/// Enough for a step of short texts to be bound by arithmetic.
const LEAST_STEP_ROWS: usize = 1024;

const TANH: Activation = Activation::SoftCap(1.0);

pub fn build(
    package: &Package,
    root: &Weights,
    options: &Options,
    network: &mut NetworkBuilder,
) -> Result<Embedder> {
    let is_roberta = package.config().get::<String>("model_type")? != "bert";
    let config = &package.config().with_defaults(json!({
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
        "pad_token_id": 1,
        "position_embedding_type": "absolute",
        "is_decoder": false,
    }));
    config.only("position_embedding_type", "absolute")?;
    config.only("is_decoder", false)?;
    let (width, heads) = (config.size("hidden_size")?, config.size("num_attention_heads")?);
    if width % heads != 0 {
        return Err(config.error("num_attention_heads", "must divide hidden_size"));
    }
    let first_position =
        if is_roberta { config.get::<usize>("pad_token_id")?.saturating_add(1) } else { 0 };
    let positions = config.size("max_position_embeddings")?.saturating_sub(first_position);
    let pipeline = Pipeline::read(package)?;
    let context = pipeline.context(positions, options)?;
    let step_rows = context.max(LEAST_STEP_ROWS).next_multiple_of(PAGE_TOKENS);

    let body = &["bert", "roberta"]
        .iter()
        .find(|name| root.has(name))
        .map_or(root.clone(), |name| root.at(name));
    let p = &mut network.encoder(step_rows);
    let scratch = Heads::scratch(p, step_rows, heads, width / heads);
    let mut x = embeddings(p, &body.at("embeddings"), config)?;
    for index in 0..config.size("num_hidden_layers")? {
        x = layer(p, x, &body.at("encoder.layer").at(index), config, scratch)?;
    }
    let architectures = config.fields().get("architectures").map(ToString::to_string);
    let output = if architectures.is_some_and(|names| names.contains("ForSequenceClassification")) {
        let modules = match is_roberta {
            true => [root.at("classifier.dense"), root.at("classifier.out_proj")],
            false => [body.at("pooler.dense"), root.at("classifier")],
        };
        if modules[1].shape("weight").is_some_and(|shape| shape.first() != Some(&1)) {
            return Err(config.unsupported("id2label", "classifiers with one label, which rerank"));
        }
        x = score(p, x, &modules, step_rows / PAGE_TOKENS)?;
        Output::Score
    } else {
        Output::Vector(pipeline.pooling)
    };
    p.keep(x);
    // Heads for pretraining.
    body.ignore("pooler");
    ["cls", "lm_head"].iter().for_each(|head| root.ignore(head));
    Ok(Embedder {
        family: if is_roberta { "XLM-RoBERTa" } else { "BERT" },
        program: p.id(),
        output,
        width: x.width,
        vocabulary: config.size("vocab_size")?,
        context,
        lowercases: pipeline.lowercases,
        step_rows,
        first_position: first_position as u32,
        last_token_type: config.size("type_vocab_size")? as u32 - 1,
    })
}

fn embeddings(p: &mut Builder, module: &Weights, config: &Config) -> Result<Value> {
    let width = config.size("hidden_size")?;
    let mut sum = None;
    for (name, rows, index) in [
        ("word_embeddings", "vocab_size", EmbedIndex::Token),
        ("token_type_embeddings", "type_vocab_size", EmbedIndex::Position(1)),
        ("position_embeddings", "max_position_embeddings", EmbedIndex::Position(0)),
    ] {
        let table = module.matrix(name, &[config.size(rows)?, width])?;
        let rows = p.push(Embed { table, index, scale: 1.0 })?;
        sum = Some(sum.map_or(Ok(rows), |sum| p.add(sum, rows))?);
    }
    module.ignore("position_ids");
    let eps = config.positive("layer_norm_eps")? as f32;
    layer_norm(p, sum.expect("there are three tables"), &module.at("LayerNorm"), eps)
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

/// One logit for each sequence, from its first token.
fn score(
    p: &mut Builder,
    input: Value,
    [dense, out]: &[Weights; 2],
    sequences: usize,
) -> Result<Value> {
    let (space, table) = (p.extra_space(sequences), RowTable::Given(0));
    let first = p.push(GatherRows { input, space, table, taps: 1, join: Join::SideBySide })?;
    let dense = affine(dense, &[input.width; 2], Bias::With)?;
    let pooled = p.linear(first, Projection { activation: TANH, ..dense.into() }, None)?;
    Ok(p.linear(pooled, affine(out, &[1, input.width], Bias::With)?, None)?)
}
