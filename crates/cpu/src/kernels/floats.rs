//! Multiplies f32 rows by panels: float and mxfp8 weights, and attention's keys and values.
//!
//! A panel is a series of steps. A step has one number for each of [`PANEL`] outputs, and is
//! multiplied by one number of each input row. Up to six rows are in registers at once, so each
//! step is decoded once for all of them. Every output adds its steps in order.

use super::Sums;
use super::steps::{Bf16, Decoder, E4m3, F16, F32, GROUP, Levels, PANEL, Staging};
use crate::simd::Simd;
use kiln_program::FloatType;
use std::array::from_fn;

/// Two vectors of sums for each row, and two of weights, leave one register for the input.
const MOST_ROWS: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Float(FloatType),
    Mxfp8,
    /// Signed bytes with f16 scales.
    Levels,
}

/// Some numbers in one encoding.
#[derive(Clone, Copy, Default)]
pub struct Piece<'a> {
    pub codes: &'a [u8],
    /// Sixteen for each group.
    pub scales: &'a [u8],
    /// Memory that will be needed soon. It is prefetched evenly while this piece is multiplied.
    pub upcoming: &'a [u8],
}

#[derive(Clone, Copy)]
pub enum Arrangement {
    /// Each piece is a panel of so many steps. A group is consecutive steps of one output.
    Panels { steps: usize },
    /// Each piece has the next sixteen steps of so many panels, one panel after another. A group
    /// is consecutive outputs of one step. With `resume`, the sums go on from what they hold.
    Pages { panels: usize, resume: bool },
}

pub struct Product<'a> {
    pub encoding: Encoding,
    pub arrangement: Arrangement,
    pub pieces: &'a [Piece<'a>],
    pub inputs: &'a [f32],
    /// Where each input row starts.
    pub starts: &'a [usize],
}

/// `sums[row][output] = Σ inputs[row][step] * panels[step][output]`.
#[inline(always)]
pub fn multiply_floats<S: Simd>(simd: S, product: &Product, sums: Sums) {
    use {Encoding::Float, FloatType as Type};
    #[cfg(target_arch = "x86_64")]
    if let (Some(avx512), Float(float)) = (simd.avx512(), product.encoding)
        && product.starts.len() > MOST_ROWS
    {
        return super::wide::multiply(avx512, float, product, sums);
    }
    match (product.encoding, matches!(product.arrangement, Arrangement::Pages { .. })) {
        (Float(Type::F32), false) => split_rows::<S, F32, false>(simd, product, sums),
        (Float(Type::F32), true) => split_rows::<S, F32, true>(simd, product, sums),
        (Float(Type::F16), false) => split_rows::<S, F16, false>(simd, product, sums),
        (Float(Type::F16), true) => split_rows::<S, F16, true>(simd, product, sums),
        (Encoding::Levels, false) => split_rows::<S, Levels, false>(simd, product, sums),
        (Encoding::Levels, true) => split_rows::<S, Levels, true>(simd, product, sums),
        (Float(Type::Bf16), false) => split_rows::<S, Bf16, false>(simd, product, sums),
        (Encoding::Mxfp8, false) => split_rows::<S, E4m3, false>(simd, product, sums),
        (encoding, true) => unreachable!("no page holds {encoding:?}"),
    }
}

/// One pass over the pieces, for as many rows as fit in registers.
#[derive(Clone, Copy)]
struct Sweep<'a> {
    pieces: &'a [Piece<'a>],
    panels: usize,
    resume: bool,
    /// The steps of a panel in one piece.
    steps: usize,
    inputs: &'a [f32],
    starts: &'a [usize],
    /// The sweeps take turns to prefetch. This one starts here, and moves so far with each step.
    prefetch_from: usize,
    prefetch_stride: usize,
}

