//! Loops that do nothing but read or multiply, to measure what the processor can do.

use crate::simd::{LANES, Simd};

const CHAINS: usize = 12;

/// Floating-point operations in one round of [`churn`].
pub const ROUND_FLOPS: usize = 2 * CHAINS * LANES;

/// Reads every byte once.
#[inline(always)]
pub fn stream<S: Simd>(simd: S, bytes: &[u8]) -> f32 {
    let mut parity = simd.splat_word(0);
    for line in bytes.as_chunks::<64>().0 {
        simd.prefetch(line.as_ptr().wrapping_add(2048));
        for vector in line.as_chunks().0 {
            parity = simd.xor(parity, simd.load_bits(vector));
        }
    }
    simd.sum(simd.convert(parity))
}

/// Multiplies and adds in registers.
#[inline(always)]
pub fn churn<S: Simd>(simd: S, rounds: usize) -> f32 {
    let factor = simd.splat(std::hint::black_box(0.5));
    let mut chains = std::hint::black_box([factor; CHAINS]);
    for _ in 0..rounds {
        for chain in &mut chains {
            *chain = simd.mul_add(factor, factor, *chain);
        }
    }
    let mut total = 0.0;
    for chain in chains {
        total += simd.sum(chain);
    }
    total
}
