//! The few vector operations that all kernels are written in.
//!
//! A vector is 256 bits everywhere: one AVX2 register, or two of NEON's. That gives both sixteen
//! vectors to work with, so one blocking of each kernel suits both.

/// Defines methods of [`Simd`] whose bodies are intrinsics.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` exists only on a processor with these instructions, and every
            // pointer comes from a reference to an array of the size that is read or written.
            unsafe { $body }
        }
    )*};
}

#[cfg(target_arch = "x86_64")]
pub mod avx2;
#[cfg(target_arch = "aarch64")]
pub mod neon;
pub mod portable;

/// Floats, or 32-bit words, in a vector.
pub const LANES: usize = 8;

/// Four consecutive int8 activations: what one lane of a dot product takes at a time.
pub type Quad = [i8; 4];

/// As the `LARGEST` of [`Simd::dot`]: the weights are signed bytes.
pub const SIGNED: u8 = 128;

/// An instruction set. A value of the type is proof that the processor has it.
///
/// Code that calls these methods must be inlined, all the way up, into [`Simd::enter`].
pub trait Simd: Copy + Send + Sync + 'static {
    type Floats: Copy;
    /// 32 bytes, or eight little-endian words.
    type Bits: Copy;

    /// Whether there are enough registers to work on several rows at once.
    const BLOCKS_REGISTERS: bool = true;

    /// Whether [`Simd::dot_bands`] is less work than a [`Simd::dot`] for each band.
    const SHARES_INPUTS: bool = false;

    /// Runs an `#[inline(always)]` closure as a function that may use these instructions.
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R;

    /// Present if the float products of many rows can use wider vectors.
    #[cfg(target_arch = "x86_64")]
    fn avx512(self) -> Option<avx2::Avx512> {
        None
    }

    /// Starts loading a cache line. The address need not be valid.
    fn prefetch(self, address: *const u8);

    fn splat(self, number: f32) -> Self::Floats;
    fn load(self, numbers: &[f32; LANES]) -> Self::Floats;
    fn store(self, numbers: &mut [f32; LANES], vector: Self::Floats);
    fn add(self, left: Self::Floats, right: Self::Floats) -> Self::Floats;
    fn sub(self, left: Self::Floats, right: Self::Floats) -> Self::Floats;
    fn mul(self, left: Self::Floats, right: Self::Floats) -> Self::Floats;
    fn div(self, left: Self::Floats, right: Self::Floats) -> Self::Floats;
    /// `left * right + addend`.
    fn mul_add(self, left: Self::Floats, right: Self::Floats, addend: Self::Floats)
    -> Self::Floats;
    /// Gives `bound` where `vector` is not a number, as does [`Simd::min`].
    fn max(self, vector: Self::Floats, bound: Self::Floats) -> Self::Floats;
    fn min(self, vector: Self::Floats, bound: Self::Floats) -> Self::Floats;
    /// One where `vector` is above `bound`, and zero elsewhere.
    fn exceeds(self, vector: Self::Floats, bound: Self::Floats) -> Self::Floats;
    /// Each lane takes the number of lane `lane ^ distance`, for a distance of 1, 2 or 4.
    fn exchange(self, vector: Self::Floats, distance: usize) -> Self::Floats;
    fn sum(self, vector: Self::Floats) -> f32;
    fn highest(self, vector: Self::Floats) -> f32;
    /// The sixteen numbers in turns, starting with `left`.
    fn interleave(self, left: Self::Floats, right: Self::Floats) -> [Self::Floats; 2];

    fn as_bits(self, vector: Self::Floats) -> Self::Bits;
    fn as_floats(self, bits: Self::Bits) -> Self::Floats;
    fn splat_word(self, word: u32) -> Self::Bits;
    fn load_bits(self, bytes: &[u8; 32]) -> Self::Bits;
    fn store_bits(self, bytes: &mut [u8; 32], bits: Self::Bits);
    fn and(self, left: Self::Bits, right: Self::Bits) -> Self::Bits;
    fn xor(self, left: Self::Bits, right: Self::Bits) -> Self::Bits;
    /// Shifts each word, as does [`Simd::shift_right`], which fills with zeros.
    fn shift_left(self, words: Self::Bits, count: usize) -> Self::Bits;
    fn shift_right(self, words: Self::Bits, count: usize) -> Self::Bits;
    /// Looks up each byte, which must be below 16, or else 128 or more to give zero.
    fn look_up(self, table: &[u8; 16], indices: Self::Bits) -> Self::Bits;

    /// Signed bytes as signed words.
    fn widen(self, bytes: &[u8; LANES]) -> Self::Bits;
    /// The values of signed words.
    fn convert(self, words: Self::Bits) -> Self::Floats;
    /// Whole numbers from -127 to 127 as bytes.
    fn narrow(self, low: Self::Floats, high: Self::Floats) -> [Quad; 4];
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Floats;
    fn store_f16(self, bytes: &mut [u8; 2 * LANES], vector: Self::Floats);
    /// E4M3 numbers divided by [`E4M3_SHORTFALL`], as f16. That only moves their bits.
    fn e4m3_as_f16(self, bytes: &[u8; 2 * LANES]) -> Self::Bits;

    /// For each input and each lane, the exact dot product of the lane's four bytes in each of
    /// `weights` with the input. No weight is above `LARGEST`, and no input is -128.
    fn dot<const QUADS: usize, const LARGEST: u8, const ROWS: usize>(
        self,
        weights: &[Self::Bits; QUADS],
        inputs: [&[Quad; QUADS]; ROWS],
    ) -> [Self::Bits; ROWS];

    /// [`Simd::dot`] for several bands of weights.
    #[inline(always)]
    fn dot_bands<const QUADS: usize, const LARGEST: u8, const ROWS: usize, const BANDS: usize>(
        self,
        weights: [&[Self::Bits; QUADS]; BANDS],
        inputs: [&[Quad; QUADS]; ROWS],
    ) -> [[Self::Bits; ROWS]; BANDS] {
        weights.map(|weights| self.dot::<QUADS, LARGEST, ROWS>(weights, inputs))
    }
}

/// Two to the difference between the exponent biases of f16 and E4M3.
pub const E4M3_SHORTFALL: f32 = 256.0;

/// What to keep of an E4M3 byte that was sign-extended to 16 bits and shifted left by 7.
const E4M3_IN_F16: u16 = 0xbf80;
