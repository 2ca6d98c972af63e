//! Rounds activations to int8, in blocks that share a scale.
//!
//! Real models have outliers of many times the typical size, which leave the rest of their block
//! only a few levels. What such a block loses is rounded again, as a second block: its remainder.

use super::math::{abs, round};
use crate::simd::{LANES, Quad, Simd};
use bytemuck::{Pod, Zeroable};
use kiln_program::Format;
use std::ops::Range;

/// An outlier is so many times the mean magnitude of its row. On SmolLM2, 12 halves the error of the
/// logprobs for a tenth more time in prefill. Weights of two bits magnify that error tenfold and
/// more, so with them every block keeps its remainder.
fn outlier_ratio(format: Format) -> f32 {
    if format.bits() == 2 { 0.0 } else { 12.0 }
}

/// Consecutive activations of a row, as `scale * codes`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Block<const QUADS: usize> {
    pub codes: [Quad; QUADS],
    pub scale: f32,
    /// Of the codes, for the weights' bias.
    pub sum: f32,
}

// SAFETY: every field is a multiple of four bytes of plain numbers, so there is no padding.
unsafe impl<const QUADS: usize> Zeroable for Block<QUADS> {}
// SAFETY: as above.
unsafe impl<const QUADS: usize> Pod for Block<QUADS> {}

/// Columns in a block: 32, unless the weights' groups are smaller.
pub fn block_columns(format: Format) -> usize {
    match format {
        Format::Ggml(kind) if kind.scales_halves() => 16,
        _ => format.group().min(32),
    }
}

/// The size of one row's blocks.
pub fn input_bytes(format: Format, columns: usize) -> usize {
    columns + columns / block_columns(format) * size_of::<Block<0>>()
}

/// Some rows, quantized.
pub struct Inputs<Bytes, Marks> {
    /// As `[block][row]`, the order in which they are read.
    pub blocks: Bytes,
    /// In the same places. Only those that are marked hold anything.
    pub remainders: Bytes,
    /// For each block, a bit for each row that has a remainder there.
    pub marks: Marks,
}

/// Writes some `columns` of `row` as row `index`, for weights of `format`. The marks start cleared.
#[inline(always)]
pub fn quantize<S: Simd>(
    simd: S,
    format: Format,
    row: &[f32],
    columns: Range<usize>,
    inputs: &mut Inputs<&mut [u8], &mut [u64]>,
    index: usize,
) {
    let mut sizes = [simd.splat(0.0); 2];
    for pair in row.as_chunks::<{ 2 * LANES }>().0 {
        for (size, vector) in sizes.iter_mut().zip(pair.as_chunks().0) {
            *size = simd.add(*size, abs(simd, simd.load(vector)));
        }
    }
    let bound = outlier_ratio(format) * simd.sum(simd.add(sizes[0], sizes[1])) / row.len() as f32;
    match block_columns(format) {
        16 => quantize_blocks::<S, 4>(simd, &row[columns], bound, inputs, index),
        _ => quantize_blocks::<S, 8>(simd, &row[columns], bound, inputs, index),
    }
}

#[inline(always)]
fn quantize_blocks<S: Simd, const QUADS: usize>(
    simd: S,
    row: &[f32],
    bound: f32,
    inputs: &mut Inputs<&mut [u8], &mut [u64]>,
    index: usize,
) {
    let blocks: &mut [Block<QUADS>] = bytemuck::cast_slice_mut(inputs.blocks);
    let remainders: &mut [Block<QUADS>] = bytemuck::cast_slice_mut(inputs.remainders);
    let rows = blocks.len() / inputs.marks.len();
    for (position, numbers) in row.chunks_exact(4 * QUADS).enumerate() {
        let block = &mut blocks[position * rows + index];
        round_block(simd, numbers, block);
        if 127.0 * block.scale > bound {
            let mut lost = [[0.0; 4]; QUADS];
            let pairs = numbers.iter().zip(block.codes.as_flattened());
            for (lost, (number, &code)) in lost.as_flattened_mut().iter_mut().zip(pairs) {
                *lost = number - block.scale * f32::from(code);
            }
            round_block(simd, lost.as_flattened(), &mut remainders[position * rows + index]);
            inputs.marks[position] |= 1 << index;
        }
    }
}

#[inline(always)]
fn round_block<S: Simd, const QUADS: usize>(simd: S, numbers: &[f32], block: &mut Block<QUADS>) {
    let vectors = numbers.as_chunks().0;
    let mut peak = simd.splat(1e-30);
    for vector in vectors {
        peak = simd.max(abs(simd, simd.load(vector)), peak);
    }
    let peak = simd.highest(peak);
    let (factor, mut sum) = (simd.splat(127.0 / peak), simd.splat(0.0));
    for (codes, pair) in block.codes.as_chunks_mut().0.iter_mut().zip(vectors.chunks_exact(2)) {
        let low = round(simd, simd.mul(simd.load(&pair[0]), factor));
        let high = round(simd, simd.mul(simd.load(&pair[1]), factor));
        *codes = simd.narrow(low, high);
        sum = simd.add(sum, simd.add(low, high));
    }
    (block.scale, block.sum) = (peak * (1.0 / 127.0), simd.sum(sum));
}
