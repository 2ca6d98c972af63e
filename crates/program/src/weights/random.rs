//! Seeded random weights, for tests, self-tests and benchmarks of a bare shape.

use super::ggml::{GgmlType, Header};
use super::{FloatType, Format, Matrix, Plane, Vector, minifloat};
use crate::Result;
use half::f16;
use std::ops::Range;

/// SplitMix64: short enough that scripts in other languages can draw the same numbers.
#[derive(Clone, Debug)]
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    /// A stream seeded by the FNV-1a hash of a name.
    pub fn named(name: &str) -> Self {
        let step = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        Self(name.bytes().fold(0xcbf2_9ce4_8422_2325, step))
    }

    pub fn bits(&mut self) -> u64 {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ (self.0 >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        bits ^ (bits >> 31)
    }

    pub fn below(&mut self, end: usize) -> usize {
        (self.bits() % end as u64) as usize
    }

    /// Uniform in `[0, 1)`.
    pub fn unit(&mut self) -> f32 {
        (self.bits() >> 40) as f32 / (1 << 24) as f32
    }

    /// Uniform, with a mean of 0 and that standard deviation.
    pub fn centred(&mut self, deviation: f32) -> f32 {
        (self.unit() - 0.5) * 12f32.sqrt() * deviation
    }

    pub fn vector(&mut self, length: usize, mean: f32, deviation: f32) -> Vector {
        (0..length).map(|_| mean + self.centred(deviation)).collect()
    }
}

impl Matrix {
    /// Weights of mean 0 and roughly that standard deviation. They depend on the name, and no two
    /// rows are alike. They are drawn as they are read, so even huge ones take no memory here.
    pub fn random(name: &str, shape: [usize; 2], format: Format, deviation: f32) -> Result<Self> {
        let seed = Random::named(name).bits();
        let read = move |plane: Plane, rows: Range<usize>, out: &mut [u8]| {
            for (row, out) in rows.zip(out.chunks_mut(format.row_bytes(plane, shape[1]))) {
                // Scales and biases draw the same numbers, so that each bias centres its group.
                let stream = 2 * row as u64 + u64::from(plane != Plane::Codes);
                let mut random = Random::new(Random::new(seed ^ stream).bits());
                fill_row(format, plane, deviation, &mut random, out);
            }
            Ok(())
        };
        Self::new(name, shape, format, read)
    }
}

fn fill_row(format: Format, plane: Plane, deviation: f32, random: &mut Random, out: &mut [u8]) {
    /// The RMS of uniformly drawn E2M1 codes, and of E4M3 codes below 2.
    const E2M1_RMS: f32 = 2.93;
    const SMALL_E4M3_RMS: f32 = 0.6;
    match (format, plane) {
        (Format::Float(float), _) => {
            for index in 0..out.len() / float.bytes() {
                float.set(out, index, random.centred(deviation));
            }
        }
        (_, Plane::Codes) => {
            let mask = if format == Format::Mxfp8 { 0xbfbf_bfbf_bfbf_bfbf } else { u64::MAX };
            let (words, rest) = out.as_chunks_mut();
            words.iter_mut().for_each(|word| *word = (random.bits() & mask).to_le_bytes());
            rest.fill_with(|| (random.bits() & mask) as u8);
        }
        (Format::Affine { bits, scale_type, .. }, _) => {
            let levels = (1 << bits) as f32;
            let factor = if plane == Plane::Scales { 1.0 } else { (1.0 - levels) / 2.0 };
            for index in 0..out.len() / scale_type.bytes() {
                let spread = random.unit() - 0.5;
                let step = (0.75 + spread.abs()).copysign(spread) * 12f32.sqrt() / levels;
                scale_type.set(out, index, deviation * step * factor);
            }
        }
        (Format::Ggml(kind), _) => {
            for bytes in out.chunks_mut(kind.header_bytes()) {
                kind.write_header(header(kind, deviation, random), bytes);
            }
        }
        (Format::Nvfp4F16, _) => {
            for index in 0..out.len() / 2 {
                FloatType::F16.set(out, index, (0.5 + random.unit()) * deviation / E2M1_RMS);
            }
        }
        (Format::Nvfp4, _) => {
            let scale = deviation / E2M1_RMS;
            let code = (1..120).find(|&code| minifloat::e4m3(code) >= scale).unwrap_or(120);
            out.fill_with(|| code + random.below(3) as u8);
        }
        (_, _) => {
            let rms = if format == Format::Mxfp8 { SMALL_E4M3_RMS } else { E2M1_RMS };
            let exponent = (deviation / rms).log2() + 127.0;
            out.fill_with(|| (exponent + random.unit()) as u8);
        }
    }
}

fn header(kind: GgmlType, deviation: f32, random: &mut Random) -> Header {
    use GgmlType::*;
    let levels = (1 << kind.bits()) as f32;
    // The RMS of uniformly drawn levels, and of uniformly drawn scales of a run.
    let level_rms = match kind {
        IQ4_NL | IQ4_XS => 68.0,
        IQ3_S => 7.5,
        _ => levels / 12f32.sqrt(),
    };
    let scale_rms = match kind {
        Q4_0 | Q5_0 | Q8_0 | IQ4_NL => 1.0,
        Q2_K => 8.8,
        Q3_K | IQ4_XS | IQ3_S => 18.5,
        Q4_K | Q5_K => 36.5,
        Q6_K => 74.0,
    };
    let spread = random.unit() - 0.5;
    let d = (0.75 + spread.abs()).copysign(spread) * deviation / (level_rms * scale_rms);
    let fields: [u16; 8] = bytemuck::cast([random.bits(), random.bits()]);
    // A minimum near its scale centres the run, as in real weights.
    let fields = fields.map(|field| match kind {
        Q2_K => field & 0x1f1f ^ (field & 0x0f0f) << 4,
        Q4_K | Q5_K => field & 0o777 ^ (field & 0o77) << 6,
        _ => field,
    });
    Header { d: f16::from_f32(d), dmin: f16::from_f32(d * (levels - 1.0) / 2.0), fields }
}
