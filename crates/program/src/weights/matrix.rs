//! A matrix that knows its shape and format, and reads its rows only when asked.

use super::{FloatType, Format, Plane};
use crate::error::require;
use crate::{Error, Result};
use std::fmt;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

/// Where a matrix's bytes come from. Several threads may read at once.
pub trait RowSource: Send + Sync {
    /// Fills the planes, in the order of [`Plane::ALL`]. Each has exactly the size of those rows.
    fn read(&self, rows: Range<usize>, planes: [&mut [u8]; 3]) -> Result<()>;
}

/// A function that fills one plane at a time. It is not asked for an empty one.
impl<F: Fn(Plane, Range<usize>, &mut [u8]) -> Result<()> + Send + Sync> RowSource for F {
    fn read(&self, rows: Range<usize>, planes: [&mut [u8]; 3]) -> Result<()> {
        let mut wanted = Plane::ALL.into_iter().zip(planes).filter(|(_, out)| !out.is_empty());
        wanted.try_for_each(|(plane, out)| self(plane, rows.clone(), out))
    }
}

/// `[rows, columns]`, with groups running along a row. Clones are the same matrix.
#[derive(Clone)]
pub struct Matrix {
    id: u64,
    name: Arc<str>,
    rows: usize,
    columns: usize,
    format: Format,
    source: Arc<dyn RowSource>,
    must_be_finite: bool,
}

impl Matrix {
    pub fn new(
        name: &str,
        [rows, columns]: [usize; 2],
        format: Format,
        source: impl RowSource + 'static,
    ) -> Result<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        require!(format.is_supported(), Unsupported, "{name} has the unknown format {format}");
        require!(rows > 0 && columns > 0, Shape, "{name} is empty");
        let whole_groups = columns.is_multiple_of(format.group());
        require!(whole_groups, Shape, "{name} has {columns} columns, which {format} cannot hold");
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Ok(Self {
            id,
            name: name.into(),
            rows,
            columns,
            format,
            source: Arc::new(source),
            must_be_finite: false,
        })
    }

    /// A matrix of numbers that are already in memory.
    pub fn from_f32(name: &str, shape: [usize; 2], numbers: Vec<f32>) -> Result<Self> {
        let columns = shape[1];
        require!(numbers.len() == shape[0] * columns, Shape, "{name} is not of shape {shape:?}");
        let read = move |_, rows: Range<usize>, out: &mut [u8]| {
            let numbers = &numbers[rows.start * columns..rows.end * columns];
            out.copy_from_slice(bytemuck::cast_slice(numbers));
            Ok(())
        };
        Self::new(name, shape, Format::Float(FloatType::F32), read)
    }

    /// The same matrix, of which reading a NaN or an infinity is an error.
    #[must_use]
    pub fn finite(self) -> Self {
        Self { must_be_finite: true, ..self }
    }

    /// The same for clones and for nothing else, so that a tied weight is loaded once.
    pub fn id(&self) -> u64 {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    pub fn format(&self) -> Format {
        self.format
    }

    pub fn row_bytes(&self, plane: Plane) -> usize {
        self.format.row_bytes(plane, self.columns)
    }

    /// Its size as stored.
    pub fn bytes(&self) -> u64 {
        Plane::ALL.iter().map(|&plane| (self.rows * self.row_bytes(plane)) as u64).sum()
    }

    /// Reads some rows into `planes`, which must have exactly their sizes.
    pub fn read_into(&self, rows: Range<usize>, mut planes: [&mut [u8]; 3]) -> Result<()> {
        let sizes = Plane::ALL.map(|plane| rows.len() * self.row_bytes(plane));
        let fits = rows.end <= self.rows && planes.each_ref().map(|plane| plane.len()) == sizes;
        require!(fits, Shape, "rows {rows:?} of {} do not fit their buffers", self.name);
        self.source.read(rows, planes.each_mut().map(|plane| &mut **plane))?;
        Plane::ALL.into_iter().zip(planes).try_for_each(|(plane, bytes)| self.check(plane, bytes))
    }

    fn check(&self, plane: Plane, bytes: &[u8]) -> Result<()> {
        if !self.must_be_finite || self.format.all_finite(plane, bytes) {
            return Ok(());
        }
        let cause = "it holds NaN or an infinity, so its file is corrupt".into();
        Err(Error::Weight { name: format!("the tensor `{}`", self.name), cause })
    }

    /// Reads all planes of some rows. Take a large matrix a few megabytes at a time.
    pub fn read(&self, rows: Range<usize>) -> Result<Block> {
        let mut planes = Plane::ALL.map(|plane| vec![0; rows.len() * self.row_bytes(plane)]);
        self.read_into(rows.clone(), planes.each_mut().map(Vec::as_mut_slice))?;
        Ok(Block { rows: rows.len(), columns: self.columns, format: self.format, planes })
    }
}

impl fmt::Debug for Matrix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} [{}, {}] {}", self.name, self.rows, self.columns, self.format)
    }
}

/// Some rows of a matrix in memory, as stored.
#[derive(Clone, Debug)]
pub struct Block {
    pub rows: usize,
    pub columns: usize,
    pub format: Format,
    /// In the order of [`Plane::ALL`].
    pub planes: [Vec<u8>; 3],
}

impl Block {
    /// One row's share of each plane.
    pub fn row(&self, row: usize) -> [&[u8]; 3] {
        Plane::ALL.map(|plane| {
            let bytes = self.format.row_bytes(plane, self.columns);
            &self.planes[plane as usize][row * bytes..][..bytes]
        })
    }

    pub fn decode_row(&self, row: usize, out: &mut [f32]) {
        self.format.decode(self.row(row), out);
    }

    pub fn decode(&self) -> Vec<f32> {
        let mut numbers = vec![0.0; self.rows * self.columns];
        for (row, out) in numbers.chunks_mut(self.columns).enumerate() {
            self.decode_row(row, out);
        }
        numbers
    }
}
