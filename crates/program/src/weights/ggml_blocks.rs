//! GGUF's blocks as files store them, and how each comes apart into planes.

use super::ggml::{GgmlType::*, Header, RUN};
use super::{FloatType, Format, Matrix, Plane, RowSource};
use crate::{Error, Result};
use half::f16;
use std::array::from_fn;
use std::ops::Range;

/// About how much of a file is held at a time.
const PIECE_BYTES: usize = 256 << 10;

impl Format {
    pub const Q4_1: Self = Self::Affine { bits: 4, group: RUN, scale_type: FloatType::F16 };
    pub const Q5_1: Self = Self::Affine { bits: 5, group: RUN, scale_type: FloatType::F16 };

    /// The size of one group in a GGUF file, if that can hold the format.
    pub fn block_bytes(self) -> Option<usize> {
        let planes: usize =
            Plane::ALL.map(|plane| self.row_bytes(plane, self.group())).iter().sum();
        match self {
            Self::Ggml(Q3_K | Q6_K | IQ3_S) => Some(planes - 2),
            Self::Float(_) | Self::Ggml(_) | Self::Mxfp4 | Self::Q4_1 | Self::Q5_1 => Some(planes),
            _ => None,
        }
    }
}

impl Matrix {
    /// A matrix of GGUF's blocks. `read` fills its buffer from so many bytes into them.
    pub fn from_blocks(
        name: &str,
        shape: [usize; 2],
        format: Format,
        read: impl Fn(u64, &mut [u8]) -> Result<()> + Send + Sync + 'static,
    ) -> Result<Self> {
        let unknown = || Error::Unsupported(format!("GGUF has no type for {format}"));
        let block_bytes = format.block_bytes().ok_or_else(unknown)?;
        let row_blocks = shape[1] / format.group();
        Self::new(name, shape, format, Blocks { format, block_bytes, row_blocks, read })
    }
}

struct Blocks<F> {
    format: Format,
    block_bytes: usize,
    row_blocks: usize,
    read: F,
}

impl<F: Fn(u64, &mut [u8]) -> Result<()> + Send + Sync> RowSource for Blocks<F> {
    fn read(&self, rows: Range<usize>, mut planes: [&mut [u8]; 3]) -> Result<()> {
        let Self { format, block_bytes, row_blocks, .. } = *self;
        let (blocks, step) =
            (rows.start * row_blocks..rows.end * row_blocks, PIECE_BYTES / block_bytes);
        if let Format::Float(_) = format {
            return (self.read)((blocks.start * block_bytes) as u64, planes[0]);
        }
        let mut stored = vec![0; blocks.len().min(step) * block_bytes];
        for first in blocks.clone().step_by(step) {
            let count = step.min(blocks.end - first);
            let stored = &mut stored[..count * block_bytes];
            (self.read)((first * block_bytes) as u64, stored)?;
            let pieces = Plane::ALL.map(|plane| {
                let bytes = format.row_bytes(plane, count * format.group());
                planes[plane as usize].split_off_mut(..bytes).expect("the planes fit the rows")
            });
            split(format, stored, pieces);
        }
        Ok(())
    }
}

