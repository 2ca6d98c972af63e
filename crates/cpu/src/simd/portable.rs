//! Plain arrays, for any other processor. The compiler vectorises what it can.

use super::{E4M3_IN_F16, LANES, Quad, Simd};
use bytemuck::cast;
use half::f16;
use std::array::from_fn;

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type Floats = [f32; LANES];
type Bits = [u32; LANES];

/// Defines methods that work on each lane by itself.
macro_rules! lanewise {
    ($($name:ident($($vector:ident),*): $type:ty = $lane:expr;)*) => {$(
        #[inline]
        fn $name(self, $($vector: $type),*) -> $type {
            from_fn(|lane| {
                $(let $vector = $vector[lane];)*
                $lane
            })
        }
    )*};
}

impl Simd for Portable {
    type Floats = Floats;
    type Bits = Bits;

    const BLOCKS_REGISTERS: bool = false;

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn prefetch(self, _: *const u8) {}

    lanewise! {
        add(left, right): Floats = left + right;
        sub(left, right): Floats = left - right;
        mul(left, right): Floats = left * right;
        div(left, right): Floats = left / right;
        // Not fused: without the instruction, that would be a call into the maths library.
        mul_add(left, right, addend): Floats = left * right + addend;
        max(number, bound): Floats = if number > bound { number } else { bound };
        min(number, bound): Floats = if number < bound { number } else { bound };
        exceeds(number, bound): Floats = f32::from(number > bound);
        and(left, right): Bits = left & right;
        xor(left, right): Bits = left ^ right;
    }

    fn splat(self, number: f32) -> Floats {
        [number; LANES]
    }

    fn load(self, numbers: &Floats) -> Floats {
        *numbers
    }

    fn store(self, numbers: &mut Floats, vector: Floats) {
        *numbers = vector;
    }

    fn exchange(self, vector: Floats, distance: usize) -> Floats {
        from_fn(|lane| vector[lane ^ distance])
    }

    fn sum(self, vector: Floats) -> f32 {
        vector.iter().sum()
    }

    fn highest(self, vector: Floats) -> f32 {
        vector.into_iter().fold(f32::NEG_INFINITY, f32::max)
    }

    fn interleave(self, left: Floats, right: Floats) -> [Floats; 2] {
        cast(from_fn::<_, LANES, _>(|lane| [left[lane], right[lane]]))
    }

    fn as_bits(self, vector: Floats) -> Bits {
        cast(vector)
    }

    fn as_floats(self, bits: Bits) -> Floats {
        cast(bits)
    }

    fn splat_word(self, word: u32) -> Bits {
        [word; LANES]
    }

    fn load_bits(self, bytes: &[u8; 32]) -> Bits {
        cast(*bytes)
    }

    fn store_bits(self, bytes: &mut [u8; 32], bits: Bits) {
        *bytes = cast(bits);
    }

    fn shift_left(self, words: Bits, count: usize) -> Bits {
        from_fn(|lane| words[lane] << count)
    }

    fn shift_right(self, words: Bits, count: usize) -> Bits {
        from_fn(|lane| words[lane] >> count)
    }

    #[inline(never)]
    fn look_up(self, table: &[u8; 16], indices: Bits) -> Bits {
        let indices: [u8; 32] = cast(indices);
        cast(indices.map(|index| table.get(usize::from(index)).copied().unwrap_or(0)))
    }

    fn widen(self, bytes: &[u8; LANES]) -> Bits {
        from_fn(|lane| bytes[lane] as i8 as u32)
    }

    fn convert(self, words: Bits) -> Floats {
        from_fn(|lane| words[lane] as i32 as f32)
    }

    fn narrow(self, low: Floats, high: Floats) -> [Quad; 4] {
        cast([low, high].map(|numbers| numbers.map(|number| number as i8)))
    }

    #[inline(never)]
    fn load_f16(self, bytes: &[u8; 2 * LANES]) -> Floats {
        cast::<_, [f16; LANES]>(*bytes).map(f16::to_f32)
    }

    fn store_f16(self, bytes: &mut [u8; 2 * LANES], vector: Floats) {
        *bytes = cast(vector.map(f16::from_f32));
    }

    fn e4m3_as_f16(self, bytes: &[u8; 2 * LANES]) -> Bits {
        cast(bytes.map(|byte| (byte as i8 as u16) << 7 & E4M3_IN_F16))
    }

    /// Unsigned weights are all below 128, so every format multiplies as signed bytes.
    #[inline(always)]
    fn dot<const QUADS: usize, const LARGEST: u8, const ROWS: usize>(
        self,
        weights: &[Bits; QUADS],
        inputs: [&[Quad; QUADS]; ROWS],
    ) -> [Bits; ROWS] {
        inputs.map(|input| signed_dot(weights, input))
    }
}

#[inline(never)]
fn signed_dot(weights: &[Bits], input: &[Quad]) -> Bits {
    let mut sums = [0; LANES];
    for (words, quad) in weights.iter().zip(input) {
        for (byte, &activation) in quad.iter().enumerate() {
            for (sum, word) in sums.iter_mut().zip(words) {
                *sum += i32::from((word >> (8 * byte)) as i8) * i32::from(activation);
            }
        }
    }
    cast(sums)
}
