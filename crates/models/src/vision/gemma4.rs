//! Gemma 4's tower. It scales every image to about the same number of patches, runs them through
//! layers like the decoder's, and averages each square of them into a token.

use super::layers::{self, Shape, TowerBuilder};
use super::tower::Geometry;
use super::{Layout, Parts, Piece, Pixels, Reading, Size, Tower, TowerKind, Unfit, View};
use crate::blocks::attention::Heads;
use crate::blocks::mlp::activation;
use crate::blocks::norm::RmsNorms;
use crate::source::{Media, Source};
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{
    Attention, Elementwise, Embed, EmbedIndex, HeadNorm, Join, Norm, Operand, Projection, Rope,
    StoreKv, Visibility,
};
use kiln_program::{Activation, Matrix, NetworkBuilder, TokenId, Value};
use serde_json::json;
use std::sync::Arc;

pub const GEMMA4: TowerKind =
    TowerKind { modules: ("vision_tower", &["model.vision_tower"]), media, build };

fn media(source: &Source) -> Result<Media> {
    let two_way = source.config.section("text_config")?.has("use_bidirectional_attention");
    Ok(Media { spliced: true, deep_stack_layers: 0, two_way })
}

fn build(parts: &Parts, network: &mut NetworkBuilder) -> Result<Tower> {
    let config = parts.config(json!({
        "hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 16, "head_dim": 64,
        "num_attention_heads": 12, "num_key_value_heads": 12, "rms_norm_eps": 1e-6,
        "hidden_activation": "gelu_pytorch_tanh", "patch_size": 16, "pooling_kernel_size": 3,
        "position_embedding_size": 10240,
    }))?;
    let processor = parts.processor.with_defaults(json!({
        "max_soft_tokens": 280, "do_normalize": false, "image_mean": 0, "image_std": 1,
    }));
    let (patch, merge) = (config.size("patch_size")?, config.size("pooling_kernel_size")?);
    processor.only("patch_size", patch)?;
    processor.only("pooling_kernel_size", merge)?;
    let geometry = FixedArea {
        patch,
        merge,
        tokens: processor.size("max_soft_tokens")?,
        positions: config.size("position_embedding_size")?,
        brackets: [parts.token("boi_token_id", 255999)?, parts.token("eoi_token_id", 258882)?],
    };
    let most_tokens = geometry.tokens.min(parts.context_length);
    let heads = Heads::read(&config)?;
    let shape = Shape { patch, merge, patches: most_tokens * merge * merge, heads };
    let mut t = TowerBuilder::new(network, shape);
    program(&mut t, parts, &config, shape)?;
    Ok(Tower {
        placeholder: parts.token("image_token_id", 258880)?,
        // An image's rows take the padding token's entry from each layer's own embeddings.
        row_token: super::token(&parts.text_config()?, "pad_token_id", 0)?,
        reading: if parts.source.media.two_way { Reading::TwoWay } else { Reading::AsText },
        // The model itself moves its input from [0, 1] to [-1, 1].
        pixels: Pixels::read(&processor)?.normalized([0.5; 3], [0.5; 3]),
        most_tokens,
        encoder: t.encoder,
        geometry: Box::new(geometry),
    })
}

fn program(t: &mut TowerBuilder, parts: &Parts, config: &Config, shape: Shape) -> Result<()> {
    let (module, width) = (&parts.module, config.size("hidden_size")?);
    let quarter = shape.heads.width / 4;
    let layer = Layer {
        heads: shape.heads,
        // The column turns the first half of each head, and the row the second.
        rope: layers::axial_rope(config, 100.0, shape.heads, |axis, index| {
            [0, 1].map(|half| (2 * axis + half) * quarter + index)
        })?,
        norms: RmsNorms::plain(config.positive("rms_norm_eps")? as f32),
        inner: config.size("intermediate_size")?,
        activation: activation(config, "hidden_activation")?,
        clipped: config.flag("use_clipped_linears")?,
    };
    let mut x = embed(t, &module.at("patch_embedder"), config)?;
    for index in 0..config.size("num_hidden_layers")? {
        x = layer.apply(t, &module.at("encoder.layers").at(index), x)?;
    }

    // transformers takes the mean, multiplies it by the root of the width, standardizes it and
    // norms it. Here the first two are left to the bias and to eps, which alone can feel them.
    let gain = (width as f32).sqrt();
    if config.flag("standardize")? {
        let shift = module.vector("std_bias", &[width])?.iter().map(|b| -b / gain).collect();
        let shift = for_every_patch(t, shift)?;
        let scale = for_every_patch(t, module.vector("std_scale", &[width])?.to_vec())?;
        x = t.p.add(x, shift)?;
        x = t.p.multiply(x, scale)?;
    }
    let sums = t.merge(x, Join::Sum)?;
    let eps = layer.norms.eps * (shape.merge.pow(2) as f32 / gain).powi(2);
    let normed = t.p.push(Norm::rms(sums, None, eps))?;
    let embedder = parts.source.root.at_any("embed_vision", &["model.embed_vision"]);
    let outputs = parts.text_config()?.with_defaults(json!({"hidden_size": 2304}));
    let shape = [outputs.size("hidden_size")?, width];
    let projection = embedder.matrix("embedding_projection", &shape)?;
    let tokens = t.p.linear(normed, projection, None)?;
    t.output(0, tokens)
}

