//! Multiplies int8 activations by GGUF's super-blocks, in which each run has scales of its own.
//!
//! Bands are as in [`super::integers`]. A group starts with the headers of its eight rows, laid out
//! as [`place_in_header`] says, and each of its runs is a block of codes.

use super::Sums;
use super::integers::{self, Accumulator, MOST_ROWS, Product};
use super::steps::{Decoder, F16};
use crate::planes::VECTOR;
use crate::simd::{LANES, SIGNED, Simd};
use kiln_program::GgmlType::{self, *};
use kiln_program::ggml::{RUN, iq3_codes};

/// Where a byte of one row's header lies in its band's. The rows' f16 numbers are side by side, as
/// are each of their other bytes.
pub fn place_in_header(kind: GgmlType, byte: usize, lane: usize) -> usize {
    match byte < 2 || byte < 4 && kind.has_minimum() {
        true => (byte / 2 * LANES + lane) * 2 + byte % 2,
        false => byte * LANES + lane,
    }
}

#[inline(always)]
pub fn multiply_superblocks<S: Simd>(simd: S, kind: GgmlType, product: &Product, sums: Sums) {
    match kind {
        Q2_K => by_rows::<S, { Q2_K as usize }, 2, 4, 3>(simd, product, sums),
        Q3_K => by_rows::<S, { Q3_K as usize }, 3, 4, 7>(simd, product, sums),
        Q4_K => by_rows::<S, { Q4_K as usize }, 4, 8, 15>(simd, product, sums),
        Q5_K => by_rows::<S, { Q5_K as usize }, 5, 8, 31>(simd, product, sums),
        Q6_K => by_rows::<S, { Q6_K as usize }, 6, 4, 63>(simd, product, sums),
        IQ4_XS => by_rows::<S, { IQ4_XS as usize }, 4, 8, SIGNED>(simd, product, sums),
        IQ3_S => by_rows::<S, { IQ3_S as usize }, 3, 8, 15>(simd, product, sums),
        Q4_0 | Q5_0 | Q8_0 | IQ4_NL => unreachable!("{kind} has no super-blocks"),
    }
}

/// `KIND` is a place in [`GgmlType::ALL`]. `QUADS` are those that share a scale.
#[inline(always)]
fn by_rows<S: Simd, const KIND: usize, const BITS: usize, const QUADS: usize, const LARGEST: u8>(
    simd: S,
    product: &Product,
    sums: Sums,
) {
    match product.rows() {
        1 if S::BLOCKS_REGISTERS => {
            vectorised!(simd, bands::<S, KIND, BITS, QUADS, LARGEST, 1>(simd, product, 1, sums))
        }
        rows => vectorised!(
            simd,
            bands::<S, KIND, BITS, QUADS, LARGEST, MOST_ROWS>(simd, product, rows, sums)
        ),
    }
}

#[inline(always)]
fn bands<
    S: Simd,
    const KIND: usize,
    const BITS: usize,
    const QUADS: usize,
    const LARGEST: u8,
    const ROWS: usize,
>(
    simd: S,
    product: &Product,
    rows: usize,
    mut sums: Sums,
) {
    let kind = GgmlType::ALL[KIND];
    let (header_bytes, run_bytes) = (LANES * kind.header_bytes(), BITS * VECTOR);
    let group_bytes = header_bytes + kind.group() / RUN * run_bytes;
    let mut totals = [simd.splat(0.0); ROWS];
    let mut accumulator = Accumulator::<S, QUADS, LARGEST, ROWS>::new(product, &mut totals[..rows]);
    let bands = product.bands.chunks_exact(product.columns / kind.group() * group_bytes);
    for (index, band) in bands.enumerate() {
        let mut block = 0;
        for group in band.chunks_exact(group_bytes) {
            let (header, runs) = group.split_at(header_bytes);
            integers::prefetch(simd, header);
            let factors = F16::decode(simd, header);
            for (run, stored) in runs.chunks_exact(run_bytes).enumerate() {
                integers::prefetch(simd, stored);
                let levels = match kind {
                    IQ3_S => grid_levels(simd, stored, &header[(8 + run) * LANES..]),
                    _ => integers::levels::<S, BITS, 8, LARGEST>(simd, stored),
                };
                let halves = levels.as_chunks::<QUADS>().0;
                accumulator.add(simd, block, &halves[0], line(simd, kind, factors, header, run, 0));
                if let Some(second) = halves.get(1) {
                    accumulator.add(
                        simd,
                        block + 1,
                        second,
                        line(simd, kind, factors, header, run, 1),
                    );
                }
                block += halves.len();
            }
        }
        accumulator.finish(simd, &mut sums, index * LANES);
    }
}

