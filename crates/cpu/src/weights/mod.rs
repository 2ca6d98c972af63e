//! Matrices in the layouts that the kernels read, at their stored width.
//!
//! Every matrix is a series of panels of [`PANEL`] rows, the last one padded. Float and mxfp8
//! panels are as in [`floats`], with mxfp8's scales behind the codes. Any other panel is two bands,
//! as in [`integers`]. Embeddings are read from the same layout, so a tied one is held once.

mod pack;

use crate::kernels::floats::{self, Encoding};
use crate::kernels::steps::{GROUP, PANEL, place_in_step};
use crate::kernels::superblocks::{grid_words, place_in_header};
use crate::kernels::{integers, quantize};
use crate::memory::{Divided, Region};
use crate::planes::{self, VECTOR};
use crate::simd::LANES;
use crate::threads::Threads;
use kiln_program::ggml::{RUN, iq3_codes};
use kiln_program::minifloat::{E2M1, e4m3, e8m0};
use kiln_program::{FloatType, Format, GgmlType, LoadProgress, Matrix, Network, Plane, Result};
use std::collections::HashMap;
use std::sync::{Mutex, PoisonError};

/// About how much of a matrix a thread reads at a time.
const PIECE_BYTES: usize = 512 << 10;

/// Matrices start at multiples of this.
const ALIGNMENT: usize = 128;

/// All matrices of a network, in the order of their use.
pub struct Weights {
    bytes: Region<u8>,
    starts: HashMap<u64, usize>,
}

/// One matrix.
#[derive(Clone, Copy)]
pub struct Packed<'a> {
    pub format: Format,
    pub columns: usize,
    panel_bytes: usize,
    bytes: &'a [u8],
}

/// How the float kernel reads a format. `None` for those that meet int8 activations.
pub fn float_encoding(format: Format) -> Option<Encoding> {
    match format {
        Format::Float(float) => Some(Encoding::Float(float)),
        Format::Mxfp8 => Some(Encoding::Mxfp8),
        _ => None,
    }
}

fn panel_bytes(matrix: &Matrix) -> usize {
    PANEL * Plane::ALL.iter().map(|&plane| matrix.row_bytes(plane)).sum::<usize>()
}

fn packed_bytes(matrix: &Matrix) -> usize {
    matrix.rows().div_ceil(PANEL) * panel_bytes(matrix)
}

fn piece_panels(matrix: &Matrix) -> usize {
    (PIECE_BYTES / panel_bytes(matrix)).clamp(1, matrix.rows().div_ceil(PANEL))
}

impl Weights {
    pub fn size(network: &Network) -> usize {
        network.matrices().iter().map(|m| packed_bytes(m).next_multiple_of(ALIGNMENT)).sum()
    }

    /// The floats of scratch that each thread needs for [`Weights::load`].
    pub fn scratch(network: &Network) -> usize {
        let pieces = network.matrices().into_iter().map(|m| piece_panels(m) * panel_bytes(m));
        pieces.max().unwrap_or(0).div_ceil(size_of::<f32>())
    }

    pub fn load(
        network: &Network,
        threads: &mut Threads,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self> {
        let (mut starts, mut pieces, mut next, mut total) = (HashMap::new(), Vec::new(), 0, 0);
        for matrix in network.matrices() {
            starts.insert(matrix.id(), next);
            let piece_rows = piece_panels(matrix) * PANEL;
            for first in (0..matrix.rows()).step_by(piece_rows) {
                let rows = first..matrix.rows().min(first + piece_rows);
                pieces.push((matrix, rows, next + first / PANEL * panel_bytes(matrix)));
            }
            next += packed_bytes(matrix).next_multiple_of(ALIGNMENT);
            total += matrix.bytes();
        }

        let mut bytes = Region::new(next)?;
        let (divided, outcome) = (Divided::new(&mut bytes), Mutex::new(Ok(0)));
        let lock = || outcome.lock().unwrap_or_else(PoisonError::into_inner);
        threads.run(pieces.len(), &|piece, scratch| {
            if lock().is_err() {
                return;
            }
            let (matrix, ref rows, start) = pieces[piece];
            // SAFETY: the pieces are whole panels, and do not overlap.
            let panels =
                unsafe { divided.part(start, rows.len().div_ceil(PANEL) * panel_bytes(matrix)) };
            let read = pack::piece(matrix, rows.clone(), bytemuck::cast_slice_mut(scratch), panels);
            match (&mut *lock(), read) {
                (Ok(done), Ok(())) => {
                    *done += (rows.len() * panel_bytes(matrix) / PANEL) as u64;
                    progress(LoadProgress::WeightBytes { done: *done, total });
                }
                (outcome @ Ok(_), Err(error)) => *outcome = Err(error),
                (Err(_), _) => {}
            }
        });
        lock().clone()?;
        Ok(Self { bytes, starts })
    }

    pub fn get(&self, matrix: &Matrix) -> Packed<'_> {
        Packed {
            format: matrix.format(),
            columns: matrix.columns(),
            panel_bytes: panel_bytes(matrix),
            bytes: &self.bytes[self.starts[&matrix.id()]..][..packed_bytes(matrix)],
        }
    }
}

