//! Rearranges stored rows into panels. No number changes.

use super::panel_bytes;
use crate::kernels::integers::header_bytes;
use crate::kernels::steps::{PANEL, place_in_step};
use crate::kernels::superblocks::place_in_header;
use crate::planes::{self, VECTOR};
use crate::simd::LANES;
use kiln_program::{FloatType, Format, GgmlType, Matrix, Plane, Result};
use std::ops::Range;

/// Reads some rows through `staging` into zeroed panels. They start at a panel's first row.
pub fn piece(
    matrix: &Matrix,
    rows: Range<usize>,
    mut staging: &mut [u8],
    panels: &mut [u8],
) -> Result<()> {
    let row_bytes = Plane::ALL.map(|plane| matrix.row_bytes(plane));
    let mut stored = row_bytes.map(|bytes| {
        staging.split_off_mut(..rows.len() * bytes).expect("the scratch holds a piece")
    });
    matrix.read_into(rows.clone(), stored.each_mut().map(|plane| &mut **plane))?;
    let (format, panel_bytes) = (matrix.format(), panel_bytes(matrix));
    for row in 0..rows.len() {
        let planes =
            [0, 1, 2].map(|plane| &stored[plane][row * row_bytes[plane]..][..row_bytes[plane]]);
        let (panel, output) =
            (&mut panels[row / PANEL * panel_bytes..][..panel_bytes], row % PANEL);
        match format {
            Format::Float(FloatType::F32) => spread::<4>(planes[0], panel, output),
            Format::Float(float) => spread::<2>(planes[0], panel, place_in_step(float, output)),
            Format::Mxfp8 => {
                let (codes, scales) = panel.split_at_mut(PANEL * planes[0].len());
                spread::<1>(planes[0], codes, output);
                spread::<1>(planes[1], scales, output);
            }
            _ => {
                let band = &mut panel[output / LANES * panel_bytes / 2..][..panel_bytes / 2];
                band_packer(format)(format, planes, band, output % LANES);
            }
        }
    }
    Ok(())
}

/// Puts each number of a row at that place of its own step.
fn spread<const BYTES: usize>(row: &[u8], steps: &mut [u8], place: usize) {
    let steps = steps.as_chunks_mut::<BYTES>().0.as_chunks_mut::<PANEL>().0;
    steps.iter_mut().zip(row.as_chunks().0).for_each(|(step, number)| step[place] = *number);
}

fn band_packer(format: Format) -> fn(Format, [&[u8]; 3], &mut [u8], usize) {
    match format.bits() {
        _ if format.group() == 16 => into_band::<4, 4>,
        2 => into_band::<2, 8>,
        3 => into_band::<3, 8>,
        4 => into_band::<4, 8>,
        5 => into_band::<5, 8>,
        6 => into_band::<6, 8>,
        _ => into_band::<8, 8>,
    }
}

fn into_band<const BITS: usize, const QUADS: usize>(
    format: Format,
    [codes, scales, biases]: [&[u8]; 3],
    band: &mut [u8],
    lane: usize,
) {
    let (header_bytes, code_bytes) = (header_bytes(format), format.group() * BITS / 8);
    let groups = band.chunks_exact_mut(header_bytes + LANES * code_bytes);
    for (index, (group, codes)) in groups.zip(codes.chunks_exact(code_bytes)).enumerate() {
        let (header, blocks) = group.split_at_mut(header_bytes);
        if let Format::Affine { scale_type, .. } = format {
            for (plane, output) in [(scales, lane), (biases, LANES + lane)] {
                let place = place_in_step(scale_type, output);
                match scale_type {
                    FloatType::F32 => {
                        header.as_chunks_mut::<4>().0[place] = plane.as_chunks().0[index]
                    }
                    _ => header.as_chunks_mut::<2>().0[place] = plane.as_chunks().0[index],
                }
            }
        } else if let Format::Ggml(kind) = format {
            let own = &scales[index * kind.header_bytes()..][..kind.header_bytes()];
            (0..)
                .zip(own)
                .for_each(|(place, &byte)| header[place_in_header(kind, place, lane)] = byte);
        } else if format == Format::Nvfp4F16 {
            header.as_chunks_mut::<2>().0[lane] = scales.as_chunks().0[index];
        } else {
            header[lane] = scales[index];
        }
        let blocks = blocks.chunks_exact_mut(QUADS * BITS / 8 * VECTOR);
        for (block, codes) in blocks.zip(codes.chunks_exact(QUADS * BITS / 2)) {
            let vectors = block.as_chunks_mut::<4>().0.as_chunks_mut::<LANES>().0;
            let words = match format {
                // These are indices and signs, which stay as they are.
                Format::Ggml(GgmlType::IQ3_S) => {
                    std::array::from_fn(|word| u32::from_le_bytes(codes.as_chunks().0[word]))
                }
                _ => block_words::<BITS, QUADS>(codes),
            };
            for (vector, word) in vectors.iter_mut().zip(words) {
                vector[lane] = word.to_le_bytes();
            }
        }
    }
}

/// One row's word of each stored vector of a block.
#[inline(always)]
fn block_words<const BITS: usize, const QUADS: usize>(codes: &[u8]) -> [u32; BITS] {
    let mut words = [0; BITS];
    for pair in 0..QUADS / 2 {
        let mut window = [0; 8];
        window[..BITS].copy_from_slice(&codes[pair * BITS..][..BITS]);
        let bytes = widen_codes::<BITS>(u64::from_le_bytes(window));
        for (index, quad) in [(2 * pair, bytes as u32), (2 * pair + 1, (bytes >> 32) as u32)] {
            let [low, high] = planes::fields(BITS, QUADS, index);
            words[low.vector] |= (quad & low.mask) << low.shift;
            words[high.vector] |= (quad >> high.significance & high.mask) << high.shift;
        }
    }
    words
}

/// Gives each of eight consecutive codes a byte, by halving the runs three times.
#[inline(always)]
fn widen_codes<const BITS: usize>(mut codes: u64) -> u64 {
    for (count, starts) in [(4, 1), (2, 0x1_0000_0001), (1, 0x1_0001_0001_0001)] {
        let mask: u64 = ((1 << (count * BITS)) - 1) * starts;
        codes = codes & mask | (codes >> (count * BITS) & mask) << (8 * count);
    }
    codes
}
