//! Reads weight files by position. Mapping them would count twice against resident memory.

use crate::error::AtPath;
use crate::{Error, Result};
use kiln_program::{FloatType, Matrix};
use safetensors::Dtype;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

#[derive(Debug)]
pub(crate) struct WeightFile {
    pub path: PathBuf,
    pub file: File,
}

impl WeightFile {
    pub fn open(path: &Path) -> Result<Arc<Self>> {
        let file = File::open(path).at(path)?;
        #[cfg(target_os = "macos")]
        bypass_file_cache(&file);
        Ok(Arc::new(Self { path: path.into(), file }))
    }

    /// Fills `out` from that place in the file, which is within the tensor `name`.
    pub fn read(&self, name: &str, place: u64, out: &mut [u8]) -> kiln_program::Result<()> {
        self.file.read_exact_at(out, place).map_err(|cause| {
            let name = format!("`{name}` from {}", self.path.display());
            kiln_program::Error::Weight { name, cause: cause.to_string() }
        })
    }
}

/// Weights are read once, and macOS would otherwise keep a second copy of them in its file cache.
#[cfg(target_os = "macos")]
fn bypass_file_cache(file: &File) {
    use std::os::fd::AsRawFd;
    // SAFETY: the descriptor is open, and this command takes one integer.
    if unsafe { libc::fcntl(file.as_raw_fd(), libc::F_NOCACHE, 1) } == -1 {
        tracing::debug!("reading through the file cache: {}", std::io::Error::last_os_error());
    }
}

/// What a file's header says of one tensor.
pub(crate) struct Placed {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub start: u64,
}

#[derive(Clone, Debug)]
pub(crate) struct Tensor {
    pub name: String,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    pub file: Arc<WeightFile>,
    start: u64,
}

impl Tensor {
    pub fn new(file: &Arc<WeightFile>, Placed { name, dtype, shape, start }: Placed) -> Self {
        Self { name, dtype, shape, file: file.clone(), start }
    }

    /// Fills `out` from so many bytes into the tensor.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> kiln_program::Result<()> {
        self.file.read(&self.name, self.start + offset as u64, out)
    }

    pub fn float_type(&self) -> Result<FloatType> {
        let known = [FloatType::F32, FloatType::F16, FloatType::Bf16];
        let unknown = || self.wrong_type("F32, F16 or BF16");
        known.into_iter().find(|&float| dtype_of(float) == self.dtype).ok_or_else(unknown)
    }

    pub fn expect_type(&self, dtype: Dtype) -> Result<()> {
        if self.dtype == dtype { Ok(()) } else { Err(self.wrong_type(&format!("{dtype:?}"))) }
    }

    /// `basis` says where the expected shape comes from.
    pub fn expect_shape(&self, expected: &[usize], basis: &str) -> Result<()> {
        if self.shape == expected {
            return Ok(());
        }
        let problem = format!("has the shape {:?}, but {basis} implies {expected:?}", self.shape);
        Err(Error::tensor(&self.name, problem))
    }

    fn wrong_type(&self, expected: &str) -> Error {
        Error::tensor(&self.name, format!("has the type {:?}, not {expected}", self.dtype))
    }
}

/// A tensor that its reader has already made a matrix of, whose columns are its last axis.
#[derive(Clone, Debug)]
pub(crate) struct Prepared {
    pub shape: Vec<usize>,
    pub matrix: Matrix,
}

impl Prepared {
    pub fn from_numbers(name: &str, shape: Vec<usize>, numbers: Vec<f32>) -> Result<Self> {
        let columns = shape.last().copied().unwrap_or(1);
        let rows =
            shape.iter().rev().skip(1).fold(1, |rows: usize, &length| rows.saturating_mul(length));
        if rows.checked_mul(columns) != Some(numbers.len()) {
            return Err(Error::tensor(name, format!("does not have the shape {shape:?}")));
        }
        Ok(Self { matrix: Matrix::from_f32(name, [rows, columns], numbers)?, shape })
    }

    /// All of a small tensor.
    pub fn numbers(&self) -> Result<Vec<f32>> {
        const MOST: usize = 1 << 24;
        if self.matrix.rows() * self.matrix.columns() > MOST {
            return Err(Error::tensor(
                self.matrix.name(),
                format!("cannot have the shape {:?}", self.shape),
            ));
        }
        let numbers = self.matrix.read(0..self.matrix.rows())?.decode();
        if numbers.iter().any(|number| number.is_nan()) {
            return Err(Error::tensor(self.matrix.name(), "holds NaN, so its file is corrupt"));
        }
        Ok(numbers)
    }

    pub fn with_numbers(&self, numbers: Vec<f32>) -> Result<Self> {
        Self::from_numbers(self.matrix.name(), self.shape.clone(), numbers)
    }

    /// With the axis of one input channel that a depthwise convolution has in PyTorch.
    pub fn as_convolution(&self) -> Result<Self> {
        Ok(Self { shape: vec![self.matrix.rows(), 1, self.matrix.columns()], ..self.clone() })
    }

    /// The axis along which a module's `weight` or `bias` has its outputs.
    pub fn output_axis(&self, leaf: &str) -> Result<usize> {
        let axis = self.shape.len().checked_sub(if leaf == "weight" { 2 } else { 1 });
        axis.ok_or_else(|| {
            Error::tensor(self.matrix.name(), format!("cannot have the shape {:?}", self.shape))
        })
    }

    pub fn outputs(&self, leaf: &str) -> Result<usize> {
        Ok(self.shape[self.output_axis(leaf)?])
    }

    /// GGUF drops axes of length 1, so they do not count.
    pub fn expect_shape(&self, expected: &[usize]) -> Result<()> {
        let long =
            |shape: &[usize]| Vec::from_iter(shape.iter().copied().filter(|&length| length != 1));
        if long(&self.shape) == long(expected) {
            return Ok(());
        }
        let problem =
            format!("has the shape {:?}, but its file's metadata implies {expected:?}", self.shape);
        Err(Error::tensor(self.matrix.name(), problem))
    }
}

#[derive(Debug)]
pub(crate) enum Entry {
    Stored(Tensor),
    Prepared(Prepared),
}

impl Entry {
    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Stored(Tensor { shape, .. }) | Self::Prepared(Prepared { shape, .. }) => shape,
        }
    }

    /// As its file has it.
    pub fn name(&self) -> &str {
        match self {
            Self::Stored(tensor) => &tensor.name,
            Self::Prepared(tensor) => tensor.matrix.name(),
        }
    }

    pub fn stored(&self) -> Result<&Tensor> {
        match self {
            Self::Stored(tensor) => Ok(tensor),
            Self::Prepared(_) => Err(Error::tensor(self.name(), "has no place in a GGUF file")),
        }
    }
}

pub(crate) fn dtype_of(float: FloatType) -> Dtype {
    match float {
        FloatType::F32 => Dtype::F32,
        FloatType::F16 => Dtype::F16,
        FloatType::Bf16 => Dtype::BF16,
    }
}

pub(crate) fn damaged(path: &Path, detail: String) -> Error {
    Error::file(
        path,
        format!("is cut short or corrupt ({detail}); copy it again, or run `kiln pull`"),
    )
}