impl<'a> Packed<'a> {
    pub fn panels(&self, first: usize, count: usize) -> &'a [u8] {
        &self.bytes[first * self.panel_bytes..][..count * self.panel_bytes]
    }

    /// A panel for the float kernel, which prefetches the one `ahead` of it.
    pub fn float_panel(&self, index: usize, ahead: usize) -> floats::Piece<'a> {
        let code_bytes = PANEL * self.format.row_bytes(Plane::Codes, self.columns);
        let (codes, scales) = self.panels(index, 1).split_at(code_bytes);
        let start = (index + ahead) * self.panel_bytes;
        let upcoming = self.bytes.get(start..start + self.panel_bytes).unwrap_or(codes);
        floats::Piece { codes, scales, upcoming }
    }

    /// The weights of one row.
    pub fn decode_row(&self, row: usize, weights: &mut [f32]) {
        let (panel, output) = (self.float_panel(row / PANEL, 0), row % PANEL);
        match self.format {
            Format::Float(float) => {
                for (step, weight) in weights.iter_mut().enumerate() {
                    *weight = float.get(panel.codes, step * PANEL + place_in_step(float, output));
                }
            }
            Format::Mxfp8 => {
                for (step, weight) in weights.iter_mut().enumerate() {
                    let scale = panel.scales[step / GROUP * PANEL + output];
                    *weight = e8m0(scale) * e4m3(panel.codes[step * PANEL + output]);
                }
            }
            _ => self.decode_from_band(row, weights),
        }
    }

    fn decode_from_band(&self, row: usize, weights: &mut [f32]) {
        let (format, lane, band_bytes) = (self.format, row % LANES, self.panel_bytes / 2);
        let (bits, quads) = (format.bits(), quantize::block_columns(format) / 4);
        let band = &self.bytes[row / LANES * band_bytes..][..band_bytes];
        let groups = band.chunks(band_bytes / (self.columns / format.group()));
        for (group, weights) in groups.zip(weights.chunks_mut(format.group())) {
            let (header, blocks) = group.split_at(integers::header_bytes(format));
            if let Format::Ggml(kind) = format {
                decode_ggml_group(kind, header, blocks, lane, weights);
                continue;
            }
            let [scale, bias] = match format {
                Format::Affine { scale_type, .. } => [lane, LANES + lane]
                    .map(|output| scale_type.get(header, place_in_step(scale_type, output))),
                Format::Nvfp4 => [e4m3(header[lane]), 0.0],
                Format::Nvfp4F16 => [FloatType::F16.get(header, lane), 0.0],
                _ => [e8m0(header[lane]), 0.0],
            };
            let blocks = blocks.chunks(quads * bits / 8 * VECTOR);
            for (block, weights) in blocks.zip(weights.chunks_mut(4 * quads)) {
                for (column, weight) in weights.iter_mut().enumerate() {
                    let code = planes::get(block, bits, quads, column / 4, 4 * lane + column % 4);
                    let level = match format {
                        Format::Affine { .. } => f32::from(code),
                        _ => E2M1[usize::from(code)],
                    };
                    *weight = scale * level + bias;
                }
            }
        }
    }
}

fn decode_ggml_group(
    kind: GgmlType,
    headers: &[u8],
    runs: &[u8],
    lane: usize,
    weights: &mut [f32],
) {
    let mut own = [0; GgmlType::Q6_K.header_bytes()];
    for (place, byte) in own[..kind.header_bytes()].iter_mut().enumerate() {
        *byte = headers[place_in_header(kind, place, lane)];
    }
    let (header, bits) = (kind.read_header(&own), kind.bits());
    for (run, (stored, weights)) in
        runs.chunks(bits * VECTOR).zip(weights.chunks_mut(RUN)).enumerate()
    {
        let codes = match kind {
            GgmlType::IQ3_S => {
                bytemuck::cast(iq3_codes(grid_words(stored, lane), (header.fields[run] >> 4) as u8))
            }
            _ => std::array::from_fn(|column| {
                planes::get(stored, bits, RUN / 4, column / 4, 4 * lane + column % 4)
            }),
        };
        kind.decode_run(&header, run, codes, weights);
    }
}
