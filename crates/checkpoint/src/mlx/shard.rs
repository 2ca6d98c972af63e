//! Writes one safetensors file, a few megabytes of a tensor at a time.

use super::encode::encode;
use crate::Result;
use crate::error::AtPath;
use crate::weights::plane_layout;
use kiln_program::{FloatType, Format, Matrix, Plane};
use safetensors::Dtype;
use serde_json::json;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

/// The weights that one thread converts at a time.
const CHUNK_NUMBERS: usize = 1 << 20;

/// A weight on its way into the file, where each of its planes is a tensor.
pub(super) struct Entry {
    pub name: String,
    pub shape: Vec<usize>,
    pub source: Matrix,
    pub format: Format,
    /// Whether the bytes are 64-bit integers, each in the place of two f32.
    pub is_integers: bool,
}

impl Entry {
    pub fn of_integers(name: &str, numbers: &[usize]) -> Result<Self> {
        let bytes: Vec<_> = numbers.iter().flat_map(|&it| (it as u64).to_le_bytes()).collect();
        let read = move |_, _, out: &mut [u8]| {
            out.copy_from_slice(&bytes);
            Ok(())
        };
        let format = Format::Float(FloatType::F32);
        let source = Matrix::new(name, [1, 2 * numbers.len()], format, read)?;
        Ok(Self {
            name: name.into(),
            shape: vec![numbers.len()],
            source,
            format,
            is_integers: true,
        })
    }

    /// The name without `.weight`.
    pub fn module(&self) -> &str {
        self.name.strip_suffix(".weight").unwrap_or(&self.name)
    }

    pub fn tensors(&self) -> impl Iterator<Item = (String, Plane)> {
        let beside = |leaf| format!("{}.{leaf}", self.module());
        let names = [self.name.clone(), beside("scales"), beside("biases")];
        names.into_iter().zip(Plane::ALL).filter(|&(_, plane)| self.plane_bytes(plane) > 0)
    }

    pub fn bytes(&self) -> u64 {
        Plane::ALL.map(|plane| self.plane_bytes(plane)).iter().sum()
    }

    fn plane_bytes(&self, plane: Plane) -> u64 {
        (self.source.rows() * self.format.row_bytes(plane, self.source.columns())) as u64
    }

    fn convert(&self, rows: Range<usize>) -> Result<[Vec<u8>; 3]> {
        let block = self.source.read(rows)?;
        if block.format == self.format {
            return Ok(block.planes);
        }
        let (numbers, mut planes) = (block.decode(), Default::default());
        encode(self.format, &numbers, &mut planes);
        Ok(planes)
    }
}

/// `advance` hears of each run of bytes that was written, and can stop the work with an error.
pub(super) fn write(
    path: &Path,
    entries: &[Entry],
    advance: &mut dyn FnMut(u64) -> Result<()>,
) -> Result<()> {
    let (header, places) = lay_out(entries);
    let file = File::create_new(path).at(path)?;
    file.write_all_at(&header, 0).at(path)?;
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    for (entry, mut places) in entries.iter().zip(places) {
        let (rows, step) = (entry.source.rows(), CHUNK_NUMBERS.div_ceil(entry.source.columns()));
        let chunks: Vec<_> = (0..rows).step_by(step).map(|row| row..rows.min(row + step)).collect();
        for batch in chunks.chunks(threads) {
            for planes in convert_together(entry, batch)? {
                for (bytes, place) in planes.iter().zip(&mut places) {
                    file.write_all_at(bytes, header.len() as u64 + *place).at(path)?;
                    *place += bytes.len() as u64;
                }
                advance(planes.iter().map(|bytes| bytes.len() as u64).sum())?;
            }
        }
    }
    file.sync_all().at(path)
}

fn convert_together(entry: &Entry, chunks: &[Range<usize>]) -> Result<Vec<[Vec<u8>; 3]>> {
    std::thread::scope(|scope| {
        let workers: Vec<_> =
            chunks.iter().map(|rows| scope.spawn(|| entry.convert(rows.clone()))).collect();
        let results = workers.into_iter().map(|worker| worker.join());
        results
            .map(|result| result.unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
            .collect()
    })
}

/// The header with its length, and where in the data each plane of each entry starts.
fn lay_out(entries: &[Entry]) -> (Vec<u8>, Vec<[u64; 3]>) {
    let mut tensors = Vec::new();
    for (index, entry) in entries.iter().enumerate() {
        for (name, plane) in entry.tensors() {
            let (dtype, shape) = plane_layout(entry.format, plane, &entry.shape);
            let dtype = if entry.is_integers { Dtype::I64 } else { dtype };
            tensors.push(((dtype, shape), name, index, plane));
        }
    }
    // With the widest types first, every tensor is aligned, and the format allows no padding.
    tensors.sort_by_key(|((dtype, _), ..)| std::cmp::Reverse(dtype.bitsize()));
    let mut header = json!({"__metadata__": {"format": "mlx"}});
    let (mut places, mut start) = (vec![[0; 3]; entries.len()], 0);
    for ((dtype, shape), name, index, plane) in tensors {
        let end = start + entries[index].plane_bytes(plane);
        header[name] = json!({"dtype": dtype, "shape": shape, "data_offsets": [start, end]});
        (places[index][plane as usize], start) = (start, end);
    }
    let mut json = header.to_string().into_bytes();
    json.resize(json.len().next_multiple_of(8), b' ');
    ([&(json.len() as u64).to_le_bytes()[..], &json].concat(), places)
}
