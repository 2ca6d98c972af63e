//! Codes of 2 to 8 bits, stored so that shifts and masks turn them into vectors of bytes.
//!
//! A code is split into planes of 8, 4, 2 or 1 bits: five bits are a plane of four and a plane of
//! one. A plane of `width` bits keeps `8 / width` consecutive vectors of codes in one stored
//! vector, the first in the lowest bits. So a run of `count` vectors takes `count * bits / 8`
//! stored ones, and a byte's place within its vector never changes.

use crate::simd::Simd;

/// Bytes in a vector.
pub const VECTOR: usize = 32;

/// Where one plane of a vector of codes lies.
#[derive(Clone, Copy)]
pub struct Field {
    /// The stored vector.
    pub vector: usize,
    /// The plane's lowest bit within a stored byte.
    pub shift: usize,
    /// The plane's lowest bit within a code.
    pub significance: usize,
    /// As many ones as the plane has bits, in each byte of a word. Zero for a missing plane.
    pub mask: u32,
}

/// The low and the high plane of vector `index` in a run of `count`.
#[inline(always)]
pub const fn fields(bits: usize, count: usize, index: usize) -> [Field; 2] {
    #[inline(always)]
    const fn field(width: usize, significance: usize, count: usize, index: usize) -> Field {
        let vector = if width == 0 { 0 } else { (significance * count + index * width) / 8 };
        let mask = ((1 << width) - 1) * 0x0101_0101;
        Field { vector, shift: index * width % 8, significance, mask }
    }
    let low = 1 << bits.ilog2();
    [field(low, 0, count, index), field(bits - low, low, count, index)]
}

/// The code at byte `place` of vector `index`.
pub fn get(run: &[u8], bits: usize, count: usize, index: usize, place: usize) -> u8 {
    fields(bits, count, index).iter().fold(0, |code, field| {
        let plane = run[field.vector * VECTOR + place] >> field.shift & field.mask as u8;
        code | ((u32::from(plane) << field.significance) as u8)
    })
}

/// Replaces the codes from byte `place` of vector `index` on.
#[inline(always)]
pub fn set(run: &mut [u8], bits: usize, count: usize, index: usize, place: usize, codes: &[u8]) {
    for field in fields(bits, count, index).iter().filter(|field| field.mask != 0) {
        let (bytes, mask) =
            (&mut run[field.vector * VECTOR + place..][..codes.len()], field.mask as u8);
        for (byte, code) in bytes.iter_mut().zip(codes) {
            *byte =
                *byte & !(mask << field.shift) | (code >> field.significance & mask) << field.shift;
        }
    }
}

/// All codes of a run, one in each byte.
#[inline(always)]
pub fn unpack<S: Simd, const BITS: usize, const COUNT: usize>(
    simd: S,
    run: &[u8],
) -> [S::Bits; COUNT] {
    let stored = &run.as_chunks::<VECTOR>().0[..COUNT * BITS / 8];
    let mut codes = [simd.splat_word(0); COUNT];
    for (index, code) in codes.iter_mut().enumerate() {
        let [low, high] = fields(BITS, COUNT, index);
        *code = plane(simd, stored, low);
        if high.mask != 0 {
            *code = simd.xor(*code, plane(simd, stored, high));
        }
    }
    codes
}

#[inline(always)]
fn plane<S: Simd>(simd: S, stored: &[[u8; VECTOR]], field: Field) -> S::Bits {
    let bits = simd.load_bits(&stored[field.vector]);
    let moved = match field.shift.checked_sub(field.significance) {
        Some(down) => simd.shift_right(bits, down),
        None => simd.shift_left(bits, field.significance - field.shift),
    };
    simd.and(moved, simd.splat_word(field.mask << field.significance))
}
