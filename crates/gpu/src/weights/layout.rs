//! How matrices lie on the device. `kernels/include/weights.wgsl` reads this layout.

use super::formats::codebook;
use kiln_program::{Error, Format, Matrix, Plane, Result};
use std::ops::Range;

/// Weights of a row that a thread decodes at once.
pub const RUN: usize = 32;
/// Rows that are interleaved.
pub const BAND: usize = 8;
const WORD: usize = 4;

/// The sizes of one stored row.
#[derive(Clone, Copy, Debug)]
pub struct RowLayout {
    pub format: Format,
    pub runs: usize,
    pub scale_words: usize,
}

impl RowLayout {
    pub fn of(matrix: &Matrix) -> Self {
        let scale_bytes = matrix.row_bytes(Plane::Scales) + matrix.row_bytes(Plane::Biases);
        let (format, runs) = (matrix.format(), matrix.columns().div_ceil(RUN));
        Self { format, runs, scale_words: scale_bytes.div_ceil(WORD) }
    }

    /// The words that one load fetches. A run has as many words as a weight has bits.
    pub fn piece_words(&self) -> usize {
        1 << self.format.bits().trailing_zeros().min(2)
    }

    pub fn code_words(&self) -> usize {
        self.runs * self.format.bits()
    }

    pub fn bytes(&self) -> usize {
        (self.code_words() + self.scale_words) * WORD
    }
}

/// What one binding holds: whole matrices of a stack, or some outputs of a single matrix.
/// All its codes come first, then all its scales, and then any codebook.
#[derive(Clone, Debug)]
pub struct Part {
    /// The gate, if there is one, and the main matrix. Their rows alternate.
    pub sources: Vec<Matrix>,
    pub layout: RowLayout,
    pub matrices: Range<usize>,
    pub outputs: Range<usize>,
    /// The outputs of a whole matrix.
    matrix_outputs: usize,
}

impl Part {
    /// Cuts `sources`, each a stack of that many matrices, into parts that fit a binding. Those of a
    /// single matrix also have at most `part_rows`.
    pub fn cut(
        sources: Vec<Matrix>,
        matrices: usize,
        binding_bytes: u64,
        part_rows: usize,
    ) -> Result<Vec<Self>> {
        let (layout, matrix_outputs) = (RowLayout::of(&sources[0]), sources[0].rows() / matrices);
        let codebook_bytes = (codebook(layout.format).len() * WORD) as u64;
        let most_rows =
            (binding_bytes.saturating_sub(codebook_bytes) / layout.bytes() as u64) as usize / BAND
                * BAND;
        let (matrices, outputs) = (0..matrices, 0..matrix_outputs);
        let whole = Self { sources, layout, matrices, outputs, matrix_outputs };
        if most_rows < if whole.matrices.len() > 1 { whole.matrix_rows() } else { BAND } {
            let name = whole.sources[0].name();
            return Err(Error::Unsupported(format!("{name} is too large for this GPU's buffers")));
        }
        let pieces = |all: Range<usize>, step: usize| {
            all.clone().step_by(step).map(move |start| start..all.end.min(start + step))
        };
        Ok(if whole.matrices.len() > 1 {
            let runs = pieces(whole.matrices.clone(), most_rows / whole.matrix_rows());
            runs.map(|matrices| Self { matrices, ..whole.clone() }).collect()
        } else {
            let step = most_rows.min(part_rows) / whole.sources.len();
            let runs = pieces(whole.outputs.clone(), step);
            runs.map(|outputs| Self { outputs, ..whole.clone() }).collect()
        })
    }

    /// The stored rows of each matrix, padded to whole bands.
    pub fn matrix_rows(&self) -> usize {
        (self.outputs.len() * self.sources.len()).next_multiple_of(BAND)
    }

    pub fn rows(&self) -> usize {
        self.matrices.len() * self.matrix_rows()
    }

    pub fn bytes(&self) -> u64 {
        self.rows() as u64 * self.layout.bytes() as u64 + self.codebook_bytes() as u64
    }

    pub fn codebook_bytes(&self) -> usize {
        codebook(self.layout.format).len() * WORD
    }

    /// In words.
    pub fn codebook_start(&self) -> Option<usize> {
        (self.codebook_bytes() > 0).then(|| self.rows() * self.layout.bytes() / WORD)
    }

