//! A convolution of three taps along each axis, as gathered rows and a linear layer.

use kiln_checkpoint::{Precision, Result, Weights};
use kiln_program::op::{Affine, GatherRows, Join, Projection, RowTable};
use kiln_program::{Activation, Builder, FloatType, Format, Matrix, NO_ROW, Space, Value};
use std::ops::Range;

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

        let kernel = vec![TAPS; self.axes];
        let torch_shape = [&[self.outputs, input.width], &kernel[..]].concat();
        let mlx_shape = [&[self.outputs], &kernel[..], &[input.width]].concat();
        let from_torch = module.shape("weight") != Some(&mlx_shape);
        let stored = module
            .foreign()
            .float_matrix("weight", if from_torch { &torch_shape } else { &mlx_shape })?;
        let weight = channels_last(stored, self.outputs, if from_torch { taps } else { 1 })?;
        module.export_matrix(Precision::Float, "weight", &mlx_shape, &weight);
        let main = Affine { weight, bias: Some(module.vector("bias", &[self.outputs])?) };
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

/// Reads `stored` as `[outputs, channels, places]` and gives `[outputs, places * channels]`.
pub fn channels_last(stored: Matrix, outputs: usize, places: usize) -> Result<Matrix> {
    let float = if let Format::Float(float) = stored.format() { float } else { FloatType::F32 };
    let stored_rows = stored.rows() / outputs;
    let (name, columns) = (stored.name().to_owned(), stored_rows * stored.columns());
    let channels = columns / places;
    let read = move |_, rows: Range<usize>, out: &mut [u8]| {
        let numbers = stored.read(rows.start * stored_rows..rows.end * stored_rows)?.decode();
        for (index, number) in numbers.into_iter().enumerate() {
            let column = index % columns;
            float.set(out, index - column + column % places * channels + column / places, number);
        }
        Ok(())
    };
    Ok(Matrix::new(&name, [outputs, columns], Format::Float(float), read)?)
}