/// Takes whole blocks apart. The comments list each block's parts.
fn split(format: Format, stored: &[u8], [codes, scales, biases]: [&mut [u8]; 3]) {
    let out = Output { format, codes, scales };
    match format {
        // d, codes
        Format::Ggml(Q4_0 | IQ4_NL) => out.fill::<18, 4>(stored, plain, |b, _| nibbles(&b[2..])),
        Format::Ggml(Q8_0) => {
            out.fill::<34, 8>(stored, plain, |b, _| run_at(b, 2).map(|code| code ^ 0x80))
        }
        // d, fifth bits, codes
        Format::Ggml(Q5_0) => out.fill::<22, 5>(stored, plain, |b, _| five_bits(&b[2..])),
        // The same, with a bias after d.
        Format::Q4_1 => out.fill::<20, 4>(stored, plain, |b, _| nibbles(&b[4..])),
        Format::Q5_1 => out.fill::<24, 5>(stored, plain, |b, _| five_bits(&b[4..])),
        // exponent, codes
        Format::Mxfp4 => out.fill::<17, 4>(stored, plain, |b, _| nibbles(&b[1..])),
        // scales and minimums, codes, d, dmin
        Format::Ggml(Q2_K) => out.fill::<84, 2>(
            stored,
            |b| Header { d: half_at(b, 80), dmin: half_at(b, 82), fields: byte_pairs(b) },
            |b, run| bits_of(b, 16, run, 2),
        ),
        // third bits, low bits, scales, d
        Format::Ggml(Q3_K) => out.fill::<110, 3>(stored, q3_k_header, |b, run| {
            joined(bits_of(b, 32, run, 2), bits_of(b, 0, run, 1), 2)
        }),
        // d, dmin, scales and minimums, codes
        Format::Ggml(Q4_K) => {
            out.fill::<144, 4>(stored, q4_k_header, |b, run| bits_of(b, 16, run, 4))
        }
        // The same, with fifth bits before the codes.
        Format::Ggml(Q5_K) => out.fill::<176, 5>(stored, q4_k_header, |b, run| {
            joined(bits_of(b, 48, run, 4), bits_of(b, 16, run, 1), 4)
        }),
        // low nibbles, high bits, scales, d
        Format::Ggml(Q6_K) => out.fill::<210, 6>(
            stored,
            |b| Header { fields: byte_pairs(&b[192..]), ..plain(&b[208..]) },
            |b, run| {
                let low = bits_of(b, run / 4 * 64 + run % 2 * 32, run / 2 % 2, 4);
                joined(low, bits_of(b, 128, run, 2), 4)
            },
        ),
        // d, scales, codes
        Format::Ggml(IQ4_XS) => out.fill::<136, 4>(
            stored,
            |b| IQ4_XS.read_header(b),
            |b, run| nibbles(&b[8 + 16 * run..]),
        ),
        Format::Ggml(IQ3_S) => out.fill_iq3_s(stored),
        _ => unreachable!("`from_blocks` refuses {format}"),
    }
    if let (Format::Q4_1 | Format::Q5_1, Some(bytes)) = (format, format.block_bytes()) {
        let pairs = biases.as_chunks_mut().0.iter_mut().zip(stored.chunks(bytes));
        pairs.for_each(|(bias, block)| *bias = half_at(block, 2).to_le_bytes());
    }
}

struct Output<'a> {
    format: Format,
    codes: &'a mut [u8],
    scales: &'a mut [u8],
}

impl Output<'_> {
    /// From blocks of that size, given how to find a block's header and the codes of each run.
    fn fill<const BYTES: usize, const BITS: usize>(
        self,
        stored: &[u8],
        header: impl Fn(&[u8]) -> Header,
        codes_of: impl Fn(&[u8], usize) -> [u8; RUN],
    ) {
        let (group, mut streams) = (self.format.group(), self.codes.chunks_exact_mut(4 * BITS));
        let headers = self.scales.chunks_exact_mut(self.format.row_bytes(Plane::Scales, group));
        for (block, scales) in stored.as_chunks::<BYTES>().0.iter().zip(headers) {
            match self.format {
                Format::Ggml(kind) => kind.write_header(header(block), scales),
                _ => scales.copy_from_slice(&block[..scales.len()]),
            }
            for (run, stream) in (0..group / RUN).zip(&mut streams) {
                pack::<BITS>(codes_of(block, run), stream);
            }
        }
    }

    /// A block is d, indices, their ninth bits, signs and scales.
    fn fill_iq3_s(self, stored: &[u8]) {
        let groups =
            self.codes.chunks_exact_mut(96).zip(self.scales.chunks_exact_mut(IQ3_S.header_bytes()));
        for (block, (codes, scales)) in stored.as_chunks::<110>().0.iter().zip(groups) {
            let scale = |run: usize| u16::from(block[106 + run / 2] >> (run % 2 * 4) & 15);
            let fields = from_fn(|run| scale(run) | u16::from(block[66 + run]) << 4);
            IQ3_S.write_header(Header { fields, ..plain(block) }, scales);
            for (run, codes) in codes.chunks_exact_mut(12).enumerate() {
                codes[..8].copy_from_slice(&block[2 + 8 * run..][..8]);
                codes[8..].copy_from_slice(&block[74 + 4 * run..][..4]);
            }
        }
    }
}

