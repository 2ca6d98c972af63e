//! Matrices made of other matrices. They stay lazy, and all but a transpose keep the stored bytes.

use super::{FloatType, Format, Matrix, Plane, RowSource};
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

    /// From each `period` of rows, those that `order` lists.
    pub fn shuffle_rows(&self, period: usize, order: Vec<usize>) -> Result<Matrix> {
        let whole = period > 0
            && self.rows().is_multiple_of(period)
            && order.iter().all(|&row| row < period);
        require!(whole, Shape, "{self:?} is not made of blocks of {period} rows");
        let shape = [self.rows() / period * order.len(), self.columns()];
        Matrix::new(
            self.name(),
            shape,
            self.format(),
            Shuffled { source: self.clone(), period, order },
        )
    }

    /// One of so many equal runs of columns, each of whole groups. A projection of inputs that lie
    /// side by side is the sum of those of these parts.
    pub fn column_part(&self, part: usize, parts: usize) -> Result<Matrix> {
        let whole = part < parts && self.columns().is_multiple_of(parts);
        require!(whole, Shape, "{self:?} is not made of {parts} runs of columns");
        let parted = Parted { source: self.clone(), part, parts };
        Matrix::new(self.name(), [self.rows(), self.columns() / parts], self.format(), parted)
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
        Matrix::new(first.name(), [total, first.columns()], first.format(), Runs { runs, starts })
    }
}

struct Runs {
    runs: Vec<(Range<usize>, Matrix)>,
    /// Each run's first row in the whole.
    starts: Vec<usize>,
}

impl RowSource for Runs {
    fn read(&self, rows: Range<usize>, mut planes: [&mut [u8]; 3]) -> Result<()> {
        let mut row = rows.start;
        while row < rows.end {
            let index = self.starts.partition_point(|&start| start <= row) - 1;
            let (run, part) = &self.runs[index];
            let from = run.start + row - self.starts[index];
            let count = (run.end - from).min(rows.end - row);
            part.read_into(from..from + count, take_rows(part, count, &mut planes))?;
            row += count;
        }
        Ok(())
    }
}

/// Reads many whole periods at a time and keeps what it needs, which beats a read for each row.
struct Shuffled {
    source: Matrix,
    period: usize,
    order: Vec<usize>,
}

impl RowSource for Shuffled {
    fn read(&self, rows: Range<usize>, mut planes: [&mut [u8]; 3]) -> Result<()> {
        const ROWS_AT_A_TIME: usize = 128;
        let Self { source, period, order } = self;
        let (end, step) = (rows.end.div_ceil(order.len()), ROWS_AT_A_TIME.div_ceil(*period));
        for first in (rows.start / order.len()..end).step_by(step) {
            let last = end.min(first + step);
            let block = source.read(first * period..last * period)?;
            for row in rows.start.max(first * order.len())..rows.end.min(last * order.len()) {
                let stored =
                    block.row((row / order.len() - first) * period + order[row % order.len()]);
                let pairs = take_rows(source, 1, &mut planes).into_iter().zip(stored);
                pairs.for_each(|(out, bytes)| out.copy_from_slice(bytes));
            }
        }
        Ok(())
    }
}

struct Parted {
    source: Matrix,
    part: usize,
    parts: usize,
}

impl RowSource for Parted {
    fn read(&self, rows: Range<usize>, mut planes: [&mut [u8]; 3]) -> Result<()> {
        const ROWS_AT_A_TIME: usize = 64;
        for first in rows.clone().step_by(ROWS_AT_A_TIME) {
            let block = self.source.read(first..rows.end.min(first + ROWS_AT_A_TIME))?;
            for row in 0..block.rows {
                for (plane, stored) in planes.iter_mut().zip(block.row(row)) {
                    let bytes = stored.len() / self.parts;
                    let out = plane.split_off_mut(..bytes).expect("the planes fit the rows");
                    out.copy_from_slice(&stored[self.part * bytes..][..bytes]);
                }
            }
        }
        Ok(())
    }
}

/// Cuts the room for so many rows of `matrix` off the front of each plane.
fn take_rows<'a>(
    matrix: &Matrix,
    count: usize,
    planes: &mut [&'a mut [u8]; 3],
) -> [&'a mut [u8]; 3] {
    Plane::ALL.map(|plane| {
        let bytes = count * matrix.row_bytes(plane);
        planes[plane as usize].split_off_mut(..bytes).expect("the planes fit the rows")
    })
}
