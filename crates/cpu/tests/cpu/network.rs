//! A small network with every op that mixes rows or sums across them, and steps for it.

use kiln_program::op::{
    Attention, CausalConvolution, Combine, ExpertLinear, GatedDelta, HeadLinear, Norm, Projection,
    Rope, Rotation, Route, Scoring, StoreKv,
};
use kiln_program::{
    Activation, Builder, Cache, CachedValue, Capacity, FloatType, Format, KvFormat, Limits, Matrix,
    Network, NetworkBuilder, PAGE_TOKENS, PageId, Pool, Random, Recurrence, Result, Sequence,
    SlotId, Space, State, Step, Value,
};
use std::ops::Range;
use std::sync::Arc;

pub const WIDTH: usize = 64;
/// Past the first block of attention.
pub const TOKENS: usize = 280;
const SEQUENCES: usize = 3;
const PAGES: usize = TOKENS.div_ceil(PAGE_TOKENS);

pub const AFFINE4: Format = Format::Affine { bits: 4, group: 32, scale_type: FloatType::Bf16 };

pub fn limits(kv_format: KvFormat) -> Limits {
    let (step_rows, sequences) = (TOKENS + 64, SEQUENCES);
    Limits { step_rows, output_rows: 1, sequences, context: TOKENS, kv_format, drafts: true }
}

pub fn capacity() -> Capacity {
    Capacity { pages: vec![SEQUENCES * PAGES; 2], slots: SEQUENCES, media_rows: 0 }
}

struct Layers<'a> {
    p: Builder<'a>,
    format: Format,
    random: Random,
}

/// Takes rows of [`WIDTH`] as its input, and keeps its last value.
pub fn build(format: Format) -> Result<Network> {
    let mut network = NetworkBuilder::default();
    let mut layers = Layers { p: network.decoder(), format, random: Random::new(1) };
    let mut x = layers.p.input(Space::Step, WIDTH);
    x = layers.attention(x, Pool::Full, CachedValue::Separate)?;
    x = layers.recurrent(x)?;
    x = layers.attention(x, Pool::Window(37), CachedValue::Separate)?;
    x = layers.experts(x)?;
    x = layers.attention(x, Pool::Full, CachedValue::KeyPrefix(32))?;
    layers.p.keep(x);
    Ok(network.finish())
}

impl Layers<'_> {
    fn matrix(&mut self, shape: [usize; 2]) -> Result<Matrix> {
        let name = self.random.bits().to_string();
        Matrix::random(&name, shape, self.format, (shape[1] as f32).sqrt().recip())
    }

    fn linear(&mut self, input: Value, outputs: usize, residual: Option<Value>) -> Result<Value> {
        let weight = self.matrix([outputs, input.width])?;
        self.p.linear(input, weight, residual)
    }

    fn attention(&mut self, x: Value, pool: Pool, value: CachedValue) -> Result<Value> {
        let (heads, key_width) = (2, 40);
        let shape = Cache { pool: self.p.pool(pool), heads: 1, key_width, value };
        let cache = self.p.cache(shape);
        let rotation = |first| Rotation { first, second: first + 4, frequency: 0.3, axis: 0 };
        let rope = Some(Arc::new(Rope { rotations: (32..36).map(rotation).collect(), scale: 1.0 }));

        let normed = self.p.push(Norm::rms(x, None, 1e-6))?;
        let stored = self.linear(normed, 2 * key_width, None)?;
        let (key, stored) = (stored.columns(0, key_width), stored.columns(key_width, key_width));
        let value = (value == CachedValue::Separate).then_some(stored);
        let store = StoreKv { cache, key, value, key_norm: None, value_norm: None, rope };
        self.p.store(store.clone())?;
        let weight = self.matrix([heads * key_width, WIDTH / heads])?;
        let query = self.p.push(HeadLinear { input: normed, weight, heads, carried: 0 })?;
        let attention = Attention { rope: store.rope, ..Attention::causal(cache, query, 0.2) };
        let attended = self.p.push(attention)?;
        self.linear(attended.columns(0, WIDTH), WIDTH, Some(x))
    }

    fn recurrent(&mut self, x: Value) -> Result<Value> {
        let state = self.p.state(State::Convolution { channels: WIDTH, taps: 4 });
        let (weight, activation) = (self.random.vector(4 * WIDTH, 0.0, 0.5), Activation::Silu);
        let mixed =
            self.p.push(CausalConvolution { state, input: x, weight, bias: None, activation })?;
        let shape = State::Delta { key_heads: 1, value_heads: 2, key_width: 12, value_width: 32 };
        let state = self.p.state(shape);
        let recalled = self.p.push(GatedDelta {
            state,
            query: mixed.columns(0, 12),
            key: mixed.columns(12, 12),
            value: mixed,
            decay: x.columns(0, 2),
            beta: x.columns(2, 2),
            decay_rate: self.random.vector(2, 0.1, 0.02),
            decay_bias: self.random.vector(2, 0.0, 0.5),
            tiled: false,
        })?;
        self.linear(recalled, WIDTH, Some(x))
    }

    fn experts(&mut self, x: Value) -> Result<Value> {
        let (experts, logits) = (5, self.linear(x, 5, None)?);
        let routing = self.p.push(Route {
            shared: None,
            logits,
            scoring: Scoring::Softmax,
            chosen: 2,
            selection_bias: None,
            groups: None,
            normalize: true,
            scale: 1.0,
            expert_scales: None,
        })?;
        let main = self.matrix([experts * WIDTH, WIDTH])?.into();
        let gate = Some(self.matrix([experts * WIDTH, WIDTH])?.into());
        let projection = Projection { main, gate, activation: Activation::Silu };
        let input = self.p.push(ExpertLinear { input: x, routing, experts, projection })?;
        self.p.push(Combine { input, routing, shared: None, shared_gate: None, residual: Some(x) })
    }
}

/// Some tokens of a sequence, which has pages and a slot of its own.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub sequence: usize,
    pub tokens: Range<usize>,
    pub replay: usize,
    pub tentative: usize,
    /// So many of the last rows have other inputs than the sequence's own, as a bad draft has.
    pub wrong: usize,
}

pub fn span(sequence: usize, tokens: Range<usize>) -> Span {
    Span { sequence, tokens, ..Span::default() }
}

pub fn step(spans: &[Span]) -> Step {
    let mut step = Step { inputs: vec![Vec::new()], ..Step::default() };
    for &Span { sequence, ref tokens, replay, tentative, wrong } in spans {
        let first = step.positions.len();
        for token in tokens.clone() {
            let seed = sequence * TOKENS + token;
            let seed = if token + wrong < tokens.end { seed } else { !seed };
            step.inputs[0].extend(Random::new(seed as u64).vector(WIDTH, 0.0, 1.0).iter());
            // Some rows have an outlier, which int8 kernels treat apart.
            if seed % 3 == 0 {
                *step.inputs[0].last_mut().unwrap() *= 300.0;
            }
            step.positions.push([token as u32; 3]);
        }
        let pages = (0..PAGES).map(|page| PageId((page * SEQUENCES + sequence) as u32)).collect();
        let destination = SlotId(sequence as u32);
        let source = (tokens.start > 0).then_some(destination);
        step.sequences.push(Sequence {
            rows: first..step.positions.len(),
            context: tokens.start,
            pages: vec![pages; 2],
            recurrence: Some(Recurrence { source, destination, replay, tentative }),
            two_way: Vec::new(),
        });
    }
    step
}
