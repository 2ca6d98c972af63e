//! Several residual streams, and hashed embeddings.

use super::{BF16, Table, affine, matrix};
use crate::rig::{Rig, misaligned};
use crate::{Sensitivity::Exact, Size, Trial};
use kiln_program::op::{EmbedNgrams, MergeStreams, SpreadStreams};
use kiln_program::{FloatType, Format, NetworkBuilder, Random, Result};

pub fn add(table: &mut Table) {
    for (size, count, width) in [(Size::Small, 3, 131), (Size::Real, 4, 2560)] {
        table.add(format!("streams {count} x {width}"), size, Exact, move || streams(count, width));
    }
    let affine4 = affine(4, 32, FloatType::Bf16);
    for (size, format, width, sizes) in [
        (Size::Small, affine4, 160, &[101, 103, 107, 109][..]),
        (Size::Small, BF16, 7, &[70_001, 3]),
        (Size::Huge, affine4, 32, &[11, 20_000_003]),
    ] {
        let name = format!("embed n-grams {format} from {sizes:?}");
        table.add(name, size, Exact, move || ngrams(format, width, sizes));
    }
}

fn streams(streams: usize, width: usize) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let [all, weights, input, gates] =
        [streams * width, streams * width, width, streams].map(|width| misaligned(p, width));
    let merged = p.push(MergeStreams { input: all, weights, streams })?;
    p.keep(merged);
    for (gates, residual) in [(None, None), (Some(gates), None), (Some(gates), Some(all))] {
        let spread = p.push(SpreadStreams { input, streams, gates, scale: 2.0, residual })?;
        p.keep(spread);
    }
    Ok(Rig::plain(network, &[19, 1], 1.0))
}

fn ngrams(format: Format, width: usize, sizes: &[u32]) -> Result<Trial> {
    const SEPARATOR: u32 = 248_044;
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let mut random = Random::new(12);
    let op = EmbedNgrams {
        table: matrix("table", [sizes.iter().sum::<u32>() as usize + 5, width], format)?,
        tokens: misaligned(p, 3),
        separator: SEPARATOR,
        multipliers: (0..3).map(|_| random.bits() >> 19 | 1).collect(),
        sizes: sizes.into(),
    };
    let output = p.push(op)?;
    p.keep(output);
    let mut trial = Rig::plain(network, &[40, 1], 1.0);
    for token in trial.steps.iter_mut().flat_map(|(_, step, _)| &mut step.inputs[0]) {
        let id = if random.below(4) == 0 { SEPARATOR } else { random.below(248_320) as u32 };
        *token = id as f32 - SEPARATOR as f32;
    }
    Ok(trial)
}
