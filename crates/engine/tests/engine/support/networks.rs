//! Tiny random networks, with one layer for each kind of cache.

use kiln_program::op::{
    Attention, CausalConvolution, Embed, EmbedIndex, GatedDelta, Norm, Rope, Rotation, RowTable,
    Splice, SpliceMedia, StoreKv, StoreMedia, Visibility,
};
use kiln_program::{
    Activation, Builder, Cache, CacheId, CachedValue, FloatType, Format, Matrix, Network,
    NetworkBuilder, Pool, Random, Result, Space, State, Value,
};
use std::sync::Arc;

pub const VOCABULARY: usize = 70;
pub const WIDTH: usize = 8;
pub const SOURCE_TOKENS: usize = 20;

/// The most rows in an encoder's step.
pub const ENCODER_ROWS: usize = 24;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layer {
    Full,
    Window(usize),
    Latent,
    Recurrent,
    /// Splices in the rows of an encoder.
    Media,
    /// Attends to a source, which an encoder writes.
    Cross,
}

pub const DENSE: &[Layer] = &[Layer::Full];
pub const WINDOWED: &[Layer] = &[Layer::Window(24), Layer::Full];
pub const HYBRID: &[Layer] = &[Layer::Recurrent, Layer::Full];
pub const LATENT: &[Layer] = &[Layer::Latent];
pub const ONLY_WINDOWS: &[Layer] = &[Layer::Window(24), Layer::Window(5)];
pub const TEXT_KINDS: [&[Layer]; 5] = [DENSE, WINDOWED, HYBRID, LATENT, ONLY_WINDOWS];

/// At most one layer may bring an encoder, which is then program 1.
pub fn network(layers: &[Layer]) -> Network {
    build(layers, VOCABULARY).unwrap()
}

pub fn build(layers: &[Layer], vocabulary: usize) -> Result<Network> {
    let mut network = NetworkBuilder::default();
    let table = matrix("embedding", vocabulary, 1.0)?;
    let mut x = network.decoder().push(Embed { table, index: EmbedIndex::Token, scale: 1.0 })?;
    for (index, layer) in layers.iter().enumerate() {
        let p = &mut network.decoder();
        let h = p.linear(x, matrix(&format!("layer {index}"), 3 * WIDTH + 2, 0.4)?, None)?;
        let mixed = match *layer {
            Layer::Full => attention(p, h, Pool::Full, CachedValue::Separate)?,
            Layer::Window(window) => attention(p, h, Pool::Window(window), CachedValue::Separate)?,
            Layer::Latent => attention(p, h, Pool::Full, CachedValue::KeyPrefix(WIDTH))?,
            Layer::Recurrent => recurrent(p, h)?,
            Layer::Media => media(&mut network, x)?,
            Layer::Cross => cross(&mut network, h)?,
        };
        x = network.decoder().add(x, mixed)?;
    }
    let p = &mut network.decoder();
    p.keep(x);
    let x = p.output_rows(x)?;
    let x = p.push(Norm::rms(x, None, 1e-6))?;
    let logits = p.linear(x, matrix("head", vocabulary, 0.6)?, None)?;
    p.set_logits(logits)?;
    Ok(network.finish())
}

fn matrix(name: &str, rows: usize, deviation: f32) -> Result<Matrix> {
    Matrix::random(name, [rows, WIDTH], Format::Float(FloatType::F32), deviation)
}

fn part(h: Value, index: usize) -> Value {
    h.columns(index * WIDTH, WIDTH)
}

fn store(
    p: &mut Builder,
    h: Value,
    pool: Pool,
    value: CachedValue,
    rope: Option<Arc<Rope>>,
) -> Result<CacheId> {
    let pool = p.pool(pool);
    let cache = p.cache(Cache { pool, heads: 1, key_width: WIDTH, value });
    let value = (value == CachedValue::Separate).then(|| part(h, 2));
    p.store(StoreKv { cache, key: part(h, 1), value, key_norm: None, value_norm: None, rope })?;
    Ok(cache)
}

fn attention(p: &mut Builder, h: Value, pool: Pool, value: CachedValue) -> Result<Value> {
    let rotation = |axis| Rotation { first: axis, second: axis + 4, frequency: 0.3, axis };
    let rope = Some(Arc::new(Rope { rotations: (0..3).map(rotation).collect(), scale: 1.0 }));
    let cache = store(p, h, pool, value, rope.clone())?;
    let visibility = Visibility::TwoWaySpans;
    p.push(Attention { rope, visibility, ..Attention::causal(cache, part(h, 0), 0.7) })
}

fn recurrent(p: &mut Builder, h: Value) -> Result<Value> {
    let random = &mut Random::named("recurrent");
    let state = p.state(State::Convolution { channels: h.width, taps: 3 });
    let (weight, activation) = (random.vector(3 * h.width, 0.0, 0.6), Activation::Identity);
    let h = p.push(CausalConvolution { state, input: h, weight, bias: None, activation })?;
    let shape = State::Delta { key_heads: 1, value_heads: 1, key_width: WIDTH, value_width: WIDTH };
    let state = p.state(shape);
    p.push(GatedDelta {
        state,
        query: part(h, 0),
        key: part(h, 1),
        value: part(h, 2),
        decay: h.columns(3 * WIDTH, 1),
        beta: h.columns(3 * WIDTH + 1, 1),
        decay_rate: random.vector(1, 0.02, 0.0),
        decay_bias: random.vector(1, 0.0, 0.0),
        tiled: false,
    })
}

fn media(network: &mut NetworkBuilder, x: Value) -> Result<Value> {
    let encoder = &mut network.encoder(ENCODER_ROWS);
    let input = encoder.input(Space::Step, WIDTH);
    encoder.store(StoreMedia { input, table: RowTable::Given(0), column: 0 })?;
    network.decoder().push(SpliceMedia { input: x, column: 0, mode: Splice::Replace })
}

fn cross(network: &mut NetworkBuilder, h: Value) -> Result<Value> {
    let encoder = &mut network.encoder(ENCODER_ROWS);
    let input = encoder.input(Space::Step, WIDTH);
    encoder.keep(input);
    let encoded = encoder.linear(input, matrix("encoder", 3 * WIDTH, 0.4)?, None)?;
    let pool = Pool::Source { tokens: SOURCE_TOKENS };
    let cache = store(encoder, encoded, pool, CachedValue::Separate, None)?;
    network.decoder().push(Attention::causal(cache, part(h, 0), 0.7))
}
