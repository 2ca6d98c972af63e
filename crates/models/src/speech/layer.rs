//! The layer of Whisper, which Qwen3-ASR's encoder shares.

use crate::blocks::encoder::{Heads, PlainMlp, layer_norm};
use crate::blocks::linear::{Bias, affine};
use crate::blocks::mlp::activation;
use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Affine, Embed, EmbedIndex};
use kiln_program::{Builder, Matrix, Value};

const NORM_EPS: f32 = 1e-5;

/// The sizes of an encoder's or a decoder's layers.
#[derive(Clone, Copy, Debug)]
pub struct Stack {
    pub width: usize,
    pub layers: usize,
    pub heads: usize,
    mlp: PlainMlp,
}

/// One layer's modules.
pub struct Layer<'a> {
    pub attention: AttentionModules<'a>,
    pub mlp_norm: Weights<'a>,
    pub mlp: [Weights<'a>; 2],
}

pub struct AttentionModules<'a> {
    pub norm: Weights<'a>,
    /// Query, key, value and output.
    pub projections: [Weights<'a>; 4],
    pub key_bias: Bias,
}

impl Stack {
    /// `side` is `encoder` or `decoder`.
    pub fn read(config: &Config, side: &str) -> Result<Self> {
        let (width, heads_key) = (config.size("d_model")?, format!("{side}_attention_heads"));
        let heads = config.size(&heads_key)?;
        if !width.is_multiple_of(heads) {
            return Err(config.error(&heads_key, format!("must divide the width of {width}")));
        }
        let mlp = PlainMlp {
            inner: config.size(&format!("{side}_ffn_dim"))?,
            outputs: width,
            activation: activation(config, "activation_function")?,
        };
        Ok(Self { width, layers: config.size(&format!("{side}_layers"))?, heads, mlp })
    }

    pub fn head_width(&self) -> usize {
        self.width / self.heads
    }

    pub fn feed_forward(&self, p: &mut Builder, x: Value, layer: &Layer) -> Result<Value> {
        let normed = norm(p, x, &layer.mlp_norm)?;
        self.mlp.apply(p, normed, &layer.mlp, Some(x))
    }

    /// An encoder's layers, one after another.
    pub fn encode<'a>(
        &self,
        p: &mut Builder,
        mut x: Value,
        heads: Heads,
        layer_at: impl Fn(usize) -> Layer<'a>,
    ) -> Result<Value> {
        for layer in (0..self.layers).map(layer_at) {
            x = layer.attention.attend_to_self(p, x, heads)?;
            x = self.feed_forward(p, x, &layer)?;
        }
        Ok(x)
    }
}

impl AttentionModules<'_> {
    pub fn load(&self, width: usize) -> Result<[Affine; 4]> {
        let load = |part: usize, bias| affine(&self.projections[part], &[width, width], bias);
        let with = Bias::With;
        Ok([load(0, with)?, load(1, self.key_bias)?, load(2, with)?, load(3, with)?])
    }

    pub fn attend_to_self(&self, p: &mut Builder, x: Value, heads: Heads) -> Result<Value> {
        let [query, key, value, output] = self.load(x.width)?;
        let normed = norm(p, x, &self.norm)?;
        let [query, key, value] = p.linears(normed, [query, key, value])?;
        heads.store(p, [key, value], None)?;
        let mixed = heads.attend(p, query, None)?;
        Ok(p.linear(mixed, output, Some(x))?)
    }
}

pub fn norm(p: &mut Builder, input: Value, module: &Weights) -> Result<Value> {
    layer_norm(p, input, module, NORM_EPS)
}

pub fn positions(p: &mut Builder, table: Matrix) -> Result<Value> {
    Ok(p.push(Embed { table, index: EmbedIndex::Position(0), scale: 1.0 })?)
}

/// For each position, sines and then cosines, of periods that grow ten-thousandfold.
pub fn sinusoids(length: usize, width: usize) -> Result<Matrix> {
    let half = (width / 2).max(2);
    let growth = (10_000f64.ln() / (half - 1) as f64) as f32;
    let number = |index: usize| {
        let (position, column) = (index / width, index % width);
        let angle = position as f32 * (-growth * (column % half) as f32).exp();
        if column < half { angle.sin() } else { angle.cos() }
    };
    Ok(Matrix::from_f32("sinusoids", [length, width], (0..length * width).map(number).collect())?)
}
