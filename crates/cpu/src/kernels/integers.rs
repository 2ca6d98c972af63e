//! Multiplies int8 activations by quantized weights.
//!
//! Weights come in bands of eight rows, one row in each lane, so nothing is summed across lanes.
//! A band is a series of groups: the rows' scales, then the codes of each block of columns as
//! [`crate::planes`], in which lane `row` of vector `index` has columns `4 * index..4 * index + 4`.
//!
//! A block of weights is unpacked into registers once, and meets that block of every input row.

use super::Sums;
use super::band_pairs::band_pairs;
use super::quantize::{Block, Inputs, input_bytes};
use super::steps::{Bf16, Decoder, F16, F32, e8m0};
use crate::planes::{self, VECTOR};
use crate::simd::{E4M3_SHORTFALL, LANES, SIGNED, Simd};
use kiln_program::ggml::IQ4_LEVELS;
use kiln_program::minifloat::E2M1;
use kiln_program::{FloatType, Format, GgmlType, Plane};

/// The most input rows of a product. Each has a bit in a mark.
pub const MOST_ROWS: usize = 48;

/// How far ahead of its use a weight is prefetched, in bytes.
const PREFETCH_DISTANCE: usize = 2048;
pub(super) const CACHE_LINE: usize = 64;

/// Twice an E2M1 number is whole, and this much more makes it unsigned.
const E2M1_OFFSET: u8 = 12;
const E2M1_LEVELS: [u8; 16] = {
    let (mut levels, mut code) = ([0; 16], 0);
    while code < levels.len() {
        levels[code] = (2.0 * E2M1[code] + E2M1_OFFSET as f32) as u8;
        code += 1;
    }
    levels
};

/// The size of the scales and biases with which a band's group starts.
pub fn header_bytes(format: Format) -> usize {
    let bytes = |plane| format.row_bytes(plane, format.group());
    LANES * (bytes(Plane::Scales) + bytes(Plane::Biases))
}

pub struct Product<'a> {
    pub format: Format,
    pub columns: usize,
    /// Whole pairs of bands. Their outputs lie side by side in the sums.
    pub bands: &'a [u8],
    pub inputs: Inputs<&'a [u8], &'a [u64]>,
}

impl Product<'_> {
    pub fn rows(&self) -> usize {
        self.inputs.blocks.len() / input_bytes(self.format, self.columns)
    }
}

/// `sums[row][output] = Σ inputs[row][column] * weights[output][column]`.
#[inline(always)]
pub fn multiply_integers<S: Simd>(simd: S, product: &Product, sums: Sums) {
    const E2M1_LARGEST: u8 = 2 * E2M1_OFFSET;
    match (product.format, product.format.bits()) {
        (Format::Mxfp4, _) => multiply::<S, 4, 8, E2M1_LARGEST>(simd, product, sums),
        (Format::Nvfp4 | Format::Nvfp4F16, _) => {
            multiply::<S, 4, 4, E2M1_LARGEST>(simd, product, sums)
        }
        (Format::Ggml(GgmlType::IQ4_NL), _) => multiply::<S, 4, 8, SIGNED>(simd, product, sums),
        (_, 2) => multiply::<S, 2, 8, 3>(simd, product, sums),
        (_, 3) => multiply::<S, 3, 8, 7>(simd, product, sums),
        (_, 4) => multiply::<S, 4, 8, 15>(simd, product, sums),
        (_, 5) => multiply::<S, 5, 8, 31>(simd, product, sums),
        (_, 6) => multiply::<S, 6, 8, 63>(simd, product, sums),
        _ => multiply::<S, 8, 8, SIGNED>(simd, product, sums),
    }
}

#[inline(always)]
fn multiply<S: Simd, const BITS: usize, const QUADS: usize, const LARGEST: u8>(
    simd: S,
    product: &Product,
    sums: Sums,
) {
    let rows = product.rows();
    // A constant count keeps the sums in registers.
    match rows {
        1 if S::BLOCKS_REGISTERS => {
            vectorised!(simd, bands::<S, BITS, QUADS, LARGEST, 1>(simd, product, 1, sums))
        }
        2 if S::BLOCKS_REGISTERS => {
            vectorised!(simd, bands::<S, BITS, QUADS, LARGEST, 2>(simd, product, 2, sums))
        }
        // The usual steps with drafts, on the usual weights.
        3 if const { S::SHARES_INPUTS && LARGEST == 15 } => {
            vectorised!(simd, band_pairs::<S, BITS, QUADS, LARGEST, 3>(simd, product, sums))
        }
        4 if const { S::SHARES_INPUTS && LARGEST == 15 } => {
            vectorised!(simd, band_pairs::<S, BITS, QUADS, LARGEST, 4>(simd, product, sums))
        }
        _ => vectorised!(
            simd,
            bands::<S, BITS, QUADS, LARGEST, MOST_ROWS>(simd, product, rows, sums)
        ),
    }
}

