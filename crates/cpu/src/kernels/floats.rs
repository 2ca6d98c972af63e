//! Multiplies f32 rows by panels: float and mxfp8 weights, and attention's keys and values.
//!
//! A panel is a series of steps. A step has one number for each of [`PANEL`] outputs, and is
//! multiplied by one number of each input row. Up to six rows are in registers at once, so each
//! step is decoded once for all of them. Every output adds its steps in order.

use super::Sums;
use crate::simd::{E4M3_SHORTFALL, LANES, Simd};
use kiln_program::FloatType;

/// Outputs in a panel.
pub const PANEL: usize = 2 * LANES;

/// Steps that share their scales, in the encodings that have a scale for each output.
pub const SCALED_STEPS: usize = 32;

/// Two vectors of sums for each row, and two of weights, leave one register for the input.
const MOST_ROWS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    /// In the order of [`place_in_step`].
    Float(FloatType),
    /// E4M3 numbers, with an E8M0 scale for each output and [`SCALED_STEPS`].
    Mxfp8,
    /// Signed bytes, with an f16 scale for each output and [`SCALED_STEPS`].
    KeyLevels,
    /// Signed bytes, with an f32 scale for each step.
    ValueLevels,
}

/// Where in a step an output's number lies. Two bf16 share a word, and a shift and a mask part them.
pub fn place_in_step(float: FloatType, output: usize) -> usize {
    if float == FloatType::Bf16 { output % LANES * 2 + output / LANES } else { output }
}

#[derive(Clone, Copy, Default)]
pub struct Panel<'a> {
    pub codes: &'a [u8],
    pub scales: &'a [u8],
    /// Memory that will be needed soon. It is prefetched evenly while this panel is multiplied.
    pub upcoming: &'a [u8],
}

pub struct Product<'a> {
    pub encoding: Encoding,
    /// Their outputs lie side by side in the sums.
    pub panels: &'a [Panel<'a>],
    pub steps: usize,
    pub inputs: &'a [f32],
    /// Where each input row starts.
    pub starts: &'a [usize],
    /// Whether to go on from the sums, instead of from zero.
    pub accumulate: bool,
}

/// Turns the steps of one encoding into floats.
pub(super) trait Decoder {
    const STEP_BYTES: usize;
    /// Steps for which [`Decoder::scales`] holds.
    const RUN: usize = usize::MAX;

    #[inline(always)]
    fn scales<S: Simd>(simd: S, _scales: &[u8], _run: usize) -> [S::Floats; 2] {
        [simd.splat(1.0); 2]
    }

    /// The scale of one step, in the encodings that have one.
    #[inline(always)]
    fn step_scale(_scales: &[u8], _step: usize) -> Option<f32> {
        None
    }

    fn decode<S: Simd>(simd: S, step: &[u8], scales: [S::Floats; 2]) -> [S::Floats; 2];
}

pub(super) struct F32;
pub(super) struct F16;
pub(super) struct Bf16;
struct Mxfp8;
pub(super) struct KeyLevels;
struct ValueLevels;

impl Decoder for F32 {
    const STEP_BYTES: usize = 4 * PANEL;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, step: &[u8], _: [S::Floats; 2]) -> [S::Floats; 2] {
        let halves = step.as_chunks().0;
        [simd.as_floats(simd.load_bits(&halves[0])), simd.as_floats(simd.load_bits(&halves[1]))]
    }
}

impl Decoder for F16 {
    const STEP_BYTES: usize = 2 * PANEL;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, step: &[u8], _: [S::Floats; 2]) -> [S::Floats; 2] {
        let halves = step.as_chunks().0;
        [simd.load_f16(&halves[0]), simd.load_f16(&halves[1])]
    }
}

impl Decoder for Bf16 {
    const STEP_BYTES: usize = 2 * PANEL;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, step: &[u8], _: [S::Floats; 2]) -> [S::Floats; 2] {
        let pairs = simd.load_bits(&step.as_chunks().0[0]);
        let high = simd.and(pairs, simd.splat_word(0xffff_0000));
        [simd.as_floats(simd.shift_left(pairs, 16)), simd.as_floats(high)]
    }
}

impl Decoder for Mxfp8 {
    const STEP_BYTES: usize = PANEL;
    const RUN: usize = SCALED_STEPS;

