//! Matrices made of other matrices. They stay lazy, and all but a transpose keep the stored bytes.

use super::{FloatType, Format, Matrix, Plane};
use crate::error::require;
use crate::{Error, Result};
use std::ops::Range;

impl Matrix {
    /// The rows of all `parts`, which have one format and width, one after another.
    pub fn stack(parts: Vec<Matrix>) -> Result<Matrix> {
        if let [only] = parts.as_slice() {
            return Ok(only.clone());
        }
        Self::from_runs(parts.into_iter().map(|part| (0..part.rows(), part)).collect())
    }

    /// The given runs of rows, one after another.
    pub fn select_rows(&self, runs: impl IntoIterator<Item = Range<usize>>) -> Result<Matrix> {
        Self::from_runs(runs.into_iter().map(|run| (run, self.clone())).collect())
    }

    /// Transposes each block of `block_rows` rows on its own, such as each expert or head.
    /// Floats keep their type. Quantized groups cannot turn, so they are decoded to f32.
    pub fn transpose_blocks(&self, block_rows: usize) -> Result<Matrix> {
        let whole = block_rows > 0 && self.rows().is_multiple_of(block_rows);
        require!(whole, Shape, "{self:?} is not made of blocks of {block_rows} rows");
        let float = if let Format::Float(float) = self.format() { float } else { FloatType::F32 };
        let (source, columns) = (self.clone(), self.columns());
        let read = move |_, rows: Range<usize>, out: &mut [u8]| {
            for block in rows.start / columns..rows.end.div_ceil(columns) {
                let numbers = source.read(block * block_rows..(block + 1) * block_rows)?.decode();
                for row in rows.start.max(block * columns)..rows.end.min((block + 1) * columns) {
                    let column = numbers[row % columns..].iter().step_by(columns);
                    for (place, &number) in ((row - rows.start) * block_rows..).zip(column) {
                        float.set(out, place, number);
                    }
                }
            }
            Ok(())
        };
        let shape = [self.rows() / block_rows * columns, block_rows];
        Matrix::new(self.name(), shape, Format::Float(float), read)
    }

    fn from_runs(runs: Vec<(Range<usize>, Matrix)>) -> Result<Matrix> {
        let (_, first) = runs.first().cloned().ok_or(Error::Shape("no rows are chosen".into()))?;
        let mut starts = Vec::with_capacity(runs.len());
        let mut total = 0;
        for (run, part) in &runs {
            let alike = part.format() == first.format() && part.columns() == first.columns();
            require!(alike, Shape, "{part:?} cannot be stacked with {first:?}");
            require!(run.end <= part.rows(), Shape, "{part:?} has no rows {run:?}");
            starts.push(total);
            total += run.len();
        }
        let read = move |plane: Plane, rows: Range<usize>, mut out: &mut [u8]| {
            let mut row = rows.start;
            while row < rows.end {
                let index = starts.partition_point(|&start| start <= row) - 1;
                let (run, part) = &runs[index];
                let from = run.start + row - starts[index];
                let count = (run.end - from).min(rows.end - row);
                let (bytes, rest) = out.split_at_mut(count * part.row_bytes(plane));
                part.read_plane(plane, from..from + count, bytes)?;
                (row, out) = (row + count, rest);
            }
            Ok(())
        };
        Matrix::new(first.name(), [total, first.columns()], first.format(), read)
    }
}