#[inline(always)]
fn split_rows<S: Simd, D: Decoder, const PAGED: bool>(simd: S, product: &Product, sums: Sums) {
    let Product { pieces, inputs, starts, .. } = *product;
    let (panels, steps, resume) = match product.arrangement {
        Arrangement::Panels { steps } => (pieces.len(), steps, false),
        Arrangement::Pages { panels, resume } => (panels, PANEL, resume),
    };
    let sweeps = if S::BLOCKS_REGISTERS { starts.len().div_ceil(MOST_ROWS) } else { starts.len() };
    let piece_steps = if PAGED { panels * steps } else { steps };
    let prefetch_stride = pieces[0].upcoming.len().div_ceil(sweeps * piece_steps);
    let mut first = 0;
    for index in 0..sweeps {
        let count = (starts.len() - first).div_ceil(sweeps - index);
        let (starts, prefetch_from) =
            (&starts[first..][..count], index * piece_steps * prefetch_stride);
        let sweep =
            Sweep { pieces, panels, resume, steps, inputs, starts, prefetch_from, prefetch_stride };
        let sums = Sums { numbers: &mut sums.numbers[first * sums.stride..], stride: sums.stride };
        match count {
            _ if !S::BLOCKS_REGISTERS => sweep.run::<S, D, PAGED, 1>(simd, sums),
            1 => sweep.run::<S, D, PAGED, 1>(simd, sums),
            2 => sweep.run::<S, D, PAGED, 2>(simd, sums),
            3 => sweep.run::<S, D, PAGED, 3>(simd, sums),
            4 => sweep.run::<S, D, PAGED, 4>(simd, sums),
            5 => sweep.run::<S, D, PAGED, 5>(simd, sums),
            _ => sweep.run::<S, D, PAGED, MOST_ROWS>(simd, sums),
        }
        first += count;
    }
}

impl Sweep<'_> {
    /// Few rows take two panels at once, to have enough sums that do not wait for each other.
    #[inline(always)]
    fn run<S: Simd, D: Decoder, const PAGED: bool, const ROWS: usize>(
        self,
        simd: S,
        mut sums: Sums,
    ) {
        vectorised!(simd, {
            let rows: [&[f32]; ROWS] = from_fn(|row| &self.inputs[self.starts[row]..]);
            let mut first = 0;
            while const { S::BLOCKS_REGISTERS && ROWS <= 2 } && first + 2 <= self.panels {
                self.block::<S, D, PAGED, ROWS, 2>(simd, rows, first, &mut sums);
                first += 2;
            }
            for panel in first..self.panels {
                self.block::<S, D, PAGED, ROWS, 1>(simd, rows, panel, &mut sums);
            }
        })
    }

    #[inline(always)]
    fn block<S: Simd, D: Decoder, const PAGED: bool, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        rows: [&[f32]; ROWS],
        first: usize,
        sums: &mut Sums,
    ) {
        let sums = &mut Sums { numbers: &mut sums.numbers[first * PANEL..], stride: sums.stride };
        if PAGED {
            self.through_pages::<S, D, ROWS, PANELS>(simd, rows, first, sums);
        } else {
            self.through_panels::<S, D, ROWS, PANELS>(simd, rows, first, sums);
        }
    }

    /// Scales apply to the sums of each group, which keeps them out of the inner loop.
    #[inline(always)]
    fn through_panels<S: Simd, D: Decoder, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        rows: [&[f32]; ROWS],
        first: usize,
        sums: &mut Sums,
    ) {
        let pieces: [&Piece; PANELS] = from_fn(|panel| &self.pieces[first + panel]);
        let scaled = D::scales(simd, pieces[0].scales, 0).is_some();
        let (groups, length) = if scaled { (self.steps / GROUP, GROUP) } else { (1, self.steps) };
        let mut staging: [Staging; PANELS] = [[[0; _]; _]; _];
        for group in 0..groups {
            let mut codes: [&[u8]; PANELS] = [&[]; _];
            for ((codes, piece), room) in codes.iter_mut().zip(pieces).zip(&mut staging) {
                *codes = D::group(simd, piece.codes, group, room);
            }
            let mut totals = Totals::<S, ROWS, PANELS>::zero(simd);
            let ahead = self.prefetch_from + group * length * self.prefetch_stride;
            totals.add_steps::<D>(
                from_fn(|row| &rows[row][group * length..][..length]),
                codes,
                from_fn(|panel| pieces[panel].upcoming.as_ptr().wrapping_add(ahead)),
                self.prefetch_stride,
            );
            for (panel, piece) in pieces.iter().enumerate() {
                let scales = D::scales(simd, piece.scales, group);
                for (row, totals) in totals.vectors.iter().enumerate() {
                    for (half, stored) in sums.panel(row, panel).iter_mut().enumerate() {
                        let total = match scales {
                            None => totals[panel][half],
                            Some(scales) if group == 0 => {
                                simd.mul(totals[panel][half], scales[half])
                            }
                            Some(scales) => {
                                simd.mul_add(totals[panel][half], scales[half], simd.load(stored))
                            }
                        };
                        simd.store(stored, total);
                    }
                }
            }
        }
    }

    /// Scales apply to the inputs, of which there are far fewer than numbers in a page.
    #[inline(always)]
    fn through_pages<S: Simd, D: Decoder, const ROWS: usize, const PANELS: usize>(
        &self,
        simd: S,
        rows: [&[f32]; ROWS],
        first: usize,
        sums: &mut Sums,
    ) {
        let mut totals = Totals::<S, ROWS, PANELS>::zero(simd);
        for (row, totals) in totals.vectors.iter_mut().enumerate().filter(|_| self.resume) {
            for (panel, totals) in totals.iter_mut().enumerate() {
                let [low, high] = sums.panel(row, panel);
                *totals = [simd.load(low), simd.load(high)];
            }
        }
        let ahead = |panel| self.prefetch_from + (first + panel) * PANEL * self.prefetch_stride;
        let mut scaled = [[0.0; PANEL]; ROWS];
        for (page, piece) in self.pieces.iter().enumerate() {
            let mut inputs: [&[f32]; ROWS] = from_fn(|row| &rows[row][page * PANEL..][..PANEL]);
            if let Some(scales) = D::scales(simd, piece.scales, first * PANEL / GROUP) {
                for (scaled, inputs) in scaled.iter_mut().zip(inputs) {
                    for (half, scaled) in scaled.as_chunks_mut().0.iter_mut().enumerate() {
                        simd.store(
                            scaled,
                            simd.mul(simd.load(&inputs.as_chunks().0[half]), scales[half]),
                        );
                    }
                }
                // A broadcast from memory is free, and one from a register is not.
                let scaled = std::hint::black_box(&scaled);
                inputs = from_fn(|row| &scaled[row][..]);
            }
            totals.add_steps::<D>(
                inputs,
                from_fn(|panel| &piece.codes[(first + panel) * PANEL * D::STEP_BYTES..]),
                from_fn(|panel| piece.upcoming.as_ptr().wrapping_add(ahead(panel))),
                self.prefetch_stride,
            );
        }
        for (row, totals) in totals.vectors.iter().enumerate() {
            for (panel, totals) in totals.iter().enumerate() {
                let [low, high] = sums.panel(row, panel);
                simd.store(low, totals[0]);
                simd.store(high, totals[1]);
            }
        }
    }
}

