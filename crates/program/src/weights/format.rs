//! How a row of a matrix is stored, with the very numbers of its checkpoint.

use super::ggml::{GgmlType, code_at};
use super::minifloat::{E2M1, E4M3_NAN, E8M0_NAN, e4m3, e8m0};
use half::{bf16, f16};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum FloatType {
    F32,
    F16,
    Bf16,
}

impl FloatType {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    /// Number `index` of a little-endian array.
    pub fn get(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
            Self::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        }
    }

    /// Whether a little-endian array holds no NaN and no infinity.
    pub fn all_finite(self, bytes: &[u8]) -> bool {
        // Folding, unlike stopping early, can be vectorized.
        let halves = |exponent: u16| {
            let numbers = bytes.as_chunks().0.iter().map(|&half| u16::from_le_bytes(half));
            numbers.fold(true, |finite, bits| finite & (bits & exponent != exponent))
        };
        match self {
            Self::F32 => (bytes.as_chunks().0.iter())
                .fold(true, |finite, &word| finite & f32::from_le_bytes(word).is_finite()),
            Self::F16 => halves(0x7c00),
            Self::Bf16 => halves(0x7f80),
        }
    }

    /// Rounds `number` into place `index` of a little-endian array.
    pub fn set(self, bytes: &mut [u8], index: usize, number: f32) {
        match self {
            Self::F32 => bytes.as_chunks_mut().0[index] = number.to_le_bytes(),
            Self::F16 => bytes.as_chunks_mut().0[index] = f16::from_f32(number).to_le_bytes(),
            Self::Bf16 => bytes.as_chunks_mut().0[index] = bf16::from_f32(number).to_le_bytes(),
        }
    }
}

/// A quantized row is one little-endian stream of codes, in groups that share a scale.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Float(FloatType),
    /// `scale * code + bias`, with 2, 3, 4, 5, 6 or 8 bits and groups of 32, 64 or 128.
    Affine {
        bits: usize,
        group: usize,
        scale_type: FloatType,
    },
    /// E2M1 codes times an E8M0 scale, in groups of 32.
    Mxfp4,
    /// E4M3 codes times an E8M0 scale, in groups of 32.
    Mxfp8,
    /// E2M1 codes times an E4M3 scale, in groups of 16.
    Nvfp4,
    /// As [`Format::Nvfp4`], with f16 scales into which a scale for the whole tensor is folded.
    Nvfp4F16,
    /// One of GGUF's types that is none of the above.
    Ggml(GgmlType),
}

/// One of the arrays that make up a matrix. Each is row-major, and may be empty.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Plane {
    /// The codes, or the floats themselves.
    Codes,
    Scales,
    Biases,
}

impl Plane {
    pub const ALL: [Self; 3] = [Self::Codes, Self::Scales, Self::Biases];
}

impl Format {
    pub fn bits(self) -> usize {
        match self {
            Self::Float(float) => 8 * float.bytes(),
            Self::Affine { bits, .. } => bits,
            Self::Mxfp4 | Self::Nvfp4 | Self::Nvfp4F16 => 4,
            Self::Mxfp8 => 8,
            Self::Ggml(kind) => kind.bits(),
        }
    }

    /// The weights that share a scale. A row is a whole number of groups.
    pub fn group(self) -> usize {
        match self {
            Self::Float(_) => 1,
            Self::Affine { group, .. } => group,
            Self::Mxfp4 | Self::Mxfp8 => 32,
            Self::Nvfp4 | Self::Nvfp4F16 => 16,
            Self::Ggml(kind) => kind.group(),
        }
    }

    pub fn is_supported(self) -> bool {
        match self {
            Self::Affine { bits, group, .. } => {
                matches!(bits, 2..=6 | 8) && matches!(group, 32 | 64 | 128)
            }
            _ => true,
        }
    }

    pub fn row_bytes(self, plane: Plane, columns: usize) -> usize {
        match (self, plane) {
            (_, Plane::Codes) => columns * self.bits() / 8,
            (Self::Affine { group, scale_type, .. }, _) => columns / group * scale_type.bytes(),
            (Self::Float(_), _) | (_, Plane::Biases) => 0,
            (Self::Ggml(kind), _) => columns / kind.group() * kind.header_bytes(),
            (Self::Nvfp4F16, _) => 2 * columns / self.group(),
            (_, Plane::Scales) => columns / self.group(),
        }
    }

    /// Whether some rows of a plane hold no NaN and no infinity.
    pub fn all_finite(self, plane: Plane, bytes: &[u8]) -> bool {
        let lacks = |nan: u8| bytes.iter().fold(true, |lacks, byte| lacks & (byte & nan != nan));
        match (self, plane) {
            (Self::Float(float), _) => float.all_finite(bytes),
            (Self::Mxfp8, Plane::Codes) | (Self::Nvfp4, Plane::Scales) => lacks(E4M3_NAN),
            (_, Plane::Codes) => true,
            (Self::Affine { scale_type, .. }, _) => scale_type.all_finite(bytes),
            (Self::Ggml(kind), _) => kind.all_finite(bytes),
            (Self::Nvfp4F16, _) => FloatType::F16.all_finite(bytes),
            _ => lacks(E8M0_NAN),
        }
    }

    /// Decodes one row from its planes.
    pub fn decode(self, [codes, scales, biases]: [&[u8]; 3], row: &mut [f32]) {
        if let Self::Float(float) = self {
            return (0..).zip(row).for_each(|(column, weight)| *weight = float.get(codes, column));
        }
        if let Self::Ggml(kind) = self {
            return kind.decode(codes, scales, row);
        }
        for (group, weights) in row.chunks_mut(self.group()).enumerate() {
            let (scale, bias) = match self {
                Self::Affine { scale_type, .. } => {
                    (scale_type.get(scales, group), scale_type.get(biases, group))
                }
                Self::Nvfp4 => (e4m3(scales[group]), 0.0),
                Self::Nvfp4F16 => (FloatType::F16.get(scales, group), 0.0),
                _ => (e8m0(scales[group]), 0.0),
            };
            for (column, weight) in (group * self.group()..).zip(weights) {
                let code = code_at(codes, self.bits(), column);
                let level = match self {
                    Self::Affine { .. } => f32::from(code),
                    Self::Mxfp8 => e4m3(code),
                    _ => E2M1[usize::from(code)],
                };
                *weight = scale * level + bias;
            }
        }
    }
}

impl fmt::Display for Format {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Float(FloatType::F32) => f.write_str("f32"),
            Self::Float(FloatType::F16) => f.write_str("f16"),
            Self::Float(FloatType::Bf16) => f.write_str("bf16"),
            Self::Affine { bits, group, .. } => write!(f, "affine{bits}g{group}"),
            Self::Mxfp4 => f.write_str("mxfp4"),
            Self::Mxfp8 => f.write_str("mxfp8"),
            Self::Nvfp4 => f.write_str("nvfp4"),
            Self::Nvfp4F16 => f.write_str("nvfp4-f16"),
            Self::Ggml(kind) => kind.fmt(f),
        }
    }
}