/// [`GgmlType::line`] for eight rows, as the scale and the bias of what the dot product takes.
#[inline(always)]
fn line<S: Simd>(
    simd: S,
    kind: GgmlType,
    [d, dmin]: [S::Floats; 2],
    header: &[u8],
    run: usize,
    half: usize,
) -> [S::Floats; 2] {
    let bytes = header.as_chunks().0;
    // Its bits past the field's own are the sign of its last byte, or another run's.
    let field = match kind.field_bits() {
        16 => simd.widen(&bytes[4 + 2 * run + half]),
        bits => {
            let low = simd.shift_right(simd.widen(&bytes[4 + run / 2]), run % 2 * 4);
            let high = match bits {
                6 => simd.shift_right(simd.widen(&bytes[2 + run / 4]), run % 4 * 2),
                _ => simd.widen(&bytes[8 + run]),
            };
            simd.xor(simd.and(low, simd.splat_word(15)), simd.shift_left(high, 4))
        }
    };
    let scale = match kind {
        Q2_K => part(simd, field, 0, 4),
        Q3_K | IQ4_XS => simd.sub(part(simd, field, 6 * half, 6), simd.splat(32.0)),
        Q6_K => simd.convert(field),
        IQ3_S => simd.mul_add(part(simd, field, 0, 4), simd.splat(4.0), simd.splat(2.0)),
        _ => part(simd, field, 0, 6),
    };
    let (scale, minus_dmin) = (simd.mul(d, scale), simd.sub(simd.splat(0.0), dmin));
    let bias = match kind {
        Q2_K => simd.mul(minus_dmin, part(simd, field, 4, 4)),
        Q4_K | Q5_K => simd.mul(minus_dmin, part(simd, field, 6, 6)),
        IQ4_XS => simd.splat(0.0),
        IQ3_S => simd.mul(scale, simd.splat(-7.5)),
        _ => simd.mul(scale, simd.splat(-((1 << (kind.bits() - 1)) as f32))),
    };
    [scale, bias]
}

#[inline(always)]
fn part<S: Simd>(simd: S, field: S::Bits, shift: usize, bits: usize) -> S::Floats {
    simd.convert(simd.and(simd.shift_right(field, shift), simd.splat_word((1 << bits) - 1)))
}

/// One row's three words of a run of IQ3_S.
#[inline(always)]
pub fn grid_words(stored: &[u8], lane: usize) -> [u32; 3] {
    let words = stored.as_chunks().0;
    [0, 1, 2].map(|word| u32::from_le_bytes(words[word * LANES + lane]))
}

/// An entry of IQ3_S's grid is just what one lane takes, but no instruction set gathers them well.
#[inline(always)]
fn grid_levels<S: Simd>(simd: S, stored: &[u8], ninth_bits: &[u8]) -> [S::Bits; 8] {
    let mut quads = [[0u32; LANES]; 8];
    for lane in 0..LANES {
        let codes = iq3_codes(grid_words(stored, lane), ninth_bits[lane]);
        quads.iter_mut().zip(codes).for_each(|(quad, codes)| quad[lane] = codes);
    }
    let mut levels = [simd.splat_word(0); 8];
    for (level, quad) in levels.iter_mut().zip(&quads) {
        *level = simd.load_bits(bytemuck::cast_ref(quad));
    }
    levels
}
