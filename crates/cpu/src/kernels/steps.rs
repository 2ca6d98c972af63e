//! Turns one step of a panel, which is a number for each of sixteen outputs, into floats.

use crate::simd::{E4M3_SHORTFALL, LANES, Simd};
use kiln_program::FloatType;

/// Outputs in a panel.
pub const PANEL: usize = 2 * LANES;

/// Where in a step an output's number lies.
pub fn place_in_step(float: FloatType, output: usize) -> usize {
    if float == FloatType::Bf16 { place_in_pairs(output) } else { output }
}

/// The order of bf16 and E4M3 numbers, which are quickest to part into the even and the odd ones.
pub fn place_in_pairs(output: usize) -> usize {
    output % LANES * 2 + output / LANES
}

pub trait Decoder {
    const STEP_BYTES: usize;

    /// Decodes the step at the start of `bytes`.
    fn decode<S: Simd>(simd: S, bytes: &[u8]) -> [S::Floats; 2];

    /// The sixteen scales of a group, if the numbers have scales.
    #[inline(always)]
    fn scales<S: Simd>(_: S, _scales: &[u8], _group: usize) -> Option<[S::Floats; 2]> {
        None
    }
}

pub struct F32;
pub struct F16;
pub struct Bf16;
/// With E8M0 scales.
pub struct E4m3;
/// Signed bytes, with f16 scales.
pub struct Levels;

impl Decoder for F32 {
    const STEP_BYTES: usize = 4 * PANEL;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, bytes: &[u8]) -> [S::Floats; 2] {
        let halves = bytes.as_chunks().0;
        [simd.as_floats(simd.load_bits(&halves[0])), simd.as_floats(simd.load_bits(&halves[1]))]
    }
}

impl Decoder for F16 {
    const STEP_BYTES: usize = 2 * PANEL;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, bytes: &[u8]) -> [S::Floats; 2] {
        let halves = bytes.as_chunks().0;
        [simd.load_f16(&halves[0]), simd.load_f16(&halves[1])]
    }
}

impl Decoder for Bf16 {
    const STEP_BYTES: usize = 2 * PANEL;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, bytes: &[u8]) -> [S::Floats; 2] {
        let pairs = simd.load_bits(&bytes.as_chunks().0[0]);
        let high = simd.and(pairs, simd.splat_word(0xffff_0000));
        [simd.as_floats(simd.shift_left(pairs, 16)), simd.as_floats(high)]
    }
}

impl Decoder for E4m3 {
    const STEP_BYTES: usize = PANEL;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, bytes: &[u8]) -> [S::Floats; 2] {
        simd.load_e4m3_pairs(&bytes.as_chunks().0[0])
    }

    #[inline(always)]
    fn scales<S: Simd>(simd: S, scales: &[u8], group: usize) -> Option<[S::Floats; 2]> {
        let (halves, factor) = (&scales.as_chunks().0[2 * group..], simd.splat(E4M3_SHORTFALL));
        Some([simd.mul(e8m0(simd, &halves[0]), factor), simd.mul(e8m0(simd, &halves[1]), factor)])
    }
}

impl Decoder for Levels {
    const STEP_BYTES: usize = PANEL;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, bytes: &[u8]) -> [S::Floats; 2] {
        let halves = bytes.as_chunks().0;
        [simd.convert(simd.widen(&halves[0])), simd.convert(simd.widen(&halves[1]))]
    }

    #[inline(always)]
    fn scales<S: Simd>(simd: S, scales: &[u8], group: usize) -> Option<[S::Floats; 2]> {
        Some(F16::decode(simd, &scales[group * F16::STEP_BYTES..][..F16::STEP_BYTES]))
    }
}

/// Powers of two. The smallest, which is not a normal f32, reads as zero.
#[inline(always)]
pub fn e8m0<S: Simd>(simd: S, codes: &[u8; LANES]) -> S::Floats {
    let exponents = simd.shift_left(simd.widen(codes), 23);
    simd.as_floats(simd.and(exponents, simd.splat_word(0x7f80_0000)))
}