/// A projection of each patch's pixels, plus the embeddings of its column and of its row.
fn embed(t: &mut TowerBuilder, module: &Weights, config: &Config) -> Result<Value> {
    let (width, entries) = (config.size("hidden_size")?, config.size("position_embedding_size")?);
    let tables = module.float_matrix("position_embedding_table", &[2, entries, width])?;
    let mut of_axis = |axis: usize| {
        let table = tables.select_rows(std::iter::once(axis * entries..(axis + 1) * entries))?;
        t.p.push(Embed { table, index: EmbedIndex::Position(axis), scale: 1.0 })
    };
    let (column, row) = (of_axis(0)?, of_axis(1)?);
    let place = t.p.add(column, row)?;
    let projection = module.matrix("input_proj", &[width, t.patches.width])?;
    Ok(t.p.linear(t.patches, projection, Some(place))?)
}

/// The same numbers in every row, through the third position, which is always 0.
fn for_every_patch(t: &mut TowerBuilder, numbers: Vec<f32>) -> Result<Value> {
    let table = Matrix::from_f32("standardization", [1, numbers.len()], numbers)?;
    Ok(t.p.push(Embed { table, index: EmbedIndex::Position(2), scale: 1.0 })?)
}

/// Everything about a layer but its weights.
struct Layer {
    heads: Heads,
    rope: Arc<Rope>,
    norms: RmsNorms,
    inner: usize,
    activation: Activation,
    /// Whether each linear layer has bounds for its input and its output.
    clipped: bool,
}

impl Layer {
    fn apply(&self, t: &mut TowerBuilder, layer: &Weights, mut x: Value) -> Result<Value> {
        let norm = |input, name| self.norms.of(input, &layer.at(name));
        let h = t.p.push(norm(x, "input_layernorm")?)?;
        let h = self.attention(t, &layer.at("self_attn"), h)?;
        x = t.p.push(Norm { residual: Some(x), ..norm(h, "post_attention_layernorm")? })?;

        let h = t.p.push(norm(x, "pre_feedforward_layernorm")?)?;
        let gate = self.linear(t, &layer.at("mlp.gate_proj"), h, self.inner)?;
        let up = self.linear(t, &layer.at("mlp.up_proj"), h, self.inner)?;
        let product = Elementwise::new(gate, Operand::Multiply(up));
        let h = t.p.push(Elementwise { activation: self.activation, ..product })?;
        let h = self.linear(t, &layer.at("mlp.down_proj"), h, x.width)?;
        Ok(t.p.push(Norm { residual: Some(x), ..norm(h, "post_feedforward_layernorm")? })?)
    }

    fn attention(&self, t: &mut TowerBuilder, module: &Weights, input: Value) -> Result<Value> {
        let Self { heads, norms, .. } = self;
        let query = self.linear(t, &module.at("q_proj"), input, heads.query_width())?;
        let key = self.linear(t, &module.at("k_proj"), input, heads.key_width())?;
        let value = self.linear(t, &module.at("v_proj"), input, heads.key_width())?;
        let key_norm = Some(norms.of_head(heads.width, &module.at("k_norm"))?);
        let query_norm = Some(norms.of_head(heads.width, &module.at("q_norm"))?);
        let value_norm = Some(HeadNorm { width: heads.width, weight: None, eps: norms.eps });
        let (cache, rope, value) = (t.encoder.cache.cache, Some(self.rope.clone()), Some(value));
        t.p.store(StoreKv { cache, key, value, key_norm, value_norm, rope: rope.clone() })?;
        let unscaled = Attention::causal(cache, query, 1.0);
        let mixed =
            t.p.push(Attention { query_norm, rope, visibility: Visibility::Whole, ..unscaled })?;
        self.linear(t, &module.at("o_proj"), mixed, input.width)
    }

    fn linear(
        &self,
        t: &mut TowerBuilder,
        module: &Weights,
        mut input: Value,
        outputs: usize,
    ) -> Result<Value> {
        let weight = module.matrix("linear", &[outputs, input.width])?;
        let mut projection = Projection::from(weight);
        if self.clipped {
            input = t.p.activate(input, bounds(module, "input")?)?;
            projection.activation = bounds(module, "output")?;
        }
        Ok(t.p.linear(input, projection, None)?)
    }
}

fn bounds(module: &Weights, side: &str) -> Result<Activation> {
    // A bound that was never trained is infinite, which a GPU need not support.
    let bound =
        |end| module.bound(&format!("{side}_{end}")).map(|bound| bound.clamp(f32::MIN, f32::MAX));
    Ok(Activation::Clamp { min: bound("min")?, max: bound("max")? })
}

#[derive(Debug)]
struct FixedArea {
    patch: usize,
    merge: usize,
    /// The most that an image has.
    tokens: usize,
    /// How many columns and rows of patches have an embedding.
    positions: usize,
    brackets: [TokenId; 2],
}

impl Geometry for FixedArea {
    fn layout(&self, size @ [width, height]: Size) -> Result<Layout, Unfit> {
        let unit = self.patch * self.merge;
        let zoom = ((self.tokens * unit * unit) as f64 / (width * height) as f64).sqrt();
        let tokens = match size.map(|length| (zoom * length as f64 / unit as f64) as usize) {
            [_, 0] => [(width / height).clamp(1, self.tokens), 1],
            [0, _] => [1, (height / width).clamp(1, self.tokens)],
            tokens => tokens,
        };
        let patches = tokens[0].max(tokens[1]) * self.merge;
        if patches > self.positions {
            return Err(Unfit::TooLong { patches, most: self.positions });
        }
        let (size, [open, close]) = (tokens.map(|count| count * unit), self.brackets);
        let pieces =
            vec![Piece::Token(open), Piece::View(View::whole(0, size)), Piece::Token(close)];
        Ok(Layout { sizes: vec![size], pieces })
    }
}