/// Sums that stay in registers.
struct Totals<S: Simd, const ROWS: usize, const PANELS: usize> {
    simd: S,
    vectors: [[[S::Floats; 2]; PANELS]; ROWS],
}

impl<S: Simd, const ROWS: usize, const PANELS: usize> Totals<S, ROWS, PANELS> {
    #[inline(always)]
    fn zero(simd: S) -> Self {
        Self { simd, vectors: [[[simd.splat(0.0); 2]; PANELS]; ROWS] }
    }

    /// Adds a step for each number of the rows, and prefetches `stride` bytes with each.
    #[inline(always)]
    fn add_steps<D: Decoder>(
        &mut self,
        rows: [&[f32]; ROWS],
        panels: [&[u8]; PANELS],
        mut upcoming: [*const u8; PANELS],
        stride: usize,
    ) {
        let (simd, steps) = (self.simd, rows[0].len());
        assert!(rows.iter().all(|row| row.len() == steps));
        assert!(panels.iter().all(|codes| codes.len() >= steps * D::STEP_BYTES));
        for step in 0..steps {
            for (panel, codes) in panels.iter().enumerate() {
                simd.prefetch(upcoming[panel]);
                upcoming[panel] = upcoming[panel].wrapping_add(stride);
                let bytes = step * D::STEP_BYTES..(step + 1) * D::STEP_BYTES;
                // SAFETY: the panels were checked above to hold that many steps.
                let [low, high] = D::decode(simd, unsafe { codes.get_unchecked(bytes) });
                for (totals, row) in self.vectors.iter_mut().zip(&rows) {
                    // SAFETY: and the rows to hold that many numbers.
                    let input = simd.splat(unsafe { *row.get_unchecked(step) });
                    totals[panel][0] = simd.mul_add(low, input, totals[panel][0]);
                    totals[panel][1] = simd.mul_add(high, input, totals[panel][1]);
                }
            }
        }
    }
}
