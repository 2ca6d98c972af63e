//! Simple passes over a row. Those that sum nothing are left to the compiler to vectorise.

use crate::simd::{LANES, Simd};
use kiln_program::op::NormKind;

/// The sum of the numbers, or of their squares.
#[inline(always)]
pub fn total<S: Simd, const SQUARES: bool>(simd: S, numbers: &[f32]) -> f32 {
    let (runs, rest) = numbers.as_chunks::<{ 4 * LANES }>();
    let mut sums = [simd.splat(0.0); 4];
    for run in runs {
        for (sum, vector) in sums.iter_mut().zip(run.as_chunks().0) {
            let x = simd.load(vector);
            *sum = if SQUARES { simd.mul_add(x, x, *sum) } else { simd.add(x, *sum) };
        }
    }
    let sum = simd.sum(simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3])));
    rest.iter().fold(sum, |sum, x| sum + if SQUARES { x * x } else { *x })
}

/// Normalises the numbers in place, and multiplies them by `weight`.
#[inline(always)]
pub fn normalize<S: Simd>(
    simd: S,
    numbers: &mut [f32],
    kind: NormKind,
    eps: f32,
    weight: Option<&[f32]>,
) {
    let count = numbers.len() as f32;
    if kind == NormKind::Layer {
        let mean = total::<S, false>(simd, numbers) / count;
        numbers.iter_mut().for_each(|x| *x -= mean);
    }
    let factor = (total::<S, true>(simd, numbers) / count + eps).sqrt().recip();
    match weight {
        Some(weight) => numbers.iter_mut().zip(weight).for_each(|(x, w)| *x = *x * factor * w),
        None => numbers.iter_mut().for_each(|x| *x *= factor),
    }
}

/// `sums = kept * sums + weight * numbers`.
#[inline(always)]
pub fn blend<S: Simd>(_: S, sums: &mut [f32], kept: f32, numbers: &[f32], weight: f32) {
    sums.iter_mut().zip(numbers).for_each(|(sum, x)| *sum = kept * *sum + weight * x);
}

/// `sums += left * right`.
#[inline(always)]
pub fn add_products<S: Simd>(_: S, sums: &mut [f32], left: &[f32], right: &[f32]) {
    sums.iter_mut().zip(left).zip(right).for_each(|((sum, left), right)| *sum += left * right);
}

/// Turns each pair of a number of `first` and one of `second`.
#[inline(always)]
pub fn rotate<S: Simd>(
    _: S,
    first: &mut [f32],
    second: &mut [f32],
    cosines: &[f32],
    sines: &[f32],
) {
    for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(cosines.iter().zip(sines)) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}
