//! What encoders add: gathered rows, two-way attention, cross-attention and the media store.

use super::Table;
use crate::rig::{Rig, misaligned, span};
use crate::{Sensitivity, Size, Trial};
use kiln_program::op::{
    Attention, GatherRows, Join, RowTable, Splice, SpliceMedia, StoreKv, StoreMedia, Visibility,
};
use kiln_program::{
    Builder, Cache, CacheId, CachedValue, KvFormat, NO_ROW, NetworkBuilder, PAGE_TOKENS, Pool,
    Result, Space, Value,
};

pub fn add(table: &mut Table) {
    table.add("gather and splice rows", Size::Small, Sensitivity::Exact, media);
    for (size, heads, width, rows) in
        [(Size::Small, 2, 72, 83), (Size::Small, 3, 32, 50), (Size::Real, 2, 64, 1500)]
    {
        let name = format!("encoder and cross attention {heads}x{width} over {rows}");
        table.add(name, size, Sensitivity::HalfCache, move || attention(heads, width, rows));
    }
    for (size, radius, rows) in [(Size::Small, 19, 90), (Size::Real, 64, 700)] {
        let name = format!("encoder attention within {radius} over {rows}");
        table.add(name, size, Sensitivity::HalfCache, move || local_attention(radius, rows));
    }
}

fn media() -> Result<Trial> {
    const WIDTH: usize = 37;
    let mut network = NetworkBuilder::default();
    let p = &mut network.encoder(40);
    let (encoder, merged) = (p.id(), p.extra_space(10));
    let input = misaligned(p, WIDTH);
    for (join, column) in [(Join::SideBySide, WIDTH), (Join::Sum, 0)] {
        let table = RowTable::Given(0);
        let input = p.push(GatherRows { input, space: merged, table, taps: 3, join })?;
        p.keep(input);
        p.store(StoreMedia { input, table: RowTable::Given(1), column })?;
    }
    let p = &mut network.decoder();
    let input = misaligned(p, WIDTH);
    for (mode, column) in [(Splice::Replace, 0), (Splice::Add, 2 * WIDTH)] {
        let output = p.push(SpliceMedia { input, column, mode })?;
        p.keep(output);
    }

    let mut rig = Rig::new(network);
    let taps = vec![NO_ROW, 0, 1, 22, 3, 3, 7, 21, NO_ROW];
    rig.step_of(encoder, &[span(0, 0, 23)], &[3]).tables = vec![taps, vec![31, 0, 9]];
    rig.step(&[span(0, 0, 2)]);
    rig.step_of(encoder, &[span(0, 0, 2)], &[1]).tables = vec![vec![1, 0, 1], vec![4]];
    rig.step(&[span(0, 0, 4), span(1, 0, 2)]).media_rows = vec![NO_ROW, 9, 31, NO_ROW, 4, 0];
    rig.step(&[span(0, 4, 1)]).media_rows = vec![9];
    rig.step(&[span(0, 5, 1)]);
    Ok(rig.finish())
}

fn attention(heads: usize, width: usize, rows: usize) -> Result<Trial> {
    let store = |p: &mut Builder, pool: Pool, input: Value| -> Result<CacheId> {
        let pool = p.pool(pool);
        let cache = p.cache(Cache { pool, heads, key_width: width, value: CachedValue::Separate });
        let part = |index: usize| input.columns(index * heads * width, heads * width);
        let (key, value) = (part(1), Some(part(2)));
        p.store(StoreKv { cache, key, value, key_norm: None, value_norm: None, rope: None })?;
        Ok(cache)
    };
    let scale = 2.0 / (width as f32).sqrt();
    let mut network = NetworkBuilder::default();
    let p = &mut network.encoder(rows);
    let (encoder, input) = (p.id(), p.input(Space::Step, 3 * heads * width));
    let pages = (3 * rows.div_ceil(PAGE_TOKENS)).next_multiple_of(8) + 8;
    let scratch = store(p, Pool::Scratch { pages }, input)?;
    let causal = Attention::causal(scratch, input.columns(0, heads * width), scale);
    let output = p.push(Attention { visibility: Visibility::Whole, ..causal })?;
    p.keep(output);
    let source = store(p, Pool::Source { tokens: rows }, input)?;
    let p = &mut network.decoder();
    let query = p.input(Space::Step, heads * width);
    let output = p.push(Attention::causal(source, query, scale))?;
    p.keep(output);

    let mut rig = Rig::new(network);
    // Caches that encoders write are never compressed.
    rig.kv_format = KvFormat::Turbo { key_bits: 4, value_bits: 2 };
    rig.step_of(encoder, &[span(0, 0, rows)], &[]);
    rig.step_of(encoder, &[span(1, 0, rows)], &[]);
    rig.step_of(encoder, &[span(2, 0, 21), span(3, 0, 1), span(4, 0, 5)], &[]);
    rig.step(&[span(0, 0, 4), span(1, 0, 35)]);
    rig.step(&[span(1, 35, 1), span(0, 4, 1)]);
    rig.step(&[span(0, 5, 1)]);
    Ok(rig.finish())
}

/// Three query heads share one cache head.
fn local_attention(radius: usize, rows: usize) -> Result<Trial> {
    const WIDTH: usize = 64;
    let mut network = NetworkBuilder::default();
    let p = &mut network.encoder(rows);
    let (encoder, input) = (p.id(), p.input(Space::Step, 5 * WIDTH));
    let pages = (3 * rows.div_ceil(PAGE_TOKENS)).next_multiple_of(8) + 8;
    let pool = p.pool(Pool::Scratch { pages });
    let cache = p.cache(Cache { pool, heads: 1, key_width: WIDTH, value: CachedValue::Separate });
    let (key, value) = (input.columns(0, WIDTH), Some(input.columns(WIDTH, WIDTH)));
    p.store(StoreKv { cache, key, value, key_norm: None, value_norm: None, rope: None })?;
    let causal = Attention::causal(cache, input.columns(2 * WIDTH, 3 * WIDTH), 0.25);
    let output = p.push(Attention { visibility: Visibility::Within(radius), ..causal })?;
    p.keep(output);

    let mut rig = Rig::new(network);
    rig.step_of(encoder, &[span(0, 0, rows)], &[]);
    rig.step_of(encoder, &[span(1, 0, radius + 2), span(2, 0, 1), span(3, 0, 5)], &[]);
    Ok(rig.finish())
}
