//! The classic transformer that encoders are made of: layer norms, biases and ungated MLPs.

use super::linear::{Bias, affine};
use kiln_checkpoint::{Result, Weights};
use kiln_program::op::{Affine, Attention, Norm, NormKind, Projection, Rope, StoreKv, Visibility};
use kiln_program::{
    Activation, Builder, Cache, CacheId, CachedValue, FloatType, Format, Matrix, PAGE_TOKENS,
    PageId, Pool, PoolId, Sequence, Value,
};
use std::ops::Range;
use std::sync::Arc;

pub fn layer_norm(p: &mut Builder, input: Value, module: &Weights, eps: f32) -> Result<Value> {
    let [weight, bias] = ["weight", "bias"].map(|name| module.vector(name, &[input.width]));
    let norm = Norm::rms(input, weight?, eps);
    Ok(p.push(Norm { kind: NormKind::Layer, bias: Some(bias?), ..norm })?)
}

/// `narrow(activation(widen(input))) + residual`, with biases.
#[derive(Clone, Copy, Debug)]
pub struct PlainMlp {
    pub inner: usize,
    pub outputs: usize,
    pub activation: Activation,
}

impl PlainMlp {
    pub fn apply(
        self,
        p: &mut Builder,
        input: Value,
        [widen, narrow]: &[Weights; 2],
        residual: Option<Value>,
    ) -> Result<Value> {
        let widen = affine(widen, &[self.inner, input.width], Bias::With)?;
        let narrow = affine(narrow, &[self.outputs, self.inner], Bias::With)?;
        let widen = Projection { activation: self.activation, ..widen.into() };
        let inner = p.linear(input, widen, None)?;
        Ok(p.linear(inner, narrow, residual)?)
    }
}

/// A cache for heads that each have keys and values of their own.
#[derive(Clone, Copy, Debug)]
pub struct Heads {
    pub cache: CacheId,
    pub pool: PoolId,
    pub width: usize,
    visibility: Visibility,
}

impl Heads {
    pub fn new(p: &mut Builder, pool: Pool, heads: usize, width: usize) -> Self {
        let in_encoder = matches!(pool, Pool::Scratch { .. });
        let visibility = if in_encoder { Visibility::Whole } else { Visibility::Causal };
        let pool = p.pool(pool);
        let cache = p.cache(Cache { pool, heads, key_width: width, value: CachedValue::Separate });
        Self { cache, pool, width, visibility }
    }

    /// For one sequence of up to `rows`, which all see each other. It serves every layer.
    pub fn scratch(p: &mut Builder, rows: usize, heads: usize, width: usize) -> Self {
        Self::new(p, Pool::Scratch { pages: rows.div_ceil(PAGE_TOKENS) }, heads, width)
    }

    /// The same cache, of which a row sees only so many tokens to either side.
    #[must_use]
    pub fn within(self, radius: usize) -> Self {
        Self { visibility: Visibility::Within(radius), ..self }
    }

    /// The one sequence of a step over a scratch cache, in a network of so many pools.
    pub fn sequence(&self, rows: usize, pools: usize) -> Sequence {
        let mut pages = vec![Vec::new(); pools];
        pages[self.pool.index()] = (0..rows.div_ceil(PAGE_TOKENS) as u32).map(PageId).collect();
        Sequence { rows: 0..rows, pages, ..Sequence::default() }
    }

    pub fn store(
        &self,
        p: &mut Builder,
        [key, value]: [Value; 2],
        rope: Option<Arc<Rope>>,
    ) -> Result<()> {
        let (cache, value) = (self.cache, Some(value));
        Ok(p.store(StoreKv { cache, key, value, key_norm: None, value_norm: None, rope })?)
    }

    pub fn attend(&self, p: &mut Builder, query: Value, rope: Option<Arc<Rope>>) -> Result<Value> {
        let plain = Attention::causal(self.cache, query, (self.width as f32).powf(-0.5));
        Ok(p.push(Attention { visibility: self.visibility, rope, ..plain })?)
    }
}

/// A convolution in either layout, as a linear layer over the channels of each place in a window.
pub fn kernel(
    module: &Weights,
    outputs: usize,
    channels: usize,
    window: &[usize],
) -> Result<Affine> {
    let torch_shape = [&[outputs, channels], window].concat();
    let mlx_shape = [&[outputs], window, &[channels]].concat();
    let (shape, places) = match module.shape("weight") == Some(&mlx_shape) {
        true => (&mlx_shape, 1),
        false => (&torch_shape, window.iter().product()),
    };
    let weight = channels_last(module.as_stored().float_matrix("weight", shape)?, outputs, places)?;
    module.define_floats("weight", &mlx_shape, &weight);
    Ok(Affine { weight, bias: Some(module.vector("bias", &[outputs])?) })
}

/// Reads `stored` as `[outputs, channels, places]` and gives `[outputs, places * channels]`.
pub fn channels_last(stored: Matrix, outputs: usize, places: usize) -> Result<Matrix> {
    let float = if let Format::Float(float) = stored.format() { float } else { FloatType::F32 };
    let stored_rows = stored.rows() / outputs;
    let (name, columns) = (stored.name().to_owned(), stored_rows * stored.columns());
    let channels = columns / places;
    let read = move |_, rows: Range<usize>, out: &mut [u8]| {
        let numbers = stored.read(rows.start * stored_rows..rows.end * stored_rows)?.decode();
        for (index, number) in numbers.into_iter().enumerate() {
            let column = index % columns;
            float.set(out, index - column + column % places * channels + column / places, number);
        }
        Ok(())
    };
    Ok(Matrix::new(&name, [outputs, columns], Format::Float(float), read)?)
}
