//! x86 since 2013: AVX2, with FMA and F16C.

use super::{E4M3_IN_F16, LANES, Quad, SIGNED, Simd};
use std::arch::asm;
use std::arch::x86_64::*;

#[derive(Clone, Copy, Debug)]
pub struct Avx2(Option<Avx512>);

/// Proof that the processor has AVX-512, with its byte instructions.
#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx2 {
    pub fn detect() -> Option<Self> {
        let present = is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c");
        present.then_some(Self(None))
    }

    pub fn detect_with_avx512() -> Option<Self> {
        let present = is_x86_feature_detected!("avx512f") && is_x86_feature_detected!("avx512bw");
        Self::detect().and(present.then_some(Self(Some(Avx512(())))))
    }
}

#[target_feature(enable = "avx2,fma,f16c")]
fn with_avx2<R>(kernel: impl FnOnce() -> R) -> R {
    kernel()
}

/// Makes the compiler compute one of several rows' `sums` here. Left alone, it regroups integer
/// sums into trees, for which there are too few registers.
#[inline]
#[target_feature(enable = "avx2")]
fn pinned<const ROWS: usize>(mut sums: __m256i) -> __m256i {
    if ROWS > 1 {
        // SAFETY: there is no instruction.
        unsafe { asm!("/* {0} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    }
    sums
}

/// A loop that the compiler would find too long to unroll.
macro_rules! unrolled {
    ($index:ident in [$($value:literal)*] below $end:ident $body:block) => {$(
        if let Some($index) = (0..$end).nth($value) $body
    )*};
}

impl Simd for Avx2 {
    type Floats = __m256;
    type Bits = __m256i;

    const SHARES_INPUTS: bool = true;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        // SAFETY: `self` exists only on a processor with these instructions.
        unsafe { with_avx2(kernel) }
    }

    fn avx512(self) -> Option<Avx512> {
        self.0
    }

    intrinsics! {
        fn prefetch(address: *const u8) { _mm_prefetch::<_MM_HINT_T0>(address.cast()) }

        fn splat(number: f32) -> __m256 { _mm256_set1_ps(number) }
        fn load(numbers: &[f32; LANES]) -> __m256 { _mm256_loadu_ps(numbers.as_ptr()) }
        fn store(numbers: &mut [f32; LANES], vector: __m256) {
            _mm256_storeu_ps(numbers.as_mut_ptr(), vector)
        }
        fn add(left: __m256, right: __m256) -> __m256 { _mm256_add_ps(left, right) }
        fn sub(left: __m256, right: __m256) -> __m256 { _mm256_sub_ps(left, right) }
        fn mul(left: __m256, right: __m256) -> __m256 { _mm256_mul_ps(left, right) }
        fn div(left: __m256, right: __m256) -> __m256 { _mm256_div_ps(left, right) }
        fn mul_add(left: __m256, right: __m256, addend: __m256) -> __m256 {
            _mm256_fmadd_ps(left, right, addend)
        }
        fn max(vector: __m256, bound: __m256) -> __m256 { _mm256_max_ps(vector, bound) }
        fn min(vector: __m256, bound: __m256) -> __m256 { _mm256_min_ps(vector, bound) }
        fn exceeds(vector: __m256, bound: __m256) -> __m256 {
            _mm256_and_ps(_mm256_cmp_ps::<_CMP_GT_OQ>(vector, bound), _mm256_set1_ps(1.0))
        }
        fn exchange(vector: __m256, distance: usize) -> __m256 {
            match distance {
                1 => _mm256_permute_ps::<0b10_11_00_01>(vector),
                2 => _mm256_permute_ps::<0b01_00_11_10>(vector),
                _ => _mm256_permute2f128_ps::<1>(vector, vector),
            }
        }
        fn sum(vector: __m256) -> f32 {
            let upper = _mm256_extractf128_ps::<1>(vector);
            let four = _mm_add_ps(_mm256_castps256_ps128(vector), upper);
            let two = _mm_add_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)))
        }
        fn highest(vector: __m256) -> f32 {
            let upper = _mm256_extractf128_ps::<1>(vector);
            let four = _mm_max_ps(_mm256_castps256_ps128(vector), upper);
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
        fn interleave(left: __m256, right: __m256) -> [__m256; 2] {
            let (low, high) = (_mm256_unpacklo_ps(left, right), _mm256_unpackhi_ps(left, right));
            [_mm256_permute2f128_ps::<0x20>(low, high), _mm256_permute2f128_ps::<0x31>(low, high)]
        }

        fn as_bits(vector: __m256) -> __m256i { _mm256_castps_si256(vector) }
        fn as_floats(bits: __m256i) -> __m256 { _mm256_castsi256_ps(bits) }
        fn splat_word(word: u32) -> __m256i { _mm256_set1_epi32(word as i32) }
        fn load_bits(bytes: &[u8; 32]) -> __m256i { _mm256_loadu_si256(bytes.as_ptr().cast()) }
        fn store_bits(bytes: &mut [u8; 32], bits: __m256i) {
            _mm256_storeu_si256(bytes.as_mut_ptr().cast(), bits)
        }
        fn and(left: __m256i, right: __m256i) -> __m256i { _mm256_and_si256(left, right) }
        fn xor(left: __m256i, right: __m256i) -> __m256i { _mm256_xor_si256(left, right) }
        fn shift_left(words: __m256i, count: usize) -> __m256i {
            _mm256_sllv_epi32(words, _mm256_set1_epi32(count as i32))
        }
        fn shift_right(words: __m256i, count: usize) -> __m256i {
            _mm256_srlv_epi32(words, _mm256_set1_epi32(count as i32))
        }
        fn look_up(table: &[u8; 16], indices: __m256i) -> __m256i {
            let table = _mm256_broadcastsi128_si256(_mm_loadu_si128(table.as_ptr().cast()));
            _mm256_shuffle_epi8(table, indices)
        }

        fn widen(bytes: &[u8; LANES]) -> __m256i {
            _mm256_cvtepi8_epi32(_mm_loadl_epi64(bytes.as_ptr().cast()))
        }
        fn convert(words: __m256i) -> __m256 { _mm256_cvtepi32_ps(words) }
        fn narrow(low: __m256, high: __m256) -> [Quad; 4] {
            let shorts = _mm256_packs_epi32(_mm256_cvtps_epi32(low), _mm256_cvtps_epi32(high));
            let upper = _mm256_extracti128_si256::<1>(shorts);
            let bytes = _mm_packs_epi16(_mm256_castsi256_si128(shorts), upper);
            bytemuck::cast(_mm_shuffle_epi32::<0b11_01_10_00>(bytes))
        }
        fn load_f16(bytes: &[u8; 2 * LANES]) -> __m256 {
            _mm256_cvtph_ps(_mm_loadu_si128(bytes.as_ptr().cast()))
        }
        fn store_f16(bytes: &mut [u8; 2 * LANES], vector: __m256) {
            *bytes = bytemuck::cast(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(vector));
        }
        fn e4m3_as_f16(bytes: &[u8; 2 * LANES]) -> __m256i {
            let shorts = _mm256_cvtepi8_epi16(_mm_loadu_si128(bytes.as_ptr().cast()));
            _mm256_and_si256(_mm256_slli_epi16::<7>(shorts), _mm256_set1_epi16(E4M3_IN_F16 as i16))
        }
    }

    #[inline(always)]
    fn dot<const QUADS: usize, const LARGEST: u8, const ROWS: usize>(
        self,
        weights: &[__m256i; QUADS],
        inputs: [&[Quad; QUADS]; ROWS],
    ) -> [__m256i; ROWS] {
        self.dot_bands::<QUADS, LARGEST, ROWS, 1>([weights], inputs)[0]
    }

    /// Sums products in 16 bits for as long as they cannot overflow, which at 4 bits is throughout.
    #[inline(always)]
    fn dot_bands<const QUADS: usize, const LARGEST: u8, const ROWS: usize, const BANDS: usize>(
        self,
        weights: [&[__m256i; QUADS]; BANDS],
        inputs: [&[Quad; QUADS]; ROWS],
    ) -> [[__m256i; ROWS]; BANDS] {
        let run = const { 1 << (i16::MAX as usize / (2 * 127 * LARGEST as usize)).ilog2() };
        // SAFETY: `self` exists only on a processor with these instructions.
        unsafe {
            let (zero, ones) = (_mm256_setzero_si256(), _mm256_set1_epi16(1));
            let (mut totals, mut shorts) = ([[zero; ROWS]; BANDS], [[zero; ROWS]; BANDS]);
            // The rows take turns, so that neighbouring instructions do not wait for each other.
            unrolled!(index in [0 1 2 3 4 5 6 7] below QUADS {
                for row in 0..ROWS {
                    let quad = _mm256_set1_epi32(bytemuck::cast(inputs[row][index]));
                    for band in 0..BANDS {
                        let weight = weights[band][index];
                        let (short, total) = (&mut shorts[band][row], &mut totals[band][row]);
                        let products = if LARGEST == SIGNED {
                            let flipped = _mm256_sign_epi8(quad, weight);
                            _mm256_maddubs_epi16(_mm256_abs_epi8(weight), flipped)
                        } else {
                            _mm256_maddubs_epi16(weight, quad)
                        };
                        *short = _mm256_add_epi16(*short, products);
                        if (index + 1) % run == 0 || index + 1 == QUADS {
                            let widened = _mm256_madd_epi16(*short, ones);
                            *total = pinned::<ROWS>(_mm256_add_epi32(*total, widened));
                            *short = zero;
                        } else {
                            *short = pinned::<ROWS>(*short);
                        }
                    }
                }
            });
            totals
        }
    }
}
