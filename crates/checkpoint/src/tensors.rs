//! Reads weight files by position. Mapping them would count twice against resident memory.

use crate::error::AtPath;
use crate::{Error, Result, npz};
use kiln_program::FloatType;
use safetensors::Dtype;
use safetensors::tensor::Metadata;
use std::collections::BTreeMap;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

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
    file: Arc<(PathBuf, File)>,
    start: u64,
}

impl Tensor {
    /// Fills `out` from so many bytes into the tensor.
    pub fn read(&self, offset: usize, out: &mut [u8]) -> kiln_program::Result<()> {
        let (path, file) = &*self.file;
        file.read_exact_at(out, self.start + offset as u64).map_err(|cause| {
            let name = format!("`{}` from {}", self.name, path.display());
            kiln_program::Error::Weight { name, cause: cause.to_string() }
        })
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

pub(crate) fn dtype_of(float: FloatType) -> Dtype {
    match float {
        FloatType::F32 => Dtype::F32,
        FloatType::F16 => Dtype::F16,
        FloatType::Bf16 => Dtype::BF16,
    }
}

/// The tensors of all the files, by name.
pub(crate) fn open_all(folder: &Path, names: &[String]) -> Result<BTreeMap<String, Tensor>> {
    let mut tensors = BTreeMap::new();
    for name in names {
        let path = folder.join(name);
        let file = File::open(&path).at(&path)?;
        let read = if name.ends_with(".npz") { npz::read_entries } else { read_header };
        let placed = read(&path, &file)?;
        let file = Arc::new((path, file));
        for Placed { name: tensor_name, dtype, shape, start } in placed {
            let tensor = Tensor { name: tensor_name, dtype, shape, file: file.clone(), start };
            if let Some(twin) = tensors.insert(tensor.name.clone(), tensor) {
                let problem = format!("is in both {} and {name}", twin.file.0.display());
                return Err(Error::tensor(&twin.name, problem));
            }
        }
    }
    Ok(tensors)
}

pub(crate) fn damaged(path: &Path, detail: String) -> Error {
    Error::file(
        path,
        format!("is cut short or corrupt ({detail}); copy it again, or run `kiln pull`"),
    )
}

/// The tensors of a safetensors file, which account for every byte after its header.
fn read_header(path: &Path, file: &File) -> Result<Vec<Placed>> {
    let damaged = |detail| damaged(path, detail);
    let size = file.metadata().at(path)?.len();
    let mut prefix = [0; 8];
    file.read_exact_at(&mut prefix, 0).map_err(|_| damaged(format!("it has {size} bytes")))?;
    if &prefix == b"version " {
        return Err(Error::file(path, "is only a Git LFS pointer; run `git lfs pull`"));
    }
    let length = u64::from_le_bytes(prefix);
    if length > MAX_HEADER_BYTES.min(size - 8) {
        return Err(damaged(format!("its header claims {length} of its {size} bytes")));
    }
    let mut json = vec![0; length as usize];
    file.read_exact_at(&mut json, 8).at(path)?;
    let header: Metadata =
        serde_json::from_slice(&json).map_err(|cause| damaged(format!("bad header: {cause}")))?;
    let expected = (8 + length).saturating_add(header.data_len() as u64);
    if size != expected {
        return Err(damaged(format!("it has {size} bytes, and its header describes {expected}")));
    }
    let placed = header.tensors().into_iter().map(|(name, info)| {
        let start = 8 + length + info.data_offsets.0 as u64;
        Placed { name, dtype: info.dtype, shape: info.shape.clone(), start }
    });
    Ok(placed.collect())
}
