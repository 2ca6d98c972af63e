//! One token of the gated delta rule, for one head.
//!
//! The state's value columns never mix, so it lies in strips of `[key][DELTA_STRIP]`. A strip is
//! read twice, and stays in the first-level cache between the passes.

use crate::simd::{LANES, Simd};

const VECTORS: usize = 4;

/// Value columns in a strip. Values are padded with zeros to whole strips.
pub const DELTA_STRIP: usize = VECTORS * LANES;

pub struct DeltaToken<'a> {
    /// Normalised and scaled, as is the key.
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub value: &'a [f32],
    /// The share of the state that is kept.
    pub decay: f32,
    pub beta: f32,
}

/// Moves the state past the token, and writes the token's output.
#[inline(always)]
pub fn advance_delta<S: Simd>(simd: S, state: &mut [f32], token: &DeltaToken, output: &mut [f32]) {
    let (decay, beta) = (simd.splat(token.decay), simd.splat(token.beta));
    let strips = state.as_chunks_mut::<DELTA_STRIP>().0.chunks_exact_mut(token.key.len());
    let values = token.value.as_chunks::<DELTA_STRIP>().0;
    for ((strip, value), output) in strips.zip(values).zip(output.chunks_exact_mut(DELTA_STRIP)) {
        let mut recalled = [simd.splat(0.0); VECTORS];
        for (row, &key) in strip.iter().zip(token.key) {
            for (sum, stored) in recalled.iter_mut().zip(row.as_chunks().0) {
                *sum = simd.mul_add(simd.load(stored), simd.splat(key), *sum);
            }
        }
        let mut corrections = recalled;
        for (correction, value) in corrections.iter_mut().zip(value.as_chunks().0) {
            *correction = simd.mul(beta, simd.sub(simd.load(value), simd.mul(decay, *correction)));
        }
        let (mut sums, strip_bytes) = ([simd.splat(0.0); VECTORS], size_of_val(strip));
        for ((row, &key), &query) in strip.iter_mut().zip(token.key).zip(token.query) {
            let next_strip = row.as_ptr().cast::<u8>().wrapping_add(strip_bytes);
            simd.prefetch(next_strip);
            simd.prefetch(next_strip.wrapping_add(size_of_val(row) / 2));
            for (index, stored) in row.as_chunks_mut().0.iter_mut().enumerate() {
                let kept = simd.mul(simd.load(stored), decay);
                let updated = simd.mul_add(corrections[index], simd.splat(key), kept);
                simd.store(stored, updated);
                sums[index] = simd.mul_add(updated, simd.splat(query), sums[index]);
            }
        }
        for (output, sum) in output.as_chunks_mut().0.iter_mut().zip(sums) {
            simd.store(output, sum);
        }
    }
}