/// Closes the gaps between the codes in each word's eight bytes, by doubling the runs three times.
#[inline(always)]
fn pack<const BITS: usize>(codes: [u8; RUN], stream: &mut [u8]) {
    for (eight, bytes) in codes.as_chunks().0.iter().zip(stream.chunks_exact_mut(BITS)) {
        let mut word = u64::from_le_bytes(*eight);
        for (count, low) in
            [(1, 0x00ff_00ff_00ff_00ff), (2, 0x0000_ffff_0000_ffff), (4, 0xffff_ffff)]
        {
            word = word & low | (word & !low) >> (count * (8 - BITS));
        }
        bytes.copy_from_slice(&word.to_le_bytes()[..BITS]);
    }
}

fn half_at(block: &[u8], start: usize) -> f16 {
    f16::from_le_bytes([block[start], block[start + 1]])
}

#[inline(always)]
fn run_at(block: &[u8], start: usize) -> [u8; RUN] {
    block[start..].as_chunks().0[0]
}

/// A run's codes, where each vector of 32 bytes holds as many runs as fit, the first at the bottom.
#[inline(always)]
fn bits_of(block: &[u8], start: usize, run: usize, bits: usize) -> [u8; RUN] {
    let (vector, shift) = (run * bits / 8, run * bits % 8);
    let mask = ((1 << bits) - 1) * 0x0101_0101_0101_0101;
    let words: [u64; 4] = bytemuck::cast(run_at(block, start + RUN * vector));
    bytemuck::cast(words.map(|word| word >> shift & mask))
}

#[inline(always)]
fn joined(low: [u8; RUN], high: [u8; RUN], shift: usize) -> [u8; RUN] {
    from_fn(|column| low[column] | high[column] << shift)
}

/// Byte `n` holds the codes `n` and `n + 16`.
#[inline(always)]
fn nibbles(bytes: &[u8]) -> [u8; RUN] {
    let bytes: [u8; 16] = bytes.as_chunks().0[0];
    bytemuck::cast([bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)])
}

#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; RUN] {
    joined(nibbles(&bytes[4..]), from_fn(|column| bytes[column / 8] >> (column % 8) & 1), 4)
}

fn plain(block: &[u8]) -> Header {
    Header { d: half_at(block, 0), ..Header::default() }
}

fn byte_pairs(bytes: &[u8]) -> [u16; 8] {
    from_fn(|run| u16::from_le_bytes(bytes.as_chunks().0[run]))
}

/// Eight bytes hold the scales' low nibbles, and four their top bits.
fn q3_k_header(block: &[u8]) -> Header {
    let scale = |index: usize| {
        let low = block[96 + index % 8] >> (index / 8 * 4) & 15;
        u16::from(low | (block[104 + index % 4] >> (index / 4 * 2) & 3) << 4)
    };
    Header {
        fields: from_fn(|run| scale(2 * run) | scale(2 * run + 1) << 6),
        ..plain(&block[108..])
    }
}

/// The first four scales and minimums have a byte each, whose top bits belong to the last four.
fn q4_k_header(block: &[u8]) -> Header {
    let number = |run: usize, which: usize| {
        let own = block[4 + 4 * which + run % 4];
        u16::from(if run < 4 {
            own & 63
        } else {
            block[8 + run] >> (4 * which) & 15 | own >> 6 << 4
        })
    };
    let fields = from_fn(|run| number(run, 0) | number(run, 1) << 6);
    Header { d: half_at(block, 0), dmin: half_at(block, 2), fields }
}