    #[inline(always)]
    fn scales<S: Simd>(simd: S, scales: &[u8], run: usize) -> [S::Floats; 2] {
        let (halves, factor) = (&scales.as_chunks().0[2 * run..], simd.splat(E4M3_SHORTFALL));
        [simd.mul(e8m0(simd, &halves[0]), factor), simd.mul(e8m0(simd, &halves[1]), factor)]
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, step: &[u8], [low, high]: [S::Floats; 2]) -> [S::Floats; 2] {
        let halves = step.as_chunks().0;
        [simd.mul(simd.load_e4m3(&halves[0]), low), simd.mul(simd.load_e4m3(&halves[1]), high)]
    }
}

impl Decoder for KeyLevels {
    const STEP_BYTES: usize = PANEL;
    const RUN: usize = SCALED_STEPS;

    #[inline(always)]
    fn scales<S: Simd>(simd: S, scales: &[u8], run: usize) -> [S::Floats; 2] {
        load_step::<S, F16>(simd, &scales[run * F16::STEP_BYTES..])
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, step: &[u8], scales: [S::Floats; 2]) -> [S::Floats; 2] {
        let halves = step.as_chunks().0;
        let (low, high) = (simd.widen(&halves[0]), simd.widen(&halves[1]));
        [simd.mul(simd.convert(low), scales[0]), simd.mul(simd.convert(high), scales[1])]
    }
}

impl Decoder for ValueLevels {
    const STEP_BYTES: usize = PANEL;

    #[inline(always)]
    fn step_scale(scales: &[u8], step: usize) -> Option<f32> {
        Some(f32::from_le_bytes(scales.as_chunks().0[step]))
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, step: &[u8], scales: [S::Floats; 2]) -> [S::Floats; 2] {
        KeyLevels::decode(simd, step, scales)
    }
}

/// Decodes one step of plain floats.
#[inline(always)]
pub(super) fn load_step<S: Simd, D: Decoder>(simd: S, step: &[u8]) -> [S::Floats; 2] {
    D::decode(simd, &step[..D::STEP_BYTES], [simd.splat(1.0); 2])
}

/// Powers of two. The smallest, which is not a normal f32, reads as zero.
#[inline(always)]
pub(super) fn e8m0<S: Simd>(simd: S, codes: &[u8; LANES]) -> S::Floats {
    let exponents = simd.shift_left(simd.widen(codes), 23);
    simd.as_floats(simd.and(exponents, simd.splat_word(0x7f80_0000)))
}

/// `sums[row][output] = Σ inputs[row][step] * panels[step][output]`.
#[inline(always)]
pub fn multiply_floats<S: Simd>(simd: S, product: &Product, sums: Sums) {
    match product.encoding {
        Encoding::Float(FloatType::F32) => split_rows::<S, F32>(simd, product, sums),
        Encoding::Float(FloatType::F16) => split_rows::<S, F16>(simd, product, sums),
        Encoding::Float(FloatType::Bf16) => split_rows::<S, Bf16>(simd, product, sums),
        Encoding::Mxfp8 => split_rows::<S, Mxfp8>(simd, product, sums),
        Encoding::KeyLevels => split_rows::<S, KeyLevels>(simd, product, sums),
        Encoding::ValueLevels => split_rows::<S, ValueLevels>(simd, product, sums),
    }
}

/// One pass over the panels, for as many rows as fit in registers.
struct Sweep<'a> {
    product: &'a Product<'a>,
    starts: &'a [usize],
    /// The sweeps take turns to prefetch. This one starts here, and moves so far with each step.
    prefetch_from: usize,
    prefetch_stride: usize,
}

#[inline(always)]
fn split_rows<S: Simd, D: Decoder>(simd: S, product: &Product, sums: Sums) {
    let rows = product.starts.len();
    let sweeps = if S::BLOCKS_REGISTERS { rows.div_ceil(MOST_ROWS) } else { rows };
    let prefetch_stride = product.panels[0].upcoming.len().div_ceil(sweeps * product.steps);
    let mut first = 0;
    for index in 0..sweeps {
        let count = (rows - first).div_ceil(sweeps - index);
        let sweep = &Sweep {
            product,
            starts: &product.starts[first..first + count],
            prefetch_from: index * product.steps * prefetch_stride,
            prefetch_stride,
        };
        let sums = Sums { numbers: &mut sums.numbers[first * sums.stride..], stride: sums.stride };
        match count {
            _ if !S::BLOCKS_REGISTERS => vectorised!(simd, sweep.run::<S, D, 1>(simd, sums)),
            1 => vectorised!(simd, sweep.run::<S, D, 1>(simd, sums)),
            2 => vectorised!(simd, sweep.run::<S, D, 2>(simd, sums)),
            3 => vectorised!(simd, sweep.run::<S, D, 3>(simd, sums)),
            4 => vectorised!(simd, sweep.run::<S, D, 4>(simd, sums)),
            5 => vectorised!(simd, sweep.run::<S, D, 5>(simd, sums)),
            _ => vectorised!(simd, sweep.run::<S, D, MOST_ROWS>(simd, sums)),
        }
        first += count;
    }
}

