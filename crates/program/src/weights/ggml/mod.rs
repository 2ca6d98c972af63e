//! GGUF's block types, as planes. No number changes, only its place.
//!
//! A run is 32 weights, and a group is one run or a super-block of eight. Its codes are a
//! little-endian stream, as in every format. Its scales are a header, which starts with an f16
//! factor `d`. A super-block also has a field of bits for each run:
//!
//! ```text
//! bytes    0..2  2..4          4..8          8..16         types
//! 6 bits   d     high 2 bits   low nibbles                 IQ4_XS
//! 12 bits  d     dmin          low nibbles   high bytes    Q3_K, Q4_K, Q5_K, IQ3_S
//! 16 bits  d     dmin          the fields, up to byte 20   Q2_K, Q6_K
//! ```
//!
//! GGUF's Q4_1 and Q5_1 are affine formats, and its MXFP4 is [`super::Format::Mxfp4`].

mod codebooks;

pub use codebooks::{IQ4_LEVELS, iq3_codes, iq3_grid};

use half::f16;
use std::fmt;

/// Weights in a run.
pub const RUN: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[allow(non_camel_case_types, reason = "these are the names that everyone knows")]
pub enum GgmlType {
    Q4_0,
    Q5_0,
    Q8_0,
    IQ4_NL,
    /// A field is two bytes, each a scale and above it a minimum, for half a run.
    Q2_K,
    /// A field is a scale, plus 32, for each half of a run.
    Q3_K,
    /// A field is a scale and above it a minimum, as is Q5_K's.
    Q4_K,
    Q5_K,
    /// A field is a signed scale for each half of a run.
    Q6_K,
    /// A field is a scale plus 32.
    IQ4_XS,
    /// A run is eight bytes that index a grid, and 32 signs. Its field is a scale of four bits, and
    /// above it each index's ninth bit.
    IQ3_S,
}

use GgmlType::*;

/// The scales of one group.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Header {
    pub d: f16,
    pub dmin: f16,
    pub fields: [u16; 8],
}

impl GgmlType {
    pub const ALL: [Self; 11] =
        [Q4_0, Q5_0, Q8_0, IQ4_NL, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_XS, IQ3_S];

