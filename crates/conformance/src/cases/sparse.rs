//! An indexer's scores, and the selection of the best. Sparse attention is among attention's cases.

use super::Table;
use crate::rig::{Rig, misaligned, span};
use crate::{Sensitivity, Size, Trial};
use kiln_program::op::{HeadNorm, IndexScores, Rope, Rotation, SelectGroups};
use kiln_program::{
    Cache, CachedValue, KvFormat, NetworkBuilder, PAGE_TOKENS, Pool, Random, Result,
};
use std::sync::Arc;

pub fn add(table: &mut Table) {
    for (size, heads, width, group, depth) in [
        (Size::Small, 3, 64, 4, 1200),
        (Size::Small, 9, 32, 1, 2400),
        (Size::Small, 5, 96, 16, 160),
        (Size::Real, 4, 128, 4, 65536),
        (Size::Real, 16, 256, 4, 4096),
    ] {
        let name = format!("index scores {heads} x {width}, sparse by {group}, {depth} deep");
        table.add(name, size, Sensitivity::HalfCache, move || scores(heads, width, group, depth));
    }
    for (size, count, group, depth) in
        [(Size::Small, 5, 4, 1200), (Size::Small, 70, 1, 4800), (Size::Real, 512, 4, 65536)]
    {
        let name = format!("select {count} groups, sparse by {group}, {depth} deep");
        table.add(name, size, Sensitivity::Exact, move || select(count, group, depth));
    }
}

fn scores(heads: usize, width: usize, group: usize, depth: usize) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let mut random = Random::new(11);
    let mut norm = || HeadNorm { width, weight: Some(random.vector(width, 1.0, 0.2)), eps: 1e-6 };
    let pairs = width / 4;
    let rotation = |pair: usize| {
        let frequency = 1e4f32.powf(-(pair as f32) / pairs as f32);
        Rotation { first: pair, second: pair + pairs, frequency, axis: pair % 3 }
    };
    let (pool, value) = (p.pool(Pool::Full), CachedValue::Absent);
    let op = IndexScores {
        cache: p.cache(Cache { pool, heads: 1, key_width: width / group, value }),
        query: misaligned(p, heads * width),
        key: misaligned(p, width),
        query_norm: norm(),
        key_norm: norm(),
        rope: Arc::new(Rope { rotations: (0..pairs).map(rotation).collect(), scale: 1.1 }),
        group,
        groups: depth / group + 7,
    };
    let output = p.push(op)?;
    p.keep(output);
    let mut rig = history(network, depth);
    // Which must leave this cache as it is.
    rig.kv_format = KvFormat::Turbo { key_bits: 4, value_bits: 2 };
    Ok(rig.finish())
}

fn select(count: usize, group: usize, depth: usize) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let scores = misaligned(p, depth / group + 7);
    let output = p.push(SelectGroups { scores, group, count })?;
    p.keep(output);
    let mut trial = history(network, depth).finish();
    // Many ties, none but ties, and scores that differ only in their last bits.
    let changes: [fn(f32) -> f32; 4] = [|x| x, f32::round, |_| 0.0, |x| 1.0 + 1e-4 * x];
    for (_, step, _) in &mut trial.steps {
        let width = step.inputs[0].len() / step.positions.len();
        for (row, change) in step.inputs[0].chunks_mut(width).zip(changes.iter().cycle()) {
            row.iter_mut().for_each(|x| *x = change(*x));
        }
    }
    Ok(trial)
}

fn history(network: NetworkBuilder, depth: usize) -> Rig {
    let mut rig = Rig::new(network);
    rig.step(&[span(0, 0, 96), span(1, 0, 1), span(2, 0, 6)]);
    let filled = rig.table(0, 0).clone();
    rig.step(&[span(1, 1, 30), span(2, 6, 1), span(0, 96, 3)]);
    // A draft, and then rows in the places of the rejected ones.
    rig.step(&[span(1, 31, 5)]);
    rig.step(&[span(1, 33, 3)]);
    // A deep context repeats the pages of a short one.
    let pages = (0..depth / PAGE_TOKENS).map(|_| filled[rig.random.below(filled.len())]);
    *rig.table(3, 0) = pages.collect();
    rig.step(&[span(3, depth, 1)]);
    rig.step(&[span(2, 7, 1), span(3, depth + 1, 12)]);
    rig
}
