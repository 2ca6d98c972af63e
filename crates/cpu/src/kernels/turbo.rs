//! TurboQuant's rotation and encoding, as [`kiln_program::turbo`] defines them, on vectors.

use super::math::{abs, clamp, round};
use crate::simd::{LANES, Simd};
use half::f16;
use kiln_program::turbo::{Codec, GROUP, LEVELS_PER_SIGMA, SIGMA_TRIALS, SIGNS, levels};

const SIGN: u32 = 1 << 31;
const GROUP_VECTORS: usize = GROUP / LANES;

/// [`SIGNS`] as factors.
const FLIPS: [f32; 32 * SIGNS.len()] = {
    let (mut flips, mut index) = ([1.0; 32 * SIGNS.len()], 0);
    while index < flips.len() {
        flips[index] -= (SIGNS[index / 32] >> (index % 32) & 1) as f32 * 2.0;
        index += 1;
    }
    flips
};

/// [`Codec::rotate`].
#[inline(always)]
pub fn spread<S: Simd>(simd: S, codec: Codec, head: &mut [f32]) {
    flip_signs(head);
    hadamard(simd, head, codec.block);
}

/// [`Codec::unrotate`].
#[inline(always)]
pub fn unspread<S: Simd>(simd: S, codec: Codec, head: &mut [f32]) {
    hadamard(simd, head, codec.block);
    flip_signs(head);
}

#[inline(always)]
fn flip_signs(head: &mut [f32]) {
    for run in head.chunks_mut(FLIPS.len()) {
        run.iter_mut().zip(&FLIPS).for_each(|(number, flip)| *number *= flip);
    }
}

#[inline(always)]
fn hadamard<S: Simd>(simd: S, head: &mut [f32], block: usize) {
    let vectors = head.as_chunks_mut().0;
    for vector in vectors.iter_mut() {
        let mut numbers = simd.load(vector);
        for distance in [1, 2, 4] {
            let signs = std::array::from_fn(|lane| if lane & distance == 0 { 1.0 } else { -1.0 });
            numbers = simd.mul_add(numbers, simd.load(&signs), simd.exchange(numbers, distance));
        }
        simd.store(vector, numbers);
    }
    for stage in 0..(block / LANES).ilog2() {
        for pair in vectors.chunks_exact_mut(2 << stage) {
            let (low, high) = pair.split_at_mut(1 << stage);
            for (low, high) in low.iter_mut().zip(high) {
                let (a, b) = (simd.load(low), simd.load(high));
                simd.store(low, simd.add(a, b));
                simd.store(high, simd.sub(a, b));
            }
        }
    }
    let scale = (block as f32).sqrt().recip();
    head.iter_mut().for_each(|number| *number *= scale);
}

/// [`kiln_program::turbo::encode`]. The scale is finite whatever the group holds.
#[inline(always)]
pub fn encode<S: Simd>(simd: S, bits: u8, group: &[f32; GROUP]) -> (f16, [u8; GROUP]) {
    let mut numbers = [simd.splat(0.0); GROUP_VECTORS];
    for (vector, stored) in numbers.iter_mut().zip(group.as_chunks().0) {
        *vector = simd.load(stored);
    }
    let (scale, codes) =
        if bits == 8 { uniform(simd, numbers) } else { nearest(simd, bits, numbers) };
    (scale, bytemuck::cast([simd.narrow(codes[0], codes[1]), simd.narrow(codes[2], codes[3])]))
}

type Group<S> = [<S as Simd>::Floats; GROUP_VECTORS];

fn stored(scale: f32) -> f16 {
    f16::from_f32(scale.min(f16::MAX.to_f32_const()))
}

#[inline(always)]
fn uniform<S: Simd>(simd: S, mut group: Group<S>) -> (f16, Group<S>) {
    let mut peak = simd.splat(0.0);
    for vector in group {
        peak = simd.max(abs(simd, vector), peak);
    }
    let scale = stored(simd.highest(peak) / 127.0);
    let per_step = simd.splat(if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() });
    for vector in &mut group {
        *vector = round(simd, clamp(simd, simd.mul(*vector, per_step), -127.0, 127.0));
    }
    (scale, group)
}

/// The levels are symmetric, so this works on magnitudes and the upper half of the table.
#[inline(always)]
fn nearest<S: Simd>(simd: S, bits: u8, group: Group<S>) -> (f16, Group<S>) {
    let (table, mut sizes) = (&levels(bits)[1 << (bits - 1)..], group);
    for size in &mut sizes {
        *size = abs(simd, *size);
    }
    let energy = dot(simd, &sizes, &sizes);
    let rms = (energy / GROUP as f32).sqrt().max(1e-20);
    let (mut best_fit, mut best_scale, mut best_ranks) =
        (0.0, 0.0, [simd.splat(0.0); GROUP_VECTORS]);
    for trial in SIGMA_TRIALS {
        let factor = simd.splat(LEVELS_PER_SIGMA / (trial * rms));
        let mut chosen = [simd.splat(f32::from(table[0])); GROUP_VECTORS];
        let mut ranks = [simd.splat(0.0); GROUP_VECTORS];
        for pair in table.windows(2) {
            let (lower, upper) = (f32::from(pair[0]), f32::from(pair[1]));
            for index in 0..GROUP_VECTORS {
                let past =
                    simd.exceeds(simd.mul(sizes[index], factor), simd.splat(0.5 * (lower + upper)));
                chosen[index] = simd.mul_add(past, simd.splat(upper - lower), chosen[index]);
                ranks[index] = simd.add(ranks[index], past);
            }
        }
        let along = dot(simd, &chosen, &sizes);
        let fit = along / dot(simd, &chosen, &chosen).sqrt();
        if fit > best_fit {
            (best_fit, best_scale, best_ranks) = (fit, energy / along, ranks);
        }
    }
    // Codes count up from the most negative level, and zero lies between the middle two.
    for (rank, number) in best_ranks.iter_mut().zip(group) {
        let sign = simd.and(simd.as_bits(number), simd.splat_word(SIGN));
        let offset = simd.xor(simd.as_bits(simd.add(*rank, simd.splat(0.5))), sign);
        *rank = simd.add(simd.as_floats(offset), simd.splat(table.len() as f32 - 0.5));
    }
    (stored(best_scale), best_ranks)
}

#[inline(always)]
fn dot<S: Simd>(simd: S, left: &Group<S>, right: &Group<S>) -> f32 {
    let mut sum = simd.splat(0.0);
    for (&left, &right) in left.iter().zip(right) {
        sum = simd.mul_add(left, right, sum);
    }
    simd.sum(sum)
}