#[inline(always)]
fn bands<S: Simd, const BITS: usize, const QUADS: usize, const LARGEST: u8, const ROWS: usize>(
    simd: S,
    product: &Product,
    rows: usize,
    mut sums: Sums,
) {
    let format = product.format;
    let (header, block_bytes) = (header_bytes(format), QUADS * BITS / 8 * VECTOR);
    let (groups, group_blocks) = (product.columns / format.group(), format.group() / (4 * QUADS));
    let (mut weights, mut column) = (product.bands, 0);
    let mut totals = [simd.splat(0.0); ROWS];
    let mut accumulator = Accumulator::<S, QUADS, LARGEST, ROWS>::new(product, &mut totals[..rows]);
    while !weights.is_empty() {
        let mut block = 0;
        for _ in 0..groups {
            let scales = group_scales::<S, BITS, LARGEST>(simd, format, weights);
            weights = &weights[header..];
            for _ in 0..group_blocks {
                let (stored, rest) = weights.split_at(block_bytes);
                prefetch(simd, stored);
                accumulator.add(
                    simd,
                    block,
                    &levels::<S, BITS, QUADS, LARGEST>(simd, stored),
                    scales,
                );
                (weights, block) = (rest, block + 1);
            }
        }
        accumulator.finish(simd, &mut sums, column);
        column += LANES;
    }
}

/// Starts loading as many bytes as `stored` has, some way ahead of it.
#[inline(always)]
pub(super) fn prefetch<S: Simd>(simd: S, stored: &[u8]) {
    for line in 0..stored.len().div_ceil(CACHE_LINE) {
        simd.prefetch(stored.as_ptr().wrapping_add(PREFETCH_DISTANCE + line * CACHE_LINE));
    }
}

/// One band's sums for each input row, of which there are at most `ROWS`.
pub(super) struct Accumulator<'a, S: Simd, const QUADS: usize, const LARGEST: u8, const ROWS: usize>
{
    blocks: &'a [Block<QUADS>],
    remainders: &'a [Block<QUADS>],
    marks: &'a [u64],
    totals: &'a mut [S::Floats],
}

impl<'a, S: Simd, const QUADS: usize, const LARGEST: u8, const ROWS: usize>
    Accumulator<'a, S, QUADS, LARGEST, ROWS>
{
    #[inline(always)]
    pub fn new(product: &'a Product, totals: &'a mut [S::Floats]) -> Self {
        let Inputs { blocks, remainders, marks } = product.inputs;
        let [blocks, remainders] = [blocks, remainders].map(bytemuck::cast_slice);
        Self { blocks, remainders, marks, totals }
    }

    /// Adds the product of the weights with that block of every input row.
    #[inline(always)]
    pub fn add(
        &mut self,
        simd: S,
        block: usize,
        levels: &[S::Bits; QUADS],
        scales: [S::Floats; 2],
    ) {
        let rows = self.totals.len();
        let mut left = (&self.blocks[block * rows..][..rows], &mut *self.totals);
        if const { S::BLOCKS_REGISTERS && ROWS > 1 } {
            left = add_block::<S, QUADS, LARGEST, 4>(simd, levels, scales, left);
            left = add_block::<S, QUADS, LARGEST, 2>(simd, levels, scales, left);
        }
        add_block::<S, QUADS, LARGEST, 1>(simd, levels, scales, left);
        let mut mark = self.marks[block];
        while mark != 0 {
            let row = (mark.trailing_zeros() as usize).min(ROWS - 1);
            let remainder =
                (&self.remainders[block * rows + row..][..1], &mut self.totals[row..=row]);
            add_block::<S, QUADS, LARGEST, 1>(simd, levels, scales, remainder);
            mark &= mark - 1;
        }
    }

    /// Stores the sums from that column on, and starts again.
    #[inline(always)]
    pub fn finish(&mut self, simd: S, sums: &mut Sums, column: usize) {
        for (row, total) in self.totals.iter_mut().enumerate() {
            let stored = &mut sums.numbers[row * sums.stride + column..];
            simd.store(&mut stored.as_chunks_mut().0[0], *total);
            *total = simd.splat(0.0);
        }
    }
}

