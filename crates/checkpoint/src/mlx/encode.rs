//! Rounds rows of floats to a quantized format.

use kiln_program::minifloat::{E2M1, e4m3, e8m0};
use kiln_program::{FloatType, Format, Plane};
use std::sync::LazyLock;

/// The magnitudes of E4M3 in the order of their codes, without the one that stands for NaN.
static E4M3: LazyLock<Vec<f32>> = LazyLock::new(|| (0..127).map(e4m3).collect());

/// Appends the planes of whole rows. Rows hold whole groups, so their borders do not matter here.
pub(super) fn encode(format: Format, numbers: &[f32], planes: &mut [Vec<u8>; 3]) {
    let [stream, scales, biases] = planes;
    if let Format::Float(float) = format {
        return numbers.iter().for_each(|&number| _ = push_float(stream, float, number));
    }
    stream.reserve(format.row_bytes(Plane::Codes, numbers.len()));
    let mut codes = vec![0; format.group()];
    for group in numbers.chunks(format.group()) {
        match format {
            Format::Affine { bits, scale_type, .. } => {
                let top = ((1 << bits) - 1) as f32;
                let (scale, bias) = affine_grid(group, top);
                // The codes are chosen against the scale and bias as they will be read back.
                let scale = push_float(scales, scale_type, scale);
                let bias = push_float(biases, scale_type, bias);
                for (code, number) in codes.iter_mut().zip(group) {
                    *code = (((number - bias) / scale).clamp(0.0, top) + 0.5) as u8;
                }
            }
            _ => scales.push(minifloat_group(format, group, &mut codes)),
        }
        pack(&codes, format.bits(), stream);
    }
}

/// Returns the number as it was rounded.
fn push_float(bytes: &mut Vec<u8>, float: FloatType, number: f32) -> f32 {
    let index = bytes.len() / float.bytes();
    bytes.resize(bytes.len() + float.bytes(), 0);
    float.set(bytes, index, number);
    float.get(bytes, index)
}

/// A grid that starts at the largest weight and passes through zero, so that both are exact.
fn affine_grid(group: &[f32], top: f32) -> (f32, f32) {
    let low = group.iter().copied().fold(f32::MAX, f32::min);
    let high = group.iter().copied().fold(f32::MIN, f32::max);
    let step = ((high - low) / top).max(1e-7);
    let edge = if low.abs() > high.abs() { low } else { high };
    let steps_to_zero = (edge.abs() / step).round();
    if steps_to_zero == 0.0 { (step, 0.0) } else { (-edge / steps_to_zero, edge) }
}

/// Fills in the codes and returns the scale's code. Of the two scales nearest to the ideal one,
/// the lower clips the largest weight and the higher is coarser, so both are tried.
fn minifloat_group(format: Format, group: &[f32], codes: &mut [u8]) -> u8 {
    let levels = if format == Format::Mxfp8 { &E4M3[..] } else { &E2M1[..8] };
    let largest = group.iter().fold(0f32, |largest, number| largest.max(number.abs()));
    let ideal = largest / levels[levels.len() - 1];
    let (below, scale_of): (u8, fn(u8) -> f32) = match format {
        Format::Nvfp4 => {
            (E4M3.partition_point(|&scale| scale <= ideal).clamp(2, 126) as u8 - 1, e4m3)
        }
        _ => ((ideal.to_bits() >> 23).clamp(1, 253) as u8, e8m0),
    };
    let sign = 1 << (format.bits() - 1);
    let mut round_with = |scale_code: u8| {
        let (scale, mut error) = (scale_of(scale_code), 0.0);
        for (code, number) in codes.iter_mut().zip(group) {
            let level = nearest(levels, number.abs() / scale);
            error += (levels[level] * scale - number.abs()).powi(2);
            *code = level as u8 | if *number < 0.0 { sign } else { 0 };
        }
        error
    };
    if round_with(below) >= round_with(below + 1) {
        return below + 1;
    }
    round_with(below);
    below
}

fn nearest(levels: &[f32], magnitude: f32) -> usize {
    let above = levels.partition_point(|&level| level < magnitude).clamp(1, levels.len() - 1);
    above - usize::from(magnitude - levels[above - 1] < levels[above] - magnitude)
}

/// Eight codes fill a whole number of bytes.
fn pack(codes: &[u8], bits: usize, stream: &mut Vec<u8>) {
    for eight in codes.chunks(8) {
        let word = eight.iter().rev().fold(0u64, |word, &code| word << bits | u64::from(code));
        stream.extend_from_slice(&word.to_le_bytes()[..bits]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use kiln_program::Random;

    fn round_trip(format: Format, numbers: &[f32]) -> Vec<f32> {
        let (mut planes, mut decoded) = (Default::default(), vec![0.0; numbers.len()]);
        encode(format, numbers, &mut planes);
        format.decode(planes.each_ref().map(Vec::as_slice), &mut decoded);
        decoded
    }

    fn affine(bits: usize) -> Format {
        Format::Affine { bits, group: 64, scale_type: FloatType::F32 }
    }

    /// Rounding uniform numbers to `n` even steps leaves an error of `1 / n` of their size. The
    /// minifloats' steps are at worst 2 in 6 (E2M1) and 1 in 8 (E4M3) of the number itself.
    #[test]
    fn each_format_keeps_what_its_steps_allow() {
        let numbers = Random::new(1).vector(4096, 0.0, 0.05);
        let affine = [2, 3, 4, 5, 6, 8].map(|bits| (affine(bits), 1.2 / ((1 << bits) - 1) as f32));
        let small = [(Format::Mxfp4, 0.14), (Format::Nvfp4, 0.12), (Format::Mxfp8, 0.036)];
        for (format, most) in affine.into_iter().chain(small) {
            let decoded = round_trip(format, &numbers);
            let squares: f32 = decoded.iter().zip(&*numbers).map(|(a, b)| (a - b).powi(2)).sum();
            let error = (squares / 4096.0).sqrt() / 0.05;
            assert!(error < most, "{format}: {error}");
        }
    }

    #[test]
    fn flat_groups_survive() {
        for format in [affine(3), Format::Mxfp4, Format::Mxfp8, Format::Nvfp4] {
            for number in [0.0, -1.5] {
                assert_eq!(round_trip(format, &[number; 64]), [number; 64], "{format}");
            }
        }
    }
}
