//! The cache write and paged attention, over mixes of short and long spans.

use super::Table;
use crate::rig::{Rig, Span, misaligned, span};
use crate::{Sensitivity, Size, Trial};
use kiln_program::op::{
    Attention, HeadNorm, Rope, Rotation, SelectGroups, Selection, StoreKv, Visibility,
};
use kiln_program::{
    Cache, CachedValue, KvFormat, NetworkBuilder, PAGE_TOKENS, PageId, Pool, Random, Result, Space,
    Step,
};
use std::sync::Arc;

#[derive(Clone, Copy)]
struct Shape {
    heads: usize,
    cache_heads: usize,
    width: usize,
    value: CachedValue,
    pool: Pool,
    kv_format: KvFormat,
    /// Norms, a soft cap, sinks, a gate, three axes, two-way spans and misaligned inputs.
    extras: bool,
    /// Of the extras only the norms of queries and keys, as Qwen3 has.
    normed: bool,
    /// And its gate, as Qwen3.5 has.
    gated: bool,
    /// The tokens of a group, and how many groups a row selects from how many.
    sparse: Option<[usize; 3]>,
}

fn shape(heads: usize, cache_heads: usize, width: usize) -> Shape {
    let (value, pool, kv_format) = (CachedValue::Separate, Pool::Full, KvFormat::F16);
    Shape {
        heads,
        cache_heads,
        width,
        value,
        pool,
        kv_format,
        extras: false,
        normed: false,
        gated: false,
        sparse: None,
    }
}

fn latent(heads: usize, width: usize) -> Shape {
    Shape { value: CachedValue::KeyPrefix(width), ..shape(heads, 1, width + 64) }
}

fn turbo(key_bits: u8, value_bits: u8, shape: Shape) -> Shape {
    Shape { kv_format: KvFormat::Turbo { key_bits, value_bits }, ..shape }
}

pub fn add(table: &mut Table) {
    let mut add = |size, what: &str, run: fn(Shape) -> Result<Trial>, shape: Shape| {
        let Shape { heads, cache_heads, width, pool, kv_format, .. } = shape;
        let extras = match shape {
            Shape { extras: true, .. } => " with extras",
            Shape { gated: true, .. } => " with norms and a gate",
            Shape { normed: true, .. } => " with norms",
            _ => "",
        };
        let sparse = if shape.sparse.is_some() { "sparse " } else { "" };
        let name = format!(
            "attention {kv_format} {heads}/{cache_heads}x{width} {pool:?} {sparse}{what}{extras}"
        );
        let compressed = kv_format != KvFormat::F16;
        let sensitivity =
            if compressed { Sensitivity::CompressedCache } else { Sensitivity::HalfCache };
        table.add(name, size, sensitivity, move || run(shape));
    };
    let extras = Shape { extras: true, ..shape(4, 2, 64) };
    let window = Shape { pool: Pool::Window(23), ..extras };
    let small =
        [shape(2, 2, 64), shape(6, 2, 32), shape(7, 1, 128), shape(3, 3, 96), shape(2, 1, 100)];
    for shape in small.into_iter().chain([extras, window, latent(3, 64), latent(5, 192)]) {
        add(Size::Small, "mixed", mixed, shape);
    }
    for shape in [
        turbo(8, 8, shape(2, 2, 64)),
        turbo(8, 4, shape(3, 1, 96)),
        turbo(8, 3, shape(4, 2, 128)),
        turbo(5, 2, shape(2, 1, 80)),
        // A norm rounds differently everywhere, and one key on the other side of a 4-bit border
        // moves the rows that see it by several per cent.
        turbo(4, 3, Shape { extras: false, ..window }),
        turbo(8, 8, window),
        turbo(8, 3, latent(3, 64)),
    ] {
        add(Size::Small, "mixed", mixed, shape);
    }
    for shape in [shape(16, 2, 256), shape(4, 2, 256), shape(8, 1, 512), latent(20, 512)] {
        add(Size::Real, "mixed", mixed, shape);
        add(Size::Real, "mixed", mixed, turbo(8, 3, shape));
    }
    let qwen3 = Shape { normed: true, ..shape(8, 2, 128) };
    for shape in [qwen3, turbo(8, 3, qwen3), turbo(8, 4, qwen3)] {
        add(Size::Real, "mixed", mixed, shape);
    }
    let long_window = Shape { pool: Pool::Window(1024), ..shape(4, 2, 64) };
    for shape in [shape(8, 2, 128), turbo(8, 3, shape(8, 2, 128)), long_window] {
        add(Size::Real, "32768 deep", deep, shape);
    }
    let dense_8b = Shape { normed: true, ..shape(32, 8, 128) };
    let hybrid = Shape { normed: true, gated: true, ..shape(16, 2, 256) };
    add(Size::Real, "mixed", mixed, hybrid);
    for shape in [dense_8b, Shape { extras: true, ..dense_8b }, turbo(8, 3, dense_8b), hybrid] {
        add(Size::Huge, "32768 deep", deep, shape);
        add(Size::Huge, "in a crowd", crowd, shape);
    }
    add(Size::Huge, "32768 deep", deep, latent(20, 512));

    let sparse = |sizes, shape| Shape { sparse: Some(sizes), ..shape };
    add(Size::Small, "mixed", mixed, sparse([4, 9, 40], shape(6, 2, 32)));
    add(Size::Small, "mixed", mixed, sparse([1, 70, 160], turbo(8, 3, shape(26, 1, 32))));
    let qwen4 = Shape { heads: 24, ..hybrid };
    add(Size::Real, "mixed", mixed, sparse([16, 3, 10], qwen4));
    for shape in [qwen4, turbo(8, 4, qwen4)] {
        add(Size::Real, "32768 deep", deep, sparse([4, 512, 8200], shape));
    }
    add(Size::Huge, "in a crowd", crowd, sparse([4, 200, 300], qwen4));
}

