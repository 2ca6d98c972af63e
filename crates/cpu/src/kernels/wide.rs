//! The float products of many rows on AVX-512, where a step of a panel is one register.
//!
//! Eight rows meet two panels at a time. Every output adds its steps in order, as in
//! [`super::floats`], so the results are the same to the bit.

use super::Sums;
use super::floats::{Arrangement, Product};
use super::steps::PANEL;
use crate::simd::avx2::Avx512;
use kiln_program::FloatType;
use std::arch::x86_64::*;
use std::array::from_fn;

/// Rows that are 4 KiB apart share a set of the first-level cache, which has eight ways.
const MOST_ROWS: usize = 8;

/// The steps between two prefetches.
const UNROLLED: usize = 4;

pub fn multiply(_: Avx512, float: FloatType, product: &Product, sums: Sums) {
    // SAFETY: an `Avx512` exists only on a processor with these instructions.
    unsafe {
        match float {
            FloatType::F32 => sweeps::<{ 4 * PANEL }, false>(product, sums),
            FloatType::F16 => sweeps::<{ 2 * PANEL }, false>(product, sums),
            FloatType::Bf16 => sweeps::<{ 2 * PANEL }, true>(product, sums),
        }
    }
}

/// Some rows against two panels. Where there are too few of either, the last is repeated.
struct Block<'a> {
    product: &'a Product<'a>,
    starts: &'a [usize],
    panels: [usize; 2],
    /// Which of how many sweeps over those panels it is. They take turns to prefetch.
    turn: [usize; 2],
}

#[target_feature(enable = "avx512f,avx512bw")]
fn sweeps<const STEP_BYTES: usize, const BF16: bool>(product: &Product, sums: Sums) {
    let panels = match product.arrangement {
        Arrangement::Panels { .. } => product.pieces.len(),
        Arrangement::Pages { panels, .. } => panels,
    };
    let sweeps = product.starts.chunks(MOST_ROWS);
    for first in (0..panels).step_by(2) {
        for (index, starts) in sweeps.clone().enumerate() {
            let (panels, turn) = ([first, (first + 1).min(panels - 1)], [index, sweeps.len()]);
            let block = Block { product, starts, panels, turn };
            let numbers = &mut sums.numbers[index * MOST_ROWS * sums.stride..];
            let sums = Sums { numbers, stride: sums.stride };
            match starts.len() {
                ..=4 => block.run::<STEP_BYTES, BF16, 4>(sums),
                _ => block.run::<STEP_BYTES, BF16, MOST_ROWS>(sums),
            }
        }
    }
}

