//! A small network with the ops and formats of today's common models, for when none is given.

use kiln_program::op::{
    Attention, CausalConvolution, Combine, Embed, EmbedIndex, ExpertLinear, GatedDelta, HeadNorm,
    Norm, Projection, Rope, Rotation, Route, Scoring, StoreKv,
};
use kiln_program::{
    Activation, Builder, Cache, CachedValue, FloatType, Format, KvFormat, Limits, Matrix, Network,
    NetworkBuilder, Pool, Random, Result, State, Value, Vector,
};
use std::sync::Arc;

const WIDTH: usize = 512;
const HEAD: usize = 128;
const EXPERTS: usize = 16;

pub fn sample() -> Result<(Network, Limits)> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let table = matrix(1000, WIDTH)?;
    let x = p.push(Embed { table: table.clone(), index: EmbedIndex::Token, scale: 1.0 })?;
    let x = attention(p, x)?;
    let x = delta(p, x)?;
    let x = experts(p, x)?;
    let x = p.output_rows(x)?;
    let x = norm(p, x)?;
    let logits = p.linear(x, table, None)?;
    p.set_logits(logits)?;
    let limits = Limits {
        step_rows: 256,
        output_rows: 16,
        sequences: 8,
        context: 1024,
        kv_format: KvFormat::F16,
        drafts: true,
    };
    Ok((network.finish(), limits))
}

fn matrix(rows: usize, columns: usize) -> Result<Matrix> {
    let format = Format::Affine { bits: 4, group: 64, scale_type: FloatType::Bf16 };
    Matrix::random("sample", [rows, columns], format, 0.04)
}

fn vector(length: usize) -> Vector {
    Random::new(length as u64).vector(length, 1.0, 0.2)
}

fn norm(p: &mut Builder, x: Value) -> Result<Value> {
    p.push(Norm::rms(x, vector(x.width), 1e-6))
}

fn attention(p: &mut Builder, x: Value) -> Result<Value> {
    let pool = p.pool(Pool::Full);
    let cache = p.cache(Cache { pool, heads: 1, key_width: HEAD, value: CachedValue::Separate });
    let rotation = |first: usize| Rotation {
        first,
        second: first + HEAD / 2,
        frequency: 1e6f32.powf(-2.0 * first as f32 / HEAD as f32),
        axis: 0,
    };
    let rope =
        Some(Arc::new(Rope { rotations: (0..HEAD / 2).map(rotation).collect(), scale: 1.0 }));
    let head_norm = Some(HeadNorm { width: HEAD, weight: Some(vector(HEAD)), eps: 1e-6 });
    let h = norm(p, x)?;
    let all = p.linear(h, matrix(WIDTH + 2 * HEAD, WIDTH)?, None)?;
    let (key, value) = (all.columns(WIDTH, HEAD), Some(all.columns(WIDTH + HEAD, HEAD)));
    let key_norm = head_norm.clone();
    p.store(StoreKv { cache, key, value, key_norm, value_norm: None, rope: rope.clone() })?;
    let plain = Attention::causal(cache, all.columns(0, WIDTH), (HEAD as f32).sqrt().recip());
    let mixed = p.push(Attention { query_norm: head_norm, rope, ..plain })?;
    p.linear(mixed, matrix(WIDTH, WIDTH)?, Some(x))
}

fn delta(p: &mut Builder, x: Value) -> Result<Value> {
    let state = p.state(State::Convolution { channels: WIDTH, taps: 4 });
    let (weight, activation) = (vector(4 * WIDTH), Activation::Silu);
    let h = p.push(CausalConvolution { state, input: x, weight, bias: None, activation })?;
    let shape = State::Delta { key_heads: 1, value_heads: 2, key_width: HEAD, value_width: HEAD };
    let state = p.state(shape);
    let mixed = p.push(GatedDelta {
        state,
        query: h.columns(0, HEAD),
        key: h.columns(HEAD, HEAD),
        value: h.columns(2 * HEAD, 2 * HEAD),
        decay: x.columns(0, 2),
        beta: x.columns(2, 2),
        decay_rate: vector(2),
        decay_bias: vector(2),
        tiled: false,
    })?;
    let gate = Some(x.columns(0, 2 * HEAD));
    let mixed = p.push(Norm { group: HEAD, gate, ..Norm::rms(mixed, vector(HEAD), 1e-6) })?;
    p.linear(mixed, matrix(WIDTH, 2 * HEAD)?, Some(x))
}

fn experts(p: &mut Builder, x: Value) -> Result<Value> {
    let input = norm(p, x)?;
    let logits = p.linear(input, matrix(EXPERTS, WIDTH)?, None)?;
    let routing = p.push(Route {
        logits,
        scoring: Scoring::Softmax,
        chosen: 2,
        selection_bias: None,
        groups: None,
        normalize: true,
        scale: 1.0,
        expert_scales: None,
        shared: None,
    })?;
    let projection = Projection {
        main: matrix(EXPERTS * HEAD, WIDTH)?.into(),
        gate: Some(matrix(EXPERTS * HEAD, WIDTH)?.into()),
        activation: Activation::Silu,
    };
    let input = p.push(ExpertLinear { input, routing, experts: EXPERTS, projection })?;
    let projection = matrix(EXPERTS * WIDTH, HEAD)?.into();
    let input = p.push(ExpertLinear { input, routing, experts: EXPERTS, projection })?;
    p.push(Combine { input, routing, shared: None, shared_gate: None, residual: Some(x) })
}
