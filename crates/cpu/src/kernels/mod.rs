//! The inner loops, each written once over [`Simd`]. None of them knows about threads or steps.
//!
//! Every result is summed in one order, whatever else the call computes. That is what makes a
//! row's output the same alone and in a crowd.

/// Runs a block as a function of its own, with the instructions of `$simd`.
macro_rules! vectorised {
    ($simd:expr, $body:expr) => {
        $simd.enter(
            #[inline(always)]
            move || $body,
        )
    };
}

mod band_pairs;
pub mod delta;
pub mod floats;
pub mod integers;
mod math;
mod pages;
pub mod peak;
pub mod quantize;
mod rows;
mod sampling;
pub mod steps;
pub mod superblocks;
mod turbo;
#[cfg(target_arch = "x86_64")]
mod wide;

use crate::simd::{LANES, Simd};
use half::f16;
use kiln_program::op::NormKind;
use kiln_program::pick::Sampling;
use kiln_program::turbo::{Codec, GROUP};
use kiln_program::{Activation, Format, GgmlType, TokenId};
pub use pages::TILE;
use quantize::Inputs;
use std::ops::Range;

/// Declares [`Kernels`], and implements each method with the generic function of that name.
macro_rules! kernels {
    ($($module:ident::$name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)?;)*) => {
        /// The kernels of one instruction set. The function of each name has the documentation.
        pub trait Kernels: Send + Sync {
            $(fn $name(&self, $($argument: $type),*) $(-> $result)?;)*
        }

        impl<S: Simd> Kernels for S {
            $(fn $name(&self, $($argument: $type),*) $(-> $result)? {
                let simd = *self;
                vectorised!(simd, $module::$name(simd, $($argument),*))
            })*
        }
    };
}

kernels! {
    floats::multiply_floats(product: &floats::Product, sums: Sums);
    quantize::quantize(
        format: Format, row: &[f32], columns: Range<usize>,
        inputs: &mut Inputs<&mut [u8], &mut [u64]>, index: usize
    );
    integers::multiply_integers(product: &integers::Product, sums: Sums);
    superblocks::multiply_superblocks(kind: GgmlType, product: &integers::Product, sums: Sums);
    math::activate(activation: Activation, numbers: &mut [f32]);
    math::gate(activation: Activation, gates: &mut [f32], ups: &[f32]);
    math::exponentiate(scores: &mut [f32], visible: Range<usize>) -> (f32, f32);
    rows::normalize(numbers: &mut [f32], kind: NormKind, eps: f32, weight: Option<&[f32]>);
    rows::blend(sums: &mut [f32], kept: f32, numbers: &[f32], weight: f32);
    rows::add_products(sums: &mut [f32], left: &[f32], right: &[f32]);
    rows::rotate(first: &mut [f32], second: &mut [f32], cosines: &[f32], sines: &[f32]);
    pages::narrow_to_f16(numbers: &[f32], halves: &mut [u8]);
    pages::score_keys(heads: &[f32], width: usize, keys: &[u8], scores: &mut [f32]);
    pages::unpack_levels(bits: u8, codes: &[u8], levels: &mut [u8]);
    pages::transpose(encoding: floats::Encoding, keys: &floats::Piece, values: &mut [f32]);
    turbo::spread(codec: Codec, head: &mut [f32]);
    turbo::unspread(codec: Codec, head: &mut [f32]);
    turbo::encode(bits: u8, group: &[f32; GROUP]) -> (f16, [u8; GROUP]);
    delta::advance_delta(
        head: delta::Head, state: &mut [f32], records: &[f32], queries: &[f32], outputs: &mut [f32]
    );
    sampling::all_finite(logits: &[f32]) -> bool;
    sampling::most_likely(logits: &[f32]) -> TokenId;
    sampling::sample(sampling: &Sampling, logits: &mut [f32], scratch: &mut [f32]) -> TokenId;
    peak::stream(bytes: &[u8]) -> f32;
    peak::churn(rounds: usize) -> f32;
}

/// Where a matrix product goes: one row for each input, `stride` apart.
pub struct Sums<'a> {
    pub numbers: &'a mut [f32],
    pub stride: usize,
}

impl Sums<'_> {
    #[inline(always)]
    fn panel(&mut self, row: usize, panel: usize) -> &mut [[f32; LANES]; 2] {
        let numbers = &mut self.numbers[row * self.stride + panel * steps::PANEL..][..steps::PANEL];
        &mut numbers.as_chunks_mut().0.as_chunks_mut().0[0]
    }
}
