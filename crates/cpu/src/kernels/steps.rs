//! Turns one step of a panel, which is a number for each of sixteen outputs, into floats.

use crate::simd::{E4M3_SHORTFALL, LANES, Simd};
use kiln_program::FloatType;

/// Outputs in a panel.
pub const PANEL: usize = 2 * LANES;

/// Numbers that share a scale.
pub const GROUP: usize = 32;

/// Room for a group of steps as f16.
pub type Staging = [[u8; 2 * PANEL]; GROUP];

/// Where in a step an output's number lies. Two bf16 share a word: a shift and a mask part them.
pub fn place_in_step(float: FloatType, output: usize) -> usize {
    if float == FloatType::Bf16 { output % LANES * 2 + output / LANES } else { output }
}

pub trait Decoder {
    const STEP_BYTES: usize;

    /// A panel from the start of a group on, as [`Decoder::decode`] takes it.
    #[inline(always)]
    fn group<'a, S: Simd>(_: S, panel: &'a [u8], group: usize, _: &'a mut Staging) -> &'a [u8] {
        &panel[group * GROUP * Self::STEP_BYTES..]
    }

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
    const STEP_BYTES: usize = F16::STEP_BYTES;

    /// Two short passes run faster than one long chain from byte to product.
    #[inline(always)]
    fn group<'a, S: Simd>(
        simd: S,
        panel: &'a [u8],
        group: usize,
        room: &'a mut Staging,
    ) -> &'a [u8] {
        for (halves, step) in room.iter_mut().zip(&panel.as_chunks().0[group * GROUP..][..GROUP]) {
            simd.store_bits(halves, simd.e4m3_as_f16(step));
        }
        room.as_flattened()
    }

    #[inline(always)]
    fn decode<S: Simd>(simd: S, bytes: &[u8]) -> [S::Floats; 2] {
        F16::decode(simd, bytes)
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