impl Block<'_> {
    #[inline(never)]
    #[target_feature(enable = "avx512f,avx512bw")]
    fn run<const STEP_BYTES: usize, const BF16: bool, const ROWS: usize>(&self, mut sums: Sums) {
        let (Product { pieces, inputs, arrangement, .. }, last) =
            (self.product, self.starts.len() - 1);
        let mut totals = [[_mm512_setzero_ps(); 2]; ROWS];
        let (steps, runs, all_steps) = match *arrangement {
            Arrangement::Panels { steps } => (steps, 1, steps),
            Arrangement::Pages { panels, .. } => (PANEL, pieces.len(), panels * PANEL),
        };
        if let Arrangement::Pages { resume: true, .. } = arrangement {
            for (row, totals) in totals.iter_mut().enumerate() {
                for (total, panel) in totals.iter_mut().zip(self.panels) {
                    // SAFETY: a panel of sums is sixteen floats.
                    *total = unsafe {
                        _mm512_loadu_ps(sums.panel(row.min(last), panel).as_ptr().cast())
                    };
                }
            }
        }
        let stride = pieces[0].upcoming.len().div_ceil(self.turn[1] * all_steps);
        let starts: [usize; ROWS] = from_fn(|row| self.starts[row.min(last)]);
        assert!(starts.iter().all(|start| start + runs * steps <= inputs.len()));
        for run in 0..runs {
            let (mut codes, mut upcoming) = ([inputs.as_ptr().cast(); 2], [std::ptr::null(); 2]);
            for (side, panel) in self.panels.into_iter().enumerate() {
                let (piece, first_step) = match arrangement {
                    Arrangement::Panels { .. } => (&pieces[panel], 0),
                    Arrangement::Pages { .. } => (&pieces[run], panel * PANEL),
                };
                codes[side] = piece.codes[first_step * STEP_BYTES..][..steps * STEP_BYTES].as_ptr();
                let ahead = (self.turn[0] * all_steps + first_step) * stride;
                upcoming[side] = piece.upcoming.as_ptr().wrapping_add(ahead);
            }
            let mut columns = inputs[run * steps..].as_ptr();
            // SAFETY: the panels and the rows were checked above to hold that many steps.
            unsafe {
                for _ in 0..steps / UNROLLED {
                    for upcoming in &mut upcoming {
                        _mm_prefetch::<_MM_HINT_T1>(upcoming.cast());
                        *upcoming = upcoming.wrapping_add(UNROLLED * stride);
                    }
                    for _ in 0..UNROLLED {
                        add_step::<STEP_BYTES, BF16, ROWS>(
                            &mut totals,
                            &mut codes,
                            &mut columns,
                            &starts,
                        );
                    }
                }
                for _ in 0..steps % UNROLLED {
                    add_step::<STEP_BYTES, BF16, ROWS>(
                        &mut totals,
                        &mut codes,
                        &mut columns,
                        &starts,
                    );
                }
            }
        }
        for (row, totals) in totals.iter().enumerate() {
            for (total, panel) in totals.iter().zip(self.panels) {
                // SAFETY: a panel of sums is sixteen floats.
                unsafe {
                    _mm512_storeu_ps(sums.panel(row.min(last), panel).as_mut_ptr().cast(), *total)
                };
            }
        }
    }
}

/// Adds one step, and moves past it.
///
/// # Safety
/// The processor has AVX-512, each of `codes` has a step left, and `columns` has a number at each
/// of `starts`.
#[inline(always)]
unsafe fn add_step<const STEP_BYTES: usize, const BF16: bool, const ROWS: usize>(
    totals: &mut [[__m512; 2]; ROWS],
    codes: &mut [*const u8; 2],
    columns: &mut *const f32,
    starts: &[usize; ROWS],
) {
    // SAFETY: as the caller promises.
    unsafe {
        let (left, right) =
            (decode::<STEP_BYTES, BF16>(codes[0]), decode::<STEP_BYTES, BF16>(codes[1]));
        for (totals, &start) in totals.iter_mut().zip(starts) {
            let input = _mm512_set1_ps(*columns.add(start));
            *totals =
                [_mm512_fmadd_ps(left, input, totals[0]), _mm512_fmadd_ps(right, input, totals[1])];
        }
        *codes = [codes[0].add(STEP_BYTES), codes[1].add(STEP_BYTES)];
        *columns = columns.add(1);
    }
}

/// # Safety
/// The processor has AVX-512, and `step` points to `STEP_BYTES` bytes.
#[inline(always)]
unsafe fn decode<const STEP_BYTES: usize, const BF16: bool>(step: *const u8) -> __m512 {
    /// Moves the first bf16 of each word to its top, and in the upper eight words keeps the second.
    const PARTING: [u32; PANEL] = {
        let (mut picks, mut output) = ([0; PANEL], 0);
        while output < PANEL {
            let byte = (output % 4 * 4 + output / 8 * 2) as u8;
            picks[output] = u32::from_le_bytes([128, 128, byte, byte + 1]);
            output += 1;
        }
        picks
    };
    // SAFETY: as the caller promises.
    unsafe {
        if STEP_BYTES == size_of::<__m512>() {
            return _mm512_loadu_ps(step.cast());
        }
        let halves = _mm256_loadu_si256(step.cast());
        if !BF16 {
            return _mm512_cvtph_ps(halves);
        }
        let picks = _mm512_loadu_si512(PARTING.as_ptr().cast());
        _mm512_castsi512_ps(_mm512_shuffle_epi8(_mm512_broadcast_i64x4(halves), picks))
    }
}