impl Sweep<'_> {
    /// Few rows take two panels at once, to have enough sums that do not wait for each other.
    #[inline(always)]
    fn run<S: Simd, D: Decoder, const ROWS: usize>(&self, simd: S, mut sums: Sums) {
        let Product { panels, inputs, steps, .. } = *self.product;
        let mut rows = [inputs; ROWS];
        for (row, &start) in rows.iter_mut().zip(self.starts) {
            *row = &inputs[start..][..steps];
        }
        let mut done = 0;
        if const { S::BLOCKS_REGISTERS && 2 * ROWS <= MOST_ROWS } {
            for pair in panels.as_chunks::<2>().0 {
                self.block::<S, D, ROWS, 2>(simd, rows, pair, &mut sums, done);
                done += 2;
            }
        }
        for (index, panel) in panels.iter().enumerate().skip(done) {
            self.block::<S, D, ROWS, 1>(simd, rows, std::array::from_ref(panel), &mut sums, index);
        }
    }

    #[inline(always)]
    fn block<S: Simd, D: Decoder, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        rows: [&[f32]; ROWS],
        panels: &[Panel; PANELS],
        sums: &mut Sums,
        first_panel: usize,
    ) {
        let steps = self.product.steps;
        assert!(panels.iter().all(|panel| panel.codes.len() >= steps * D::STEP_BYTES));
        let (stride, numbers) = (sums.stride, &mut sums.numbers[first_panel * PANEL..]);
        let mut totals = [[[simd.splat(0.0); 2]; PANELS]; ROWS];
        if self.product.accumulate {
            for (row, totals) in totals.iter_mut().enumerate() {
                let stored = numbers[row * stride..][..PANELS * PANEL].as_chunks().0;
                for (total, stored) in totals.as_flattened_mut().iter_mut().zip(stored) {
                    *total = simd.load(stored);
                }
            }
        }
        let mut ahead = self.prefetch_from;
        for run in 0..steps.div_ceil(D::RUN) {
            let mut scales = [[simd.splat(1.0); 2]; PANELS];
            for (scales, panel) in scales.iter_mut().zip(panels) {
                *scales = D::scales(simd, panel.scales, run);
            }
            for step in run * D::RUN..steps.min((run + 1).saturating_mul(D::RUN)) {
                for (index, panel) in panels.iter().enumerate() {
                    simd.prefetch(panel.upcoming.as_ptr().wrapping_add(ahead));
                    let bytes = step * D::STEP_BYTES..(step + 1) * D::STEP_BYTES;
                    // SAFETY: the panel was checked above to hold `steps` steps.
                    let codes = unsafe { panel.codes.get_unchecked(bytes) };
                    let scales = match D::step_scale(panel.scales, step) {
                        Some(scale) => [simd.splat(scale); 2],
                        None => scales[index],
                    };
                    let [low, high] = D::decode(simd, codes, scales);
                    for (totals, row) in totals.iter_mut().zip(&rows) {
                        // SAFETY: `run` cut each row to `steps` numbers.
                        let input = simd.splat(unsafe { *row.get_unchecked(step) });
                        totals[index][0] = simd.mul_add(low, input, totals[index][0]);
                        totals[index][1] = simd.mul_add(high, input, totals[index][1]);
                    }
                }
                ahead += self.prefetch_stride;
            }
        }
        for (row, totals) in totals.iter().enumerate() {
            let stored = numbers[row * stride..][..PANELS * PANEL].as_chunks_mut().0;
            for (&total, stored) in totals.as_flattened().iter().zip(stored) {
                simd.store(stored, total);
            }
        }
    }
}
