//! The product of [`super::integers`] for a few input rows, with two bands at a time.
//!
//! Such rows are bound by the count of instructions, and the two bands share each load of an input.

use super::Sums;
use super::integers::{CACHE_LINE, Product, add_dot, group_scales, header_bytes, levels};
use super::quantize::{Block, Inputs};
use crate::planes::VECTOR;
use crate::simd::{LANES, Simd};
use std::array::{from_fn, from_mut, from_ref};
use std::hint::black_box;

#[inline(always)]
pub(super) fn band_pairs<
    S: Simd,
    const BITS: usize,
    const QUADS: usize,
    const LARGEST: u8,
    const ROWS: usize,
>(
    simd: S,
    product: &Product,
    sums: Sums,
) {
    let format = product.format;
    let (header, block_bytes) = (header_bytes(format), QUADS * BITS / 8 * VECTOR);
    let group_bytes = header + format.group() / (4 * QUADS) * block_bytes;
    let band_bytes = product.columns / format.group() * group_bytes;
    let Inputs { blocks, remainders, marks } = product.inputs;
    let [blocks, remainders]: [&[[Block<QUADS>; ROWS]]; 2] =
        [blocks, remainders].map(|bytes| &bytemuck::cast_slice(bytes).as_chunks().0[..marks.len()]);
    for (index, pair) in product.bands.chunks_exact(2 * band_bytes).enumerate() {
        let (first, second) = pair.split_at(band_bytes);
        let (mut totals, mut block) = ([[simd.splat(0.0); 2]; ROWS], 0);
        // The next pair is prefetched from its start to its end, at the pace of this one.
        let mut ahead = pair.as_ptr_range().end;
        for (first, second) in first.chunks_exact(group_bytes).zip(second.chunks_exact(group_bytes))
        {
            let scales = [
                group_scales::<S, BITS, LARGEST>(simd, format, first),
                group_scales::<S, BITS, LARGEST>(simd, format, second),
            ];
            simd.prefetch(ahead);
            ahead = ahead.wrapping_add(2 * header);
            let codes = first[header..].chunks_exact(block_bytes);
            for codes in codes.zip(second[header..].chunks_exact(block_bytes)) {
                for _ in 0..2 * block_bytes / CACHE_LINE {
                    simd.prefetch(ahead);
                    ahead = ahead.wrapping_add(CACHE_LINE);
                }
                let rows = (&blocks[block], &mut totals);
                add_block::<S, BITS, QUADS, LARGEST, ROWS>(simd, codes, scales, rows);
                let mut mark = marks[block];
                while mark != 0 {
                    let row = (mark.trailing_zeros() as usize).min(ROWS - 1);
                    let row = (from_ref(&remainders[block][row]), from_mut(&mut totals[row]));
                    // No registers are left to keep both bands unpacked, so it is done again.
                    add_block::<S, BITS, QUADS, LARGEST, 1>(simd, black_box(codes), scales, row);
                    mark &= mark - 1;
                }
                block += 1;
            }
        }
        for (row, totals) in totals.iter().enumerate() {
            let stored = sums.numbers[row * sums.stride + 2 * index * LANES..].as_chunks_mut().0;
            simd.store(&mut stored[0], totals[0]);
            simd.store(&mut stored[1], totals[1]);
        }
    }
}

#[inline(always)]
fn add_block<
    S: Simd,
    const BITS: usize,
    const QUADS: usize,
    const LARGEST: u8,
    const ROWS: usize,
>(
    simd: S,
    (first, second): (&[u8], &[u8]),
    scales: [[S::Floats; 2]; 2],
    (inputs, totals): (&[Block<QUADS>; ROWS], &mut [[S::Floats; 2]; ROWS]),
) {
    let weights = [
        &levels::<S, BITS, QUADS, LARGEST>(simd, first),
        &levels::<S, BITS, QUADS, LARGEST>(simd, second),
    ];
    let dots =
        simd.dot_bands::<QUADS, LARGEST, ROWS, 2>(weights, from_fn(|row| &inputs[row].codes));
    for (row, (input, totals)) in inputs.iter().zip(totals).enumerate() {
        for (band, total) in totals.iter_mut().enumerate() {
            add_dot(simd, dots[band][row], scales[band], input, total);
        }
    }
}
