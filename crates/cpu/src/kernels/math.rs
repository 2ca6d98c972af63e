//! The exponential, and what is made of it: activations and the softmax.

use crate::simd::{LANES, Simd};
use kiln_program::Activation;
use std::f32::consts::{FRAC_1_SQRT_2, LOG2_E};
use std::ops::Range;

/// An f32 this large has no fraction, so adding it rounds to the nearest whole number.
const ROUNDER: f32 = 12_582_912.0;

#[inline(always)]
pub fn round<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    simd.sub(simd.add(x, simd.splat(ROUNDER)), simd.splat(ROUNDER))
}

#[inline(always)]
pub fn abs<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    simd.as_floats(simd.and(simd.as_bits(x), simd.splat_word(0x7fff_ffff)))
}

#[inline(always)]
pub fn clamp<S: Simd>(simd: S, x: S::Floats, min: f32, max: f32) -> S::Floats {
    simd.min(simd.max(x, simd.splat(min)), simd.splat(max))
}

/// The coefficients start with that of the highest power.
#[inline(always)]
fn polynomial<S: Simd, const TERMS: usize>(
    simd: S,
    x: S::Floats,
    coefficients: [f32; TERMS],
) -> S::Floats {
    let mut value = simd.splat(coefficients[0]);
    for &coefficient in &coefficients[1..] {
        value = simd.mul_add(value, x, simd.splat(coefficient));
    }
    value
}

/// Within 3e-7 of `e^x`. It is exactly zero below -88, and never infinite.
#[inline(always)]
pub fn exp<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    // The first part has so few bits that its product with a whole number is exact.
    const LN_2_PARTS: [f32; 2] = [0.693_359_4, -2.121_944_4e-4];
    const TAYLOR: [f32; 7] = [1.0 / 720.0, 1.0 / 120.0, 1.0 / 24.0, 1.0 / 6.0, 0.5, 1.0, 1.0];
    let x = clamp(simd, x, -88.0, 88.0);
    // The low bits of this sum are the exponent field of the nearest power of two.
    let biased = simd.mul_add(x, simd.splat(LOG2_E), simd.splat(ROUNDER + 127.0));
    let whole = simd.sub(biased, simd.splat(ROUNDER + 127.0));
    let rest = simd.mul_add(whole, simd.splat(-LN_2_PARTS[0]), x);
    let rest = simd.mul_add(whole, simd.splat(-LN_2_PARTS[1]), rest);
    let power = simd.as_floats(simd.shift_left(simd.as_bits(biased), 23));
    simd.mul(polynomial(simd, rest, TAYLOR), power)
}

/// `numerator * sigmoid(slope * x)`.
#[inline(always)]
fn times_sigmoid<S: Simd>(simd: S, numerator: S::Floats, slope: f32, x: S::Floats) -> S::Floats {
    let decay = exp(simd, simd.mul(x, simd.splat(-slope)));
    simd.div(numerator, simd.add(decay, simd.splat(1.0)))
}