    /// In words.
    pub fn scales_start(&self) -> usize {
        self.rows() * self.layout.code_words()
    }

    /// Cuts its stored rows into runs of at most so many, each within one matrix.
    pub fn pieces(&self, most_rows: usize) -> impl Iterator<Item = Range<usize>> {
        (0..self.rows()).step_by(self.matrix_rows()).flat_map(move |matrix| {
            let end = matrix + self.matrix_rows();
            (matrix..end).step_by(most_rows).map(move |start| start..end.min(start + most_rows))
        })
    }

    /// The bytes of the codes, the scales and the codebook that [`Self::read`] gives for those rows,
    /// and where each go in the binding.
    pub fn places(&self, rows: Range<usize>) -> [(Range<usize>, usize); 3] {
        let RowLayout { scale_words, .. } = self.layout;
        let code_bytes = WORD * self.layout.code_words();
        let (codes, all) = (rows.len() * code_bytes, rows.len() * self.layout.bytes());
        let scales = WORD * (self.scales_start() + rows.start * scale_words);
        let codebook = all..all + if rows.start == 0 { self.codebook_bytes() } else { 0 };
        [
            (0..codes, rows.start * code_bytes),
            (codes..all, scales),
            (codebook, self.rows() * self.layout.bytes()),
        ]
    }

    /// Reads whole bands of stored rows, all of one matrix, and lays out their codes and then their
    /// scales in `out`. The first rows bring the codebook.
    pub fn read(&self, rows: Range<usize>, out: &mut Vec<u8>) -> Result<()> {
        let Self { layout, .. } = self;
        let stack = self.sources.len();
        let matrix = self.matrices.start + rows.start / self.matrix_rows();
        let first = self.outputs.start + rows.start % self.matrix_rows() / stack;
        let count = (rows.len() / stack).min(self.outputs.end - first);
        let first = matrix * self.matrix_outputs + first;

        out.clear();
        out.resize(rows.len() * layout.bytes(), 0);
        let (codes, scales) = out.split_at_mut(rows.len() * layout.code_words() * WORD);
        let mut scale_row = Vec::new();
        for (place, source) in self.sources.iter().enumerate() {
            let block = source.read(first..first + count)?;
            for row in 0..count {
                let [own_codes, own_scales, own_biases] = block.row(row);
                let stored = row * stack + place;
                match layout.piece_words() {
                    4 => interleave::<16>(own_codes, stored, layout.code_words(), codes),
                    2 => interleave::<8>(own_codes, stored, layout.code_words(), codes),
                    _ => interleave::<4>(own_codes, stored, layout.code_words(), codes),
                }
                join_scales(layout.format, own_scales, own_biases, &mut scale_row);
                interleave::<WORD>(&scale_row, stored, layout.scale_words, scales);
            }
        }
        if rows.start == 0 {
            out.extend_from_slice(bytemuck::cast_slice(&codebook(layout.format)));
        }
        Ok(())
    }
}

/// Puts each affine scale beside its bias.
fn join_scales(format: Format, scales: &[u8], biases: &[u8], out: &mut Vec<u8>) {
    fn zip<const SIZE: usize>(scales: &[u8], biases: &[u8], out: &mut Vec<u8>) {
        let pairs = scales.as_chunks::<SIZE>().0.iter().zip(biases.as_chunks::<SIZE>().0);
        pairs.for_each(|(scale, bias)| out.extend_from_slice([*scale, *bias].as_flattened()));
    }
    out.clear();
    match format {
        Format::Affine { scale_type, .. } if scale_type.bytes() == 2 => {
            zip::<2>(scales, biases, out);
        }
        Format::Affine { .. } => zip::<4>(scales, biases, out),
        _ => out.extend_from_slice(scales),
    }
}

/// Deals a row's bytes, a piece at a time, into its place in its band.
fn interleave<const PIECE: usize>(bytes: &[u8], row: usize, row_words: usize, out: &mut [u8]) {
    let band = &mut out[row / BAND * BAND * row_words * WORD..].as_chunks_mut::<PIECE>().0;
    let (pieces, rest) = bytes.as_chunks::<PIECE>();
    for (index, piece) in pieces.iter().enumerate() {
        band[index * BAND + row % BAND] = *piece;
    }
    if !rest.is_empty() {
        band[pieces.len() * BAND + row % BAND][..rest.len()].copy_from_slice(rest);
    }
}
