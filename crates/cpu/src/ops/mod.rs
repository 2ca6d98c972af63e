//! Each op as jobs for the thread pool. The arithmetic is in [`crate::kernels`].

pub mod attention;
pub mod convolution;
pub mod delta;
pub mod experts;
pub mod heads;
pub mod index;
pub mod projection;
pub mod rows;
pub mod store;

use crate::kernels::Kernels;
use crate::memory::Region;
use crate::weights::Weights;
use kiln_program::{Program, Step, Value};

/// What an op can read.
pub struct Pass<'a> {
    pub kernels: &'a dyn Kernels,
    pub weights: &'a Weights,
    pub step: &'a Step,
    pub program: &'a Program,
    /// Where each buffer starts among the activations.
    pub starts: &'a [usize],
    /// The activations before the op's output.
    pub before: &'a [f32],
    /// Where the output ends, and the activations from there on.
    pub after: (usize, &'a [f32]),
}

/// The rows of a value in this step.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    /// From the value's first number on.
    pub numbers: &'a [f32],
    pub stride: usize,
    pub width: usize,
    pub count: usize,
}

impl<'a> Pass<'a> {
    pub fn rows(&self, value: Value) -> Rows<'a> {
        let (buffer, start) = (self.program.buffer(value), self.starts[value.buffer.index()]);
        let numbers = match (start + value.start).checked_sub(self.after.0) {
            Some(behind) => &self.after.1[behind..],
            None => &self.before[start + value.start..],
        };
        let count = self.step.rows(buffer.space);
        Rows { numbers, stride: buffer.width, width: value.width, count }
    }

    pub fn optional(&self, value: Option<Value>) -> Option<Rows<'a>> {
        value.map(|value| self.rows(value))
    }
}

impl<'a> Rows<'a> {
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.numbers[row * self.stride..][..self.width]
    }

    /// One of the equal runs of `width` numbers in a row.
    pub fn head(&self, row: usize, head: usize, width: usize) -> &'a [f32] {
        &self.row(row)[head * width..][..width]
    }
}

/// One layer's recurrent state, for all slots.
pub struct Slots {
    pub numbers: Region<f32>,
    pub slot_floats: usize,
    /// A convolution's [`convolution::transposed_weight`].
    pub weight: Vec<f32>,
}

/// `sums += numbers`.
fn add(kernels: &dyn Kernels, sums: &mut [f32], numbers: &[f32]) {
    kernels.blend(sums, 1.0, numbers, 1.0);
}

fn scale(numbers: &mut [f32], factor: f32) {
    if factor != 1.0 {
        numbers.iter_mut().for_each(|number| *number *= factor);
    }
}