fn rope(shape: Shape) -> Arc<Rope> {
    let pairs = match shape.value {
        CachedValue::KeyPrefix(_) => 32,
        _ if shape.extras => shape.width / 4,
        _ => shape.width / 2,
    };
    let rotation = |pair: usize| {
        let (first, second) = match shape.value {
            CachedValue::KeyPrefix(latent) => (latent + 2 * pair, latent + 2 * pair + 1),
            _ => (pair, pair + pairs),
        };
        let frequency = 1e4f32.powf(-(pair as f32) / pairs as f32);
        Rotation { first, second, frequency, axis: if shape.extras { pair % 3 } else { 0 } }
    };
    let scale = if shape.extras { 1.1 } else { 1.0 };
    Arc::new(Rope { rotations: (0..pairs).map(rotation).collect(), scale })
}

fn rig(shape: Shape) -> Result<Rig> {
    let Shape { heads, cache_heads, width, value, extras, normed, gated, .. } = shape;
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let cache = Cache { pool: p.pool(shape.pool), heads: cache_heads, key_width: width, value };
    let (value_width, separate) = (cache.value_width(), value == CachedValue::Separate);
    let cache = p.cache(cache);
    let mut input = |width| if extras { misaligned(p, width) } else { p.input(Space::Step, width) };
    let (query, key) = (input(heads * width), input(cache_heads * width));
    let value = separate.then(|| input(cache_heads * width));
    let gate = (extras || gated).then(|| input(heads * value_width));

    let mut random = Random::new(4);
    let mut norm =
        |width| HeadNorm { width, weight: Some(random.vector(width, 1.0, 0.2)), eps: 1e-6 };
    let key_norm = (extras || normed || !separate).then(|| norm(value_width));
    let value_norm = extras.then_some(HeadNorm { width, weight: None, eps: 1e-6 });
    let rope = Some(rope(shape));
    let selection = shape.sparse.map(|[group, count, candidates]| {
        let scores = p.input(Space::Step, candidates);
        p.push(SelectGroups { scores, group, count }).map(|groups| Selection { groups, group })
    });
    let selection = selection.transpose()?;
    p.store(StoreKv { cache, key, value, key_norm, value_norm, rope: rope.clone() })?;
    let causal = Attention::causal(cache, query, 2.0 / (width as f32).sqrt());
    let query_norm = normed.then(|| norm(width));
    let plain = Attention { query_norm, gate: gate.filter(|_| gated), rope, selection, ..causal };
    // With extras, a second layer shares the cache.
    let fancy = extras.then(|| Attention {
        query_norm: Some(norm(width)),
        visibility: Visibility::TwoWaySpans,
        soft_cap: Some(4.0),
        sinks: Some(Random::new(5).vector(heads, 3.0, 1.0)),
        gate,
        ..plain.clone()
    });
    for op in fancy.into_iter().chain([plain]) {
        let output = p.push(op)?;
        p.keep(output);
    }
    let mut rig = Rig::new(network);
    rig.kv_format = shape.kv_format;
    Ok(rig)
}