    pub const fn name(self) -> &'static str {
        [
            "Q4_0", "Q5_0", "Q8_0", "IQ4_NL", "Q2_K", "Q3_K", "Q4_K", "Q5_K", "Q6_K", "IQ4_XS",
            "IQ3_S",
        ][self as usize]
    }

    #[inline]
    pub const fn bits(self) -> usize {
        match self {
            Q2_K => 2,
            Q3_K | IQ3_S => 3,
            Q4_0 | IQ4_NL | Q4_K | IQ4_XS => 4,
            Q5_0 | Q5_K => 5,
            Q6_K => 6,
            Q8_0 => 8,
        }
    }

    #[inline]
    pub const fn field_bits(self) -> usize {
        match self {
            Q4_0 | Q5_0 | Q8_0 | IQ4_NL => 0,
            IQ4_XS => 6,
            Q3_K | Q4_K | Q5_K | IQ3_S => 12,
            Q2_K | Q6_K => 16,
        }
    }

    #[inline]
    pub const fn group(self) -> usize {
        if self.field_bits() == 0 { RUN } else { 8 * RUN }
    }

    /// Whether each half of a run has a scale of its own.
    #[inline]
    pub const fn scales_halves(self) -> bool {
        matches!(self, Q2_K | Q3_K | Q6_K)
    }

    #[inline]
    pub const fn has_minimum(self) -> bool {
        matches!(self, Q2_K | Q4_K | Q5_K)
    }

    /// Whole words for a super-block, so Q3_K, Q6_K and IQ3_S take two bytes more than in a file.
    #[inline]
    pub const fn header_bytes(self) -> usize {
        match self.field_bits() {
            0 => 2,
            bits => (2 + bits).next_multiple_of(4),
        }
    }

    pub fn read_header(self, bytes: &[u8]) -> Header {
        let half = |index: usize| u16::from_le_bytes(bytes.as_chunks().0[index]);
        let nibble = |run: usize| half(2 + run / 4) >> (run % 4 * 4) & 15;
        let fields = std::array::from_fn(|run| match self.field_bits() {
            0 => 0,
            6 => nibble(run) | (half(1) >> (2 * run) & 3) << 4,
            12 => nibble(run) | u16::from(bytes[8 + run]) << 4,
            _ => half(2 + run),
        });
        let dmin = if self.has_minimum() { half(1) } else { 0 };
        Header { d: f16::from_bits(half(0)), dmin: f16::from_bits(dmin), fields }
    }

    #[inline]
    pub fn write_header(self, Header { d, dmin, fields }: Header, bytes: &mut [u8]) {
        bytes[..2].copy_from_slice(&d.to_le_bytes());
        let join = |shift: usize, bits: usize| {
            let part = |field: &u16| u64::from(field >> shift) & ((1 << bits) - 1);
            fields.iter().rfold(0, |high, field| high << bits | part(field)).to_le_bytes()
        };
        match self.field_bits() {
            0 => {}
            6 => {
                bytes[2..4].copy_from_slice(&join(4, 2)[..2]);
                bytes[4..8].copy_from_slice(&join(0, 4)[..4]);
            }
            12 => {
                bytes[2..4].copy_from_slice(&dmin.to_le_bytes());
                bytes[4..8].copy_from_slice(&join(0, 4)[..4]);
                bytes[8..16].copy_from_slice(&join(4, 8));
            }
            _ => {
                bytes[2..4].copy_from_slice(&dmin.to_le_bytes());
                bytes[4..20].copy_from_slice(fields.map(u16::to_le_bytes).as_flattened());
            }
        }
    }

    /// The scale and the bias of one half of a run: a weight is `scale * level + bias`.
    pub fn line(self, header: &Header, run: usize, half: usize) -> (f32, f32) {
        let part =
            |shift: usize, bits: usize| i32::from(header.fields[run] >> shift) & ((1 << bits) - 1);
        let (scale, minimum) = match self {
            Q4_0 | Q5_0 | Q8_0 | IQ4_NL => (1, 0),
            Q2_K => (part(8 * half, 4), part(8 * half + 4, 4)),
            Q3_K => (part(6 * half, 6) - 32, 0),
            Q4_K | Q5_K => (part(0, 6), part(6, 6)),
            Q6_K => (i32::from(part(8 * half, 8) as i8), 0),
            IQ4_XS => (part(0, 6) - 32, 0),
            IQ3_S => (2 * part(0, 4) + 1, 0),
        };
        (header.d.to_f32() * scale as f32, -header.dmin.to_f32() * minimum as f32)
    }

    /// What a code stands for. Those of IQ3_S are from [`iq3_codes`].
    pub fn level(self, code: u8) -> f32 {
        match self {
            IQ4_NL | IQ4_XS => IQ4_LEVELS[usize::from(code)].into(),
            IQ3_S => 2.0 * f32::from(code) - 15.0,
            Q2_K | Q4_K | Q5_K => code.into(),
            Q4_0 | Q5_0 | Q8_0 | Q3_K | Q6_K => f32::from(code) - (1 << (self.bits() - 1)) as f32,
        }
    }

    /// Decodes one run of a group from its codes, one in each byte.
    pub fn decode_run(self, header: &Header, run: usize, codes: [u8; RUN], weights: &mut [f32]) {
        for (half, weights) in weights.chunks_mut(RUN / 2).enumerate() {
            let (scale, bias) = self.line(header, run, half);
            for (weight, &code) in weights.iter_mut().zip(&codes[half * RUN / 2..]) {
                *weight = scale * self.level(code) + bias;
            }
        }
    }

    /// Decodes one row from its codes and its headers.
    pub(super) fn decode(self, codes: &[u8], headers: &[u8], row: &mut [f32]) {
        let (bits, mut runs) = (self.bits(), codes.chunks(RUN * self.bits() / 8));
        for (header, weights) in
            headers.chunks(self.header_bytes()).zip(row.chunks_mut(self.group()))
        {
            let header = self.read_header(header);
            for (run, (weights, bytes)) in weights.chunks_mut(RUN).zip(&mut runs).enumerate() {
                let codes = match self {
                    IQ3_S => {
                        let words =
                            [0, 1, 2].map(|word| u32::from_le_bytes(bytes.as_chunks().0[word]));
                        bytemuck::cast(iq3_codes(words, (header.fields[run] >> 4) as u8))
                    }
                    _ => std::array::from_fn(|column| code_at(bytes, bits, column)),
                };
                self.decode_run(&header, run, codes, weights);
            }
        }
    }

    pub(super) fn all_finite(self, headers: &[u8]) -> bool {
        let is_finite = |header: &[u8], index: usize| {
            f16::from_le_bytes(header.as_chunks().0[index]).is_finite()
        };
        (headers.chunks_exact(self.header_bytes()))
            .all(|header| is_finite(header, 0) && (!self.has_minimum() || is_finite(header, 1)))
    }
}

/// Code `column` of a little-endian stream.
pub(super) fn code_at(codes: &[u8], bits: usize, column: usize) -> u8 {
    let byte = column * bits / 8;
    let window = u16::from_le_bytes([codes[byte], codes.get(byte + 1).copied().unwrap_or(0)]);
    (window >> (column * bits % 8) & ((1 << bits) - 1)) as u8
}

impl fmt::Display for GgmlType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
