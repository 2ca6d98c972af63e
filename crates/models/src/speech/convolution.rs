//! A convolution of three taps along each axis, as gathered rows and a linear layer.

use crate::blocks::encoder::kernel;
use kiln_checkpoint::{Result, Weights};
use kiln_program::op::{GatherRows, Join, Projection, RowTable};
use kiln_program::{Activation, Builder, NO_ROW, Space, Value};

const TAPS: usize = 3;

/// Each row is one place in time, or in time and frequency, and its columns are the channels.
pub struct Convolution {
    pub axes: usize,
    pub outputs: usize,
    pub space: Space,
    /// Which of the step's tables has the taps.
    pub table: usize,
}

impl Convolution {
    /// `gelu(convolution(input)) + residual`.
    pub fn apply(
        &self,
        p: &mut Builder,
        input: Value,
        module: &Weights,
        residual: Option<Value>,
    ) -> Result<Value> {
        let (space, table) = (self.space, RowTable::Given(self.table));
        let taps = TAPS.pow(self.axes as u32);
        let patches = p.push(GatherRows { input, space, table, taps, join: Join::SideBySide })?;

        let main = kernel(module, self.outputs, input.width, &vec![TAPS; self.axes])?;
        let projection = Projection { activation: Activation::Gelu, ..main.into() };
        Ok(p.linear(patches, projection, residual)?)
    }
}

/// The places that an output reads along one axis, which is padded by one at each end.
pub fn taps(output: usize, stride: usize, length: usize) -> [Option<usize>; TAPS] {
    std::array::from_fn(|tap| (output * stride + tap).checked_sub(1).filter(|&at| at < length))
}

pub fn table_entry(row: Option<usize>) -> u32 {
    row.map_or(NO_ROW, |row| row as u32)
}
