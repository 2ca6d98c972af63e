//! Conversions into and out of cache pages, whose layout [`crate::cache`] describes.

use super::floats::{Encoding, Piece};
use super::math::clamp;
use super::steps::{Decoder, F16, GROUP, Levels, PANEL};
use crate::planes::{self, VECTOR};
use crate::simd::{LANES, Simd};
use half::f16;
use kiln_program::turbo;

/// Numbers in a tile: sixteen tokens by sixteen numbers of a head.
pub const TILE: usize = PANEL * PANEL;

/// Converts whole vectors. The results are finite, so a weight of zero always hides a stale one.
#[inline(always)]
pub fn narrow_to_f16<S: Simd>(simd: S, numbers: &[f32], halves: &mut [u8]) {
    let largest = f16::MAX.to_f32_const();
    for (vector, halves) in numbers.as_chunks().0.iter().zip(halves.as_chunks_mut().0) {
        simd.store_f16(halves, clamp(simd, simd.load(vector), -largest, largest));
    }
}

/// Looks up the level of each code in some tiles of 2 to 5 bits.
#[inline(always)]
pub fn unpack_levels<S: Simd>(simd: S, bits: u8, codes: &[u8], levels: &mut [u8]) {
    match bits {
        2 => unpack_tiles::<S, 2>(simd, codes, levels),
        3 => unpack_tiles::<S, 3>(simd, codes, levels),
        4 => unpack_tiles::<S, 4>(simd, codes, levels),
        _ => unpack_tiles::<S, 5>(simd, codes, levels),
    }
}

#[inline(always)]
fn unpack_tiles<S: Simd, const BITS: usize>(simd: S, codes: &[u8], levels: &mut [u8]) {
    let mut tables = [[0; 16]; 2];
    let table = &turbo::levels(BITS as u8)[..1 << BITS];
    tables.as_flattened_mut()[..1 << BITS].copy_from_slice(bytemuck::cast_slice(table));
    for (tile, levels) in codes.chunks_exact(TILE * BITS / 8).zip(levels.chunks_exact_mut(TILE)) {
        let codes = planes::unpack::<S, BITS, { TILE / VECTOR }>(simd, tile);
        for (codes, levels) in codes.into_iter().zip(levels.as_chunks_mut().0) {
            let found = if BITS < 5 {
                simd.look_up(&tables[0], codes)
            } else {
                // The fifth bit moves to the top, where it silences one table or the other.
                let top = simd.splat_word(0x8080_8080);
                let fifth = simd.and(simd.shift_left(codes, 3), top);
                let indices = simd.xor(simd.and(codes, simd.splat_word(0x0f0f_0f0f)), fifth);
                let upper = simd.look_up(&tables[1], simd.xor(indices, top));
                simd.xor(simd.look_up(&tables[0], indices), upper)
            };
            simd.store_bits(levels, found);
        }
    }
}

/// Turns the first tiles of a page of keys into as many f32 tiles of values as `values` holds.
#[inline(always)]
pub fn transpose<S: Simd>(simd: S, encoding: Encoding, keys: &Piece, values: &mut [f32]) {
    match encoding {
        Encoding::Levels => transpose_tiles::<S, Levels>(simd, keys, values),
        _ => transpose_tiles::<S, F16>(simd, keys, values),
    }
}

#[inline(always)]
fn transpose_tiles<S: Simd, D: Decoder>(simd: S, keys: &Piece, values: &mut [f32]) {
    let runs = keys.codes.chunks_exact(LANES * D::STEP_BYTES).take(2 * values.len() / TILE);
    for (run, steps) in runs.enumerate() {
        let scales = D::scales(simd, keys.scales, run * LANES / GROUP);
        let tile = values[run / 2 * TILE..][..TILE].as_chunks_mut().0;
        for half in 0..2 {
            let mut square = [simd.splat(0.0); LANES];
            for (vector, step) in square.iter_mut().zip(steps.chunks_exact(D::STEP_BYTES)) {
                *vector = D::decode(simd, step)[half];
                if let Some(scales) = scales {
                    *vector = simd.mul(*vector, scales[half]);
                }
            }
            // Three perfect shuffles transpose eight vectors of eight.
            let square = shuffle(simd, shuffle(simd, shuffle(simd, square)));
            for (token, vector) in square.into_iter().enumerate() {
                simd.store(&mut tile[2 * (half * LANES + token) + run % 2], vector);
            }
        }
    }
}

#[inline(always)]
fn shuffle<S: Simd>(simd: S, square: [S::Floats; LANES]) -> [S::Floats; LANES] {
    let mut shuffled = square;
    for (index, pair) in shuffled.as_chunks_mut().0.iter_mut().enumerate() {
        *pair = simd.interleave(square[index], square[index + LANES / 2]);
    }
    shuffled
}

/// For each of the first f16 keys, `Σ max(0, head · key)` over the heads of that width.
#[inline(always)]
pub fn score_keys<S: Simd>(simd: S, heads: &[f32], width: usize, keys: &[u8], scores: &mut [f32]) {
    for (score, key) in scores.iter_mut().zip(keys.chunks_exact(2 * width)) {
        *score = 0.0;
        for head in heads.chunks_exact(width) {
            let mut sums = [simd.splat(0.0); 4];
            let (vectors, halves) = (head.as_chunks().0, key.as_chunks().0);
            for (vectors, halves) in vectors.chunks_exact(4).zip(halves.chunks_exact(4)) {
                for ((sum, vector), halves) in sums.iter_mut().zip(vectors).zip(halves) {
                    *sum = simd.mul_add(simd.load(vector), simd.load_f16(halves), *sum);
                }
            }
            let sum = simd.add(simd.add(sums[0], sums[1]), simd.add(sums[2], sums[3]));
            *score += simd.sum(sum).max(0.0);
        }
    }
}
