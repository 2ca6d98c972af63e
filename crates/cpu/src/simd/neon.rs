//! 64-bit Arm: NEON, with the dot-product and int8 matrix extensions where they exist.
//!
//! Their intrinsics, and those for f16, are not stable, so single instructions are wrapped here.

use super::{E4M3_IN_F16, LANES, Quad, Simd};
use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};

pub const PLAIN: u8 = 0;
/// Every Apple Silicon chip has this.
pub const DOTPROD: u8 = 1;
/// From the M2 on.
pub const I8MM: u8 = 2;

#[derive(Clone, Copy, Debug)]
pub struct Neon<const LEVEL: u8>(());

impl<const LEVEL: u8> Neon<LEVEL> {
    pub fn detect() -> Option<Self> {
        let present = (LEVEL < DOTPROD || is_aarch64_feature_detected!("dotprod"))
            && (LEVEL < I8MM || is_aarch64_feature_detected!("i8mm"));
        present.then_some(Self(()))
    }
}

#[target_feature(enable = "dotprod")]
fn with_dotprod<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

#[target_feature(enable = "dotprod,i8mm")]
fn with_i8mm<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Adds to each lane the dot product of its four weights with quad `QUAD` of the input.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot<const QUAD: usize>(
    mut sums: int32x4_t,
    weights: uint32x4_t,
    input: int8x16_t,
) -> int32x4_t {
    // SAFETY: the instruction only touches its registers.
    unsafe {
        asm!(
            "sdot {0:v}.4s, {1:v}.16b, {2:v}.4b[{3}]",
            inout(vreg) sums, in(vreg) weights, in(vreg) input, const QUAD,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Adds the 2 x 2 dot products of two inputs and two rows of weights, each of eight bytes.
#[inline]
#[target_feature(enable = "i8mm")]
fn smmla(mut sums: int32x4_t, inputs: int8x16_t, weights: uint32x4_t) -> int32x4_t {
    // SAFETY: the instruction only touches its registers.
    unsafe {
        asm!(
            "smmla {0:v}.4s, {1:v}.16b, {2:v}.16b",
            inout(vreg) sums, in(vreg) inputs, in(vreg) weights,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

#[inline(always)]
fn widen_f16(halves: uint16x8_t) -> Floats {
    let (low, high);
    // SAFETY: the instructions are part of NEON, and only touch their registers.
    unsafe {
        asm!(
            "fcvtl {0:v}.4s, {2:v}.4h",
            "fcvtl2 {1:v}.4s, {2:v}.8h",
            out(vreg) low, lateout(vreg) high, in(vreg) halves,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    [low, high]
}

type Floats = [float32x4_t; 2];
type Bits = [uint32x4_t; 2];

/// Applies an intrinsic to both halves of some vectors.
macro_rules! halves {
    ($intrinsic:ident($($vector:expr),*)) => {
        [$intrinsic($($vector[0]),*), $intrinsic($($vector[1]),*)]
    };
}

impl<const LEVEL: u8> Simd for Neon<LEVEL> {
    type Floats = Floats;
    type Bits = Bits;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only on a processor with the instructions of its level.
        unsafe {
            match LEVEL {
                PLAIN => kernel(),
                DOTPROD => with_dotprod(kernel),
                _ => with_i8mm(kernel),
            }
        }
    }

    intrinsics! {
        fn prefetch(address: *const u8) {
            asm!(
                "prfm pldl1keep, [{0}]",
                in(reg) address, options(readonly, nostack, preserves_flags),
            )
        }

        fn splat(number: f32) -> Floats { [vdupq_n_f32(number); 2] }
        fn load(numbers: &[f32; LANES]) -> Floats {
            [vld1q_f32(numbers.as_ptr()), vld1q_f32(numbers.as_ptr().add(4))]
        }
        fn store(numbers: &mut [f32; LANES], vector: Floats) {
            vst1q_f32(numbers.as_mut_ptr(), vector[0]);
            vst1q_f32(numbers.as_mut_ptr().add(4), vector[1]);
        }
        fn add(left: Floats, right: Floats) -> Floats { halves!(vaddq_f32(left, right)) }
        fn sub(left: Floats, right: Floats) -> Floats { halves!(vsubq_f32(left, right)) }
        fn mul(left: Floats, right: Floats) -> Floats { halves!(vmulq_f32(left, right)) }
        fn div(left: Floats, right: Floats) -> Floats { halves!(vdivq_f32(left, right)) }
        fn mul_add(left: Floats, right: Floats, addend: Floats) -> Floats {
            halves!(vfmaq_f32(addend, left, right))
        }
        fn max(vector: Floats, bound: Floats) -> Floats { halves!(vmaxnmq_f32(vector, bound)) }
        fn min(vector: Floats, bound: Floats) -> Floats { halves!(vminnmq_f32(vector, bound)) }
        fn exceeds(vector: Floats, bound: Floats) -> Floats {
            let ones = [vdupq_n_u32(1f32.to_bits()); 2];
            let kept = halves!(vandq_u32(halves!(vcgtq_f32(vector, bound)), ones));
            halves!(vreinterpretq_f32_u32(kept))
        }
        fn exchange(vector: Floats, distance: usize) -> Floats {
            match distance {
                1 => halves!(vrev64q_f32(vector)),
                2 => [vextq_f32::<2>(vector[0], vector[0]), vextq_f32::<2>(vector[1], vector[1])],
                _ => [vector[1], vector[0]],
            }
        }
        fn sum(vector: Floats) -> f32 { vaddvq_f32(vaddq_f32(vector[0], vector[1])) }
        fn highest(vector: Floats) -> f32 { vmaxnmvq_f32(vmaxnmq_f32(vector[0], vector[1])) }
        fn interleave(left: Floats, right: Floats) -> [Floats; 2] {
            let (low, high) = (halves!(vzip1q_f32(left, right)), halves!(vzip2q_f32(left, right)));
            [[low[0], high[0]], [low[1], high[1]]]
        }

        fn as_bits(vector: Floats) -> Bits { halves!(vreinterpretq_u32_f32(vector)) }
        fn as_floats(bits: Bits) -> Floats { halves!(vreinterpretq_f32_u32(bits)) }
        fn splat_word(word: u32) -> Bits { [vdupq_n_u32(word); 2] }
        fn load_bits(bytes: &[u8; 32]) -> Bits {
            let bytes = [vld1q_u8(bytes.as_ptr()), vld1q_u8(bytes.as_ptr().add(16))];
            halves!(vreinterpretq_u32_u8(bytes))
        }
        fn store_bits(bytes: &mut [u8; 32], bits: Bits) {
            vst1q_u8(bytes.as_mut_ptr(), vreinterpretq_u8_u32(bits[0]));
            vst1q_u8(bytes.as_mut_ptr().add(16), vreinterpretq_u8_u32(bits[1]));
        }
        fn and(left: Bits, right: Bits) -> Bits { halves!(vandq_u32(left, right)) }
        fn xor(left: Bits, right: Bits) -> Bits { halves!(veorq_u32(left, right)) }
        fn shift_left(words: Bits, count: usize) -> Bits {
            halves!(vshlq_u32(words, [vdupq_n_s32(count as i32); 2]))
        }
        fn shift_right(words: Bits, count: usize) -> Bits {
            halves!(vshlq_u32(words, [vdupq_n_s32(-(count as i32)); 2]))
        }
        fn look_up(table: &[u8; 16], indices: Bits) -> Bits {
            let indices = halves!(vreinterpretq_u8_u32(indices));
            let found = halves!(vqtbl1q_u8([vld1q_u8(table.as_ptr()); 2], indices));
            halves!(vreinterpretq_u32_u8(found))
        }

        fn widen(bytes: &[u8; LANES]) -> Bits {
            let shorts = vmovl_s8(vld1_s8(bytes.as_ptr().cast()));
            let words = [vmovl_s16(vget_low_s16(shorts)), vmovl_high_s16(shorts)];
            halves!(vreinterpretq_u32_s32(words))
        }
        fn convert(words: Bits) -> Floats {
            let signed = halves!(vreinterpretq_s32_u32(words));
            halves!(vcvtq_f32_s32(signed))
        }
        fn narrow(low: Floats, high: Floats) -> [Quad; 4] {
            let (low, high) = (halves!(vcvtq_s32_f32(low)), halves!(vcvtq_s32_f32(high)));
            let low = vmovn_high_s32(vmovn_s32(low[0]), low[1]);
            let high = vmovn_high_s32(vmovn_s32(high[0]), high[1]);
            std::mem::transmute::<int8x16_t, [Quad; 4]>(vmovn_high_s16(vmovn_s16(low), high))
        }
        fn load_f16(bytes: &[u8; 2 * LANES]) -> Floats {
            widen_f16(vreinterpretq_u16_u8(vld1q_u8(bytes.as_ptr())))
        }
        fn store_f16(bytes: &mut [u8; 2 * LANES], vector: Floats) {
            let halves: uint8x16_t;
            asm!(
                "fcvtn {0:v}.4h, {1:v}.4s",
                "fcvtn2 {0:v}.8h, {2:v}.4s",
                out(vreg) halves, in(vreg) vector[0], in(vreg) vector[1],
                options(pure, nomem, nostack, preserves_flags),
            );
            vst1q_u8(bytes.as_mut_ptr(), halves);
        }
        fn e4m3_as_f16(bytes: &[u8; 2 * LANES]) -> Bits {
            let bytes = vld1q_s8(bytes.as_ptr().cast());
            let shifted = [vshll_n_s8::<7>(vget_low_s8(bytes)), vshll_high_n_s8::<7>(bytes)];
            let halves = halves!(vandq_s16(shifted, [vdupq_n_s16(E4M3_IN_F16 as i16); 2]));
            halves!(vreinterpretq_u32_s16(halves))
        }
    }

    /// Unsigned weights are all below 128, so every format multiplies as signed bytes.
    #[inline(always)]
    fn dot<const QUADS: usize, const LARGEST: u8, const ROWS: usize>(
        self,
        weights: &[Bits; QUADS],
        inputs: [&[Quad; QUADS]; ROWS],
    ) -> [Bits; ROWS] {
        let mut dots = [self.splat_word(0); ROWS];
        if LEVEL >= I8MM && ROWS.is_multiple_of(2) {
            for (dots, &pair) in dots.as_chunks_mut().0.iter_mut().zip(inputs.as_chunks().0) {
                *dots = self.dot_pair(weights, pair);
            }
        } else {
            for (dot, input) in dots.iter_mut().zip(inputs) {
                *dot = self.dot_one(weights, input);
            }
        }
        dots
    }
}

impl<const LEVEL: u8> Neon<LEVEL> {
    #[inline(always)]
    fn dot_one<const QUADS: usize>(self, weights: &[Bits; QUADS], input: &[Quad; QUADS]) -> Bits {
        // SAFETY: `self` exists only on a processor with the instructions of its level, and each
        // load reads one array of four quads.
        unsafe {
            let mut sums = [vdupq_n_s32(0); 2];
            for (weights, quads) in weights.as_chunks::<4>().0.iter().zip(input.as_chunks::<4>().0)
            {
                let input = vld1q_s8(quads.as_ptr().cast());
                for (half, sum) in sums.iter_mut().enumerate() {
                    if LEVEL >= DOTPROD {
                        *sum = sdot::<0>(*sum, weights[0][half], input);
                        *sum = sdot::<1>(*sum, weights[1][half], input);
                        *sum = sdot::<2>(*sum, weights[2][half], input);
                        *sum = sdot::<3>(*sum, weights[3][half], input);
                        continue;
                    }
                    for (weights, &quad) in weights.iter().zip(quads) {
                        let weights = vreinterpretq_s8_u32(weights[half]);
                        let quad = vreinterpretq_s8_u32(vdupq_n_u32(bytemuck::cast(quad)));
                        let low = vmull_s8(vget_low_s8(weights), vget_low_s8(quad));
                        *sum = vpadalq_s16(*sum, vpaddq_s16(low, vmull_high_s8(weights, quad)));
                    }
                }
            }
            halves!(vreinterpretq_u32_s32(sums))
        }
    }

    /// The compiler moves the rearranging of the weights out of the caller's loop over rows.
    #[inline(always)]
    fn dot_pair<const QUADS: usize>(
        self,
        weights: &[Bits; QUADS],
        inputs: [&[Quad; QUADS]; 2],
    ) -> [Bits; 2] {
        assert!(LEVEL >= I8MM);
        // SAFETY: `self` exists only on a processor with i8mm, and each load reads two quads.
        unsafe {
            let (mut low, mut high) = ([vdupq_n_s32(0); 2], [vdupq_n_s32(0); 2]);
            for pair in 0..QUADS / 2 {
                let first = vld1_s8(inputs[0][2 * pair..][..2].as_ptr().cast());
                let both =
                    [vcombine_s8(first, vld1_s8(inputs[1][2 * pair..][..2].as_ptr().cast())); 2];
                let (even, odd) = (weights[2 * pair], weights[2 * pair + 1]);
                low = halves!(smmla(low, both, halves!(vzip1q_u32(even, odd))));
                high = halves!(smmla(high, both, halves!(vzip2q_u32(even, odd))));
            }
            let low = halves!(vreinterpretq_u64_s32(low));
            let high = halves!(vreinterpretq_u64_s32(high));
            let (first, second) = (halves!(vzip1q_u64(low, high)), halves!(vzip2q_u64(low, high)));
            [halves!(vreinterpretq_u32_u64(first)), halves!(vreinterpretq_u32_u64(second))]
        }
    }
}
