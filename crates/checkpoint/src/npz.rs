//! NumPy's archive, in which most MLX conversions of Whisper are published: a zip file whose
//! entries are not compressed, and each hold a short text header and then an array.

use crate::error::AtPath;
use crate::tensors::{Placed, damaged};
use crate::{Error, Result};
use safetensors::Dtype;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

const ENTRY: &[u8] = b"PK\x03\x04";
const DIRECTORY: &[u8] = b"PK\x01\x02";
const ENTRY_HEADER_BYTES: usize = 30;
/// With the version that NumPy writes unless the header is above 64 KB.
const ARRAY: &[u8] = b"\x93NUMPY\x01\x00";

/// Walks from one entry to the next, up to the directory at the end.
pub(crate) fn read_entries(path: &Path, file: &File) -> Result<Vec<Placed>> {
    let size = file.metadata().at(path)?.len();
    let take = |place: &mut u64, count: usize| {
        let mut bytes = vec![0; count];
        let cut = |_| damaged(path, format!("it has {size} bytes"));
        file.read_exact_at(&mut bytes, *place).map_err(cut)?;
        *place += count as u64;
        Ok::<_, Error>(bytes)
    };
    let short =
        |bytes: &[u8], at: usize| usize::from(u16::from_le_bytes([bytes[at], bytes[at + 1]]));
    let (mut tensors, mut place) = (Vec::new(), 0);
    loop {
        let entry = take(&mut place, ENTRY_HEADER_BYTES)?;
        if entry.starts_with(DIRECTORY) {
            return Ok(tensors);
        }
        if !entry.starts_with(ENTRY) {
            return Err(damaged(path, format!("no entry follows the first {}", tensors.len())));
        }
        let (method, name_bytes, extra_bytes) =
            (short(&entry, 8), short(&entry, 26), short(&entry, 28));
        if method != 0 {
            return Err(Error::file(path, "is compressed; save it again as safetensors"));
        }
        let name = take(&mut place, name_bytes + extra_bytes)?;
        let name =
            String::from_utf8_lossy(&name[..name_bytes]).trim_end_matches(".npy").to_string();
        let prefix = take(&mut place, ARRAY.len() + 2)?;
        let header = take(&mut place, short(&prefix, ARRAY.len()))?;
        let array =
            parse_header(&String::from_utf8_lossy(&header)).filter(|_| prefix.starts_with(ARRAY));
        let (dtype, shape) =
            array.ok_or_else(|| Error::tensor(&name, "is no row-major array of numbers"))?;
        let item = dtype.bitsize() as u64 / 8;
        let bytes = shape.iter().fold(item, |bytes, &length| bytes.saturating_mul(length as u64));
        tensors.push(Placed { name, dtype, shape, start: place });
        place = place.saturating_add(bytes);
    }
}

/// Reads a Python literal such as `{'descr': '<f2', 'fortran_order': False, 'shape': (3, 4), }`.
fn parse_header(header: &str) -> Option<(Dtype, Vec<usize>)> {
    let between = |start, end| Some(header.split_once(start)?.1.split_once(end)?.0);
    let dtype = match between("'descr': '", '\'')?.trim_start_matches(['<', '|']) {
        "f2" => Dtype::F16,
        "f4" => Dtype::F32,
        // NumPy has no bfloat16, so MLX saves it as two opaque bytes.
        "V2" => Dtype::BF16,
        "u1" => Dtype::U8,
        "u4" => Dtype::U32,
        "i4" => Dtype::I32,
        "i8" => Dtype::I64,
        _ => return None,
    };
    let lengths =
        between("'shape': (", ')')?.split(',').map(str::trim).filter(|text| !text.is_empty());
    let shape: Vec<usize> = lengths.map(|length| length.parse().ok()).collect::<Option<_>>()?;
    // MLX calls a vector column-major, which it is as well.
    let is_vector = shape.iter().filter(|&&length| length > 1).count() <= 1;
    (is_vector || header.contains("'fortran_order': False")).then_some((dtype, shape))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Package;

    /// As `numpy.savez` lays an entry out, with the sizes in a zip64 field of 20 bytes.
    fn entry(name: &str, shape: &str, numbers: &[f32]) -> Vec<u8> {
        let header = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': {shape}, }}  \n");
        let lengths = [name.len() as u8, 0, 20, 0];
        let zip = [ENTRY, &[0; 22], &lengths, name.as_bytes(), &[0; 20]].concat();
        let array = [ARRAY, &[header.len() as u8, 0], header.as_bytes()].concat();
        [zip, array, numbers.iter().flat_map(|number| number.to_le_bytes()).collect()].concat()
    }

    #[test]
    fn only_a_vector_may_be_column_major() {
        let parse = |shape| {
            parse_header(&format!("{{'descr': '<V2', 'fortran_order': True, 'shape': {shape}}}"))
        };
        assert_eq!(parse("(64, )"), Some((Dtype::BF16, vec![64])));
        assert_eq!(parse("(64, 2, )"), None);
    }

    #[test]
    fn reads_each_array_and_notices_a_cut() {
        let folder = tempfile::tempdir().unwrap();
        let matrix = entry("a.weight.npy", "(1, 2)", &[1.0, 2.0]);
        let archive = [&matrix, &entry("a.bias.npy", "(1,)", &[3.0]), DIRECTORY, &[0; 42]].concat();
        let open = |bytes: &[u8]| {
            std::fs::write(folder.path().join("config.json"), "{}").unwrap();
            std::fs::write(folder.path().join("weights.npz"), bytes).unwrap();
            Package::open(folder.path())
        };
        let package = open(&archive).unwrap();
        let weights = package.weights();
        assert_eq!(weights.matrix("a", &[1, 2]).unwrap().read(0..1).unwrap().decode(), [1.0, 2.0]);
        assert_eq!(*weights.vector("a.bias", &[1]).unwrap(), [3.0]);
        assert!(open(&matrix).unwrap_err().to_string().contains("cut short"));
    }
}