/// The scale and the bias that turn a group's [`levels`] into weights.
#[inline(always)]
pub(super) fn group_scales<S: Simd, const BITS: usize, const LARGEST: u8>(
    simd: S,
    format: Format,
    header: &[u8],
) -> [S::Floats; 2] {
    if LARGEST == 2 * E2M1_OFFSET {
        let scale = match format {
            Format::Mxfp4 => simd.mul(e8m0(simd, &header.as_chunks().0[0]), simd.splat(0.5)),
            Format::Nvfp4F16 => simd.mul(simd.load_f16(&header.as_chunks().0[0]), simd.splat(0.5)),
            _ => {
                // The second half of this is codes, and goes unused.
                let mut halves = [0; VECTOR];
                simd.store_bits(&mut halves, simd.e4m3_as_f16(&header.as_chunks().0[0]));
                simd.mul(F16::decode(simd, &halves)[0], simd.splat(0.5 * E4M3_SHORTFALL))
            }
        };
        return [scale, simd.mul(scale, simd.splat(-f32::from(E2M1_OFFSET)))];
    }
    if let Format::Ggml(_) = format {
        let scale = simd.load_f16(&header.as_chunks().0[0]);
        let centre = if LARGEST == SIGNED { 0 } else { 1 << (BITS - 1) };
        return [scale, simd.mul(scale, simd.splat(-centre as f32))];
    }
    let [scale, bias] = match format {
        Format::Affine { scale_type: FloatType::Bf16, .. } => Bf16::decode(simd, header),
        Format::Affine { scale_type: FloatType::F16, .. } => F16::decode(simd, header),
        _ => F32::decode(simd, header),
    };
    match LARGEST {
        SIGNED => [scale, simd.mul_add(scale, simd.splat(128.0), bias)],
        _ => [scale, bias],
    }
}

/// A block's codes as bytes that [`Simd::dot`] can take.
#[inline(always)]
pub(super) fn levels<S: Simd, const BITS: usize, const QUADS: usize, const LARGEST: u8>(
    simd: S,
    block: &[u8],
) -> [S::Bits; QUADS] {
    let mut levels = planes::unpack::<S, BITS, QUADS>(simd, block);
    for level in &mut levels {
        if LARGEST == 2 * E2M1_OFFSET {
            *level = simd.look_up(&E2M1_LEVELS, *level);
        } else if LARGEST == SIGNED && BITS == 4 {
            *level = simd.look_up(bytemuck::cast_ref(&IQ4_LEVELS), *level);
        } else if LARGEST == SIGNED {
            *level = simd.xor(*level, simd.splat_word(0x8080_8080));
        }
    }
    levels
}

/// Adds one block to the totals of `ROWS` rows at a time, and returns the rows that are left.
#[inline(always)]
fn add_block<'a, S: Simd, const QUADS: usize, const LARGEST: u8, const ROWS: usize>(
    simd: S,
    levels: &[S::Bits; QUADS],
    scales: [S::Floats; 2],
    (inputs, totals): (&'a [Block<QUADS>], &'a mut [S::Floats]),
) -> (&'a [Block<QUADS>], &'a mut [S::Floats]) {
    let (inputs, other_inputs) = inputs.as_chunks::<ROWS>();
    let (totals, other_totals) = totals.as_chunks_mut::<ROWS>();
    for (inputs, totals) in inputs.iter().zip(totals) {
        let dots =
            simd.dot::<QUADS, LARGEST, ROWS>(levels, std::array::from_fn(|row| &inputs[row].codes));
        for ((total, input), dot) in totals.iter_mut().zip(inputs).zip(dots) {
            add_dot(simd, dot, scales, input, total);
        }
    }
    (other_inputs, other_totals)
}

/// Every kernel rounds this way, so that a row's result does not depend on its company.
#[inline(always)]
pub(super) fn add_dot<S: Simd, const QUADS: usize>(
    simd: S,
    dot: S::Bits,
    [scale, bias]: [S::Floats; 2],
    input: &Block<QUADS>,
    total: &mut S::Floats,
) {
    let offset = simd.mul(bias, simd.splat(input.sum));
    let weighted = simd.mul_add(simd.convert(dot), scale, offset);
    *total = simd.mul_add(weighted, simd.splat(input.scale), *total);
}