/// With the error function of Abramowitz and Stegun, 7.1.26, which is within 1.5e-7.
#[inline(always)]
fn gelu<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    const ERFC: [f32; 5] = [1.061_405_4, -1.453_152, 1.421_413_8, -0.284_496_72, 0.254_829_6];
    let (size, one) = (abs(simd, x), simd.splat(1.0));
    let t = simd.div(one, simd.mul_add(size, simd.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let bell = exp(simd, simd.mul(simd.mul(x, x), simd.splat(-0.5)));
    let erfc = simd.mul(simd.mul(polynomial(simd, t, ERFC), t), bell);
    simd.mul_add(simd.mul(size, simd.splat(-0.5)), erfc, simd.max(x, simd.splat(0.0)))
}

/// `ln(1 + e)` is `2 atanh(e / (2 + e))`, whose series converges fast for `e` up to 1.
#[inline(always)]
fn softplus<S: Simd>(simd: S, x: S::Floats) -> S::Floats {
    const SERIES: [f32; 7] = [2.0 / 13.0, 2.0 / 11.0, 2.0 / 9.0, 2.0 / 7.0, 0.4, 2.0 / 3.0, 2.0];
    let small = exp(simd, simd.mul(abs(simd, x), simd.splat(-1.0)));
    let z = simd.div(small, simd.add(small, simd.splat(2.0)));
    simd.mul_add(polynomial(simd, simd.mul(z, z), SERIES), z, simd.max(x, simd.splat(0.0)))
}

#[inline(always)]
fn apply<S: Simd>(simd: S, activation: Activation, x: S::Floats) -> S::Floats {
    match activation {
        Activation::Identity => x,
        Activation::Silu => times_sigmoid(simd, x, 1.0, x),
        Activation::Gelu => gelu(simd, x),
        Activation::GeluTanh => {
            let root_eight_over_pi = 1.595_769_2;
            let cubic = simd.mul(x, polynomial(simd, simd.mul(x, x), [0.044715, 1.0]));
            times_sigmoid(simd, x, root_eight_over_pi, cubic)
        }
        Activation::Sigmoid => times_sigmoid(simd, simd.splat(1.0), 1.0, x),
        Activation::Softplus => softplus(simd, x),
        Activation::ReluSquared => {
            let positive = simd.max(x, simd.splat(0.0));
            simd.mul(positive, positive)
        }
        // Only a few numbers of a row ever take it.
        Activation::SignedRoot => {
            let mut lanes = [0.0; LANES];
            simd.store(&mut lanes, x);
            simd.load(&lanes.map(|x| activation.apply(x)))
        }
        Activation::SoftCap(cap) => {
            simd.sub(times_sigmoid(simd, simd.splat(2.0 * cap), 2.0 / cap, x), simd.splat(cap))
        }
        Activation::Clamp { min, max } => clamp(simd, x, min, max),
        Activation::ClampedSwish { alpha, limit } => {
            let x = simd.min(x, simd.splat(limit));
            times_sigmoid(simd, x, alpha, x)
        }
    }
}

/// Fewer numbers than a vector holds, and `filler` behind them.
#[inline(always)]
pub fn padded(numbers: &[f32], filler: f32) -> [f32; LANES] {
    let mut lanes = [filler; LANES];
    lanes[..numbers.len()].copy_from_slice(numbers);
    lanes
}

/// [`Activation::apply`] in place.
#[inline(always)]
pub fn activate<S: Simd>(simd: S, activation: Activation, numbers: &mut [f32]) {
    if activation == Activation::Identity {
        return;
    }
    let (vectors, rest) = numbers.as_chunks_mut();
    activate_vectors(simd, activation, vectors);
    if !rest.is_empty() {
        let mut last = [padded(rest, 0.0)];
        activate_vectors(simd, activation, &mut last);
        rest.copy_from_slice(&last[0][..rest.len()]);
    }
}

#[inline(always)]
fn activate_vectors<S: Simd>(simd: S, activation: Activation, vectors: &mut [[f32; LANES]]) {
    vectorised!(simd, {
        for vector in vectors {
            let result = apply(simd, activation, simd.load(vector));
            simd.store(vector, result);
        }
    })
}

/// [`Activation::gate`], whose results replace the gates.
#[inline(always)]
pub fn gate<S: Simd>(simd: S, activation: Activation, gates: &mut [f32], ups: &[f32]) {
    activate(simd, activation, gates);
    let pairs = gates.iter_mut().zip(ups);
    match activation {
        Activation::ClampedSwish { limit, .. } => {
            pairs.for_each(|(gate, up)| *gate *= up.max(-limit).min(limit) + 1.0);
        }
        _ => pairs.for_each(|(gate, up)| *gate *= up),
    }
}

/// The highest number, passing over any NaN.
#[inline(always)]
pub fn highest<S: Simd>(simd: S, numbers: &[f32]) -> f32 {
    let (pairs, rest) = numbers.as_chunks::<{ 2 * LANES }>();
    let mut peaks = [simd.splat(f32::MIN); 2];
    for pair in pairs {
        for (peak, vector) in peaks.iter_mut().zip(pair.as_chunks().0) {
            *peak = simd.max(simd.load(vector), *peak);
        }
    }
    rest.iter().copied().fold(simd.highest(simd.max(peaks[0], peaks[1])), f32::max)
}

/// A softmax without its division, over whole vectors. The `visible` scores become
/// `exp(score - highest)` and the others zero. Returns the highest score and the sum.
#[inline(always)]
pub fn exponentiate<S: Simd>(simd: S, scores: &mut [f32], visible: Range<usize>) -> (f32, f32) {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let highest = highest(simd, scores);
    let mut total = simd.splat(0.0);
    for vector in scores.as_chunks_mut().0 {
        let weights = exp(simd, simd.sub(simd.load(vector), simd.splat(highest)));
        simd.store(vector, weights);
        total = simd.add(total, weights);
    }
    (highest, simd.sum(total))
}
