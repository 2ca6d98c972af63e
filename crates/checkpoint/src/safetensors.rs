//! Hugging Face's weight files: a JSON header, and then the tensors.

use crate::error::AtPath;
use crate::tensors::{Placed, damaged};
use crate::{Error, Result};
use safetensors::tensor::Metadata;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;

/// The tensors of a safetensors file, which account for every byte after its header.
pub(crate) fn read_header(path: &Path, file: &File) -> Result<Vec<Placed>> {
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
