//! Whole layers, where backends fuse ops, reuse buffers and feed picked tokens back in.

use super::{AFFINE4, BF16, Table, matrix};
use crate::rig::{Rig, span};
use crate::{Sensitivity, Size, Trial};
use kiln_program::op::{
    Attention, Embed, EmbedIndex, HeadNorm, Norm, Projection, Rope, Rotation, StoreKv,
};
use kiln_program::pick::{Edit, Pick};
use kiln_program::{
    Activation, Builder, Cache, CachedValue, Format, NetworkBuilder, Pool, Random, Result, Token,
    TokenId, Value,
};
use std::sync::Arc;

#[derive(Clone, Copy)]
struct Shape {
    format: Format,
    width: usize,
    inner: usize,
    heads: usize,
    cache_heads: usize,
    head_width: usize,
    vocabulary: usize,
}

pub fn add(table: &mut Table) {
    let small = |format| Shape {
        format,
        width: 192,
        inner: 320,
        heads: 6,
        cache_heads: 2,
        head_width: 64,
        vocabulary: 1001,
    };
    let (width, inner, heads, cache_heads, head_width) = (4096, 12288, 32, 8, 128);
    for (size, shape) in [
        (Size::Small, small(BF16)),
        (Size::Small, small(AFFINE4)),
        (Size::Real, Shape { vocabulary: 262_144, ..small(AFFINE4) }),
        (Size::Huge, Shape { width, inner, heads, cache_heads, head_width, ..small(AFFINE4) }),
    ] {
        let Shape { format, width, vocabulary, .. } = shape;
        let name = format!("dense network {format} {width} x {vocabulary}");
        table.add(name, size, Sensitivity::Network, move || dense(shape));
    }
}

fn norm(p: &mut Builder, input: Value, name: &str) -> Result<Value> {
    p.push(Norm::rms(input, Random::named(name).vector(input.width, 1.0, 0.2), 1e-6))
}

fn layer(p: &mut Builder, x: Value, shape: Shape, rope: &Arc<Rope>, name: &str) -> Result<Value> {
    let Shape { format, width, inner, heads, cache_heads, head_width, .. } = shape;
    let weight = |part: &str, shape| matrix(&format!("{name}.{part}"), shape, format);
    let (queries, keys) = (heads * head_width, cache_heads * head_width);
    let parts =
        [weight("q", [queries, width])?, weight("k", [keys, width])?, weight("v", [keys, width])?];
    let normed = norm(p, x, name)?;
    let [query, key, value] = p.linears(normed, parts.map(Into::into))?;

    let pool = p.pool(Pool::Full);
    let cache =
        Cache { pool, heads: cache_heads, key_width: head_width, value: CachedValue::Separate };
    let cache = p.cache(cache);
    let gains = Some(Random::named(name).vector(head_width, 1.0, 0.2));
    let head_norm = Some(HeadNorm { width: head_width, weight: gains, eps: 1e-6 });
    let (key_norm, rope) = (head_norm.clone(), Some(rope.clone()));
    p.store(StoreKv {
        cache,
        key,
        value: Some(value),
        key_norm,
        value_norm: None,
        rope: rope.clone(),
    })?;
    let causal = Attention::causal(cache, query, (head_width as f32).sqrt().recip());
    let attended = p.push(Attention { query_norm: head_norm, rope, ..causal })?;
    let x = p.linear(attended, weight("o", [width, queries])?, Some(x))?;

    let (main, gate) =
        (weight("up", [inner, width])?.into(), weight("gate", [inner, width])?.into());
    let normed = norm(p, x, "mlp")?;
    let gated = Projection { main, gate: Some(gate), activation: Activation::Silu };
    let hidden = p.linear(normed, gated, None)?;
    p.linear(hidden, weight("down", [width, inner])?, Some(x))
}

fn dense(shape: Shape) -> Result<Trial> {
    let Shape { format, width, head_width, vocabulary, .. } = shape;
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let pairs = head_width / 2;
    let rotation = |first: usize| {
        let frequency = 1e4f32.powf(-(first as f32) / pairs as f32);
        Rotation { first, second: first + pairs, frequency, axis: 0 }
    };
    let rope = Arc::new(Rope { rotations: (0..pairs).map(rotation).collect(), scale: 1.0 });
    let table = matrix("embedding", [vocabulary, width], format)?;
    let scale = (width as f32).sqrt();
    let mut x = p.push(Embed { table: table.clone(), index: EmbedIndex::Token, scale })?;
    for name in ["first", "second"] {
        x = layer(p, x, shape, &rope, name)?;
    }
    let outputs = p.output_rows(x)?;
    let normed = norm(p, outputs, "final")?;
    let logits = p.linear(normed, table, None)?;
    p.set_logits(logits)?;

    // A large bias decides each pick, so that rounding cannot.
    let forced = |row: u32, token: usize| {
        let edits = vec![Edit { token: TokenId(token as u32), penalty: 1.0, offset: 1e4 }];
        (row, Pick { edits, return_logits: true, ..Pick::default() })
    };
    let known = |count: u32| (0..count).map(|index| Token::Known(TokenId(index * 13 % 1000)));
    let mut rig = Rig::new(network);
    rig.step(&[span(0, 0, 20)]).tokens = known(20).collect();
    rig.step(&[span(0, 20, 45), span(1, 0, 3)]).tokens = known(48).collect();
    rig.pick([forced(44, vocabulary - 1), forced(47, 5)]);
    rig.step(&[span(1, 3, 1), span(0, 65, 1)]).tokens = vec![Token::Picked(1), Token::Picked(0)];
    rig.pick([forced(0, 77), forced(1, 900)]);
    rig.step(&[span(0, 66, 1)]).tokens = vec![Token::Picked(1)];
    rig.pick([forced(0, 3)]);
    rig.step(&[span(0, 67, 5)]).tokens = [Token::Picked(0)].into_iter().chain(known(4)).collect();
    rig.pick((0..5).map(|row| forced(row, 10 * row as usize)));
    Ok(rig.finish())
}