fn mixed(shape: Shape) -> Result<Trial> {
    let mut rig = rig(shape)?;
    // A sequence that ends, and leaves its rows in the pages of the next one.
    rig.step(&[span(0, 0, 90)]);
    let first = rig.step(&[span(0, 0, 70), span(1, 0, 1), span(2, 0, 16)]);
    first.sequences[0].two_way = vec![3..40, 50..56];
    let second = rig.step(&[span(1, 1, 1), span(0, 70, 75), span(2, 16, 5), span(3, 0, 2)]);
    second.sequences[1].two_way.push(100..145);
    second.sequences[2].two_way.push(17..20);
    rig.step(&[span(0, 145, 1)]);
    rig.step(&[span(0, 146, 1), span(1, 2, 1), span(2, 21, 1), span(3, 2, 1)]);
    // A draft, and then a row in the place of a rejected one.
    rig.step(&[span(0, 147, 5)]);
    rig.step(&[span(0, 149, 1)]);
    // One sequence reads a page that another writes in the same step.
    *rig.table(5, 0) = rig.table(4, PAGE_TOKENS).clone();
    rig.step(&[span(4, 0, PAGE_TOKENS + 2), span(5, PAGE_TOKENS, 1)]);
    let mut trial = rig.finish();
    for (_, step, _) in &mut trial.steps {
        step.positions.iter_mut().for_each(|p| *p = [p[0], p[0] / 3, p[0] % 7]);
        forget_behind_window(step, shape.pool);
    }
    Ok(trial)
}

/// Long contexts at little cost: their tables repeat the pages of a short one in random order.
fn deep(shape: Shape) -> Result<Trial> {
    let mut rig = rig(shape)?;
    rig.step(&[span(0, 0, 256)]);
    let filled = rig.table(0, 0).clone();
    let contexts = [32_752, 16_384, 4_096];
    for (id, context) in (1..).zip(contexts) {
        let pages = (0..context / PAGE_TOKENS).map(|_| filled[rig.random.below(filled.len())]);
        *rig.table(id, 0) = pages.collect();
    }
    rig.step(&[span(1, contexts[0], 1)]);
    rig.step(&[span(2, contexts[1], 1), span(3, contexts[2], 40), span(1, contexts[0] + 1, 3)]);
    rig.step(&[span(1, contexts[0] + 4, 5), span(2, contexts[1] + 1, 1)]);
    rig.step(&[span(3, contexts[2] + 40, 2)]);
    let mut trial = rig.finish();
    trial.steps.iter_mut().for_each(|(_, step, _)| forget_behind_window(step, shape.pool));
    Ok(trial)
}

/// A long prefill, and then 32 streams.
fn crowd(shape: Shape) -> Result<Trial> {
    let mut rig = rig(shape)?;
    let lengths = (0..32).map(|id| (id, if id == 0 { 1100 } else { 2 * id }));
    let prompts: Vec<Span> = lengths.clone().map(|(id, length)| span(id, 0, length)).collect();
    rig.step(&prompts);
    rig.step(&lengths.map(|(id, length)| span(id, length, 1)).collect::<Vec<_>>());
    Ok(rig.finish())
}

/// Points the entries of released pages at another sequence's page.
fn forget_behind_window(step: &mut Step, pool: Pool) {
    for sequence in &mut step.sequences {
        let first = sequence.visible(sequence.rows.start, pool, Visibility::Causal).start;
        sequence.pages[0][..first / PAGE_TOKENS].fill(PageId(0));
    }
}
