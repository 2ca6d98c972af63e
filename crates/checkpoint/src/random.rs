//! Weights for a bare shape. They are scaled so that activations stay near 1, and so that a row
//! depends mostly on its own token, which spreads the routing over the experts.

use crate::{Error, Result};
use kiln_program::{Format, Matrix, Random, Vector};

/// A mixer's output is much alike from one token to the next. At full strength it would send all
/// of a stream's tokens to the same few experts.
const MIXER_GAIN: f32 = 0.05;

/// A terabyte of 8-bit weights in one tensor: no machine holds that.
const MAX_MATRIX: usize = 1 << 40;
const MAX_VECTOR: usize = 1 << 26;

pub(crate) fn matrix(name: &str, shape: &[usize], format: Format) -> Result<Matrix> {
    let (numbers, columns) = (count(name, shape, MAX_MATRIX)?, shape[shape.len() - 1]);
    let ends_a_mixer = name.ends_with("o_proj.weight") || name.ends_with("out_proj.weight");
    let deviation = if ends_a_mixer { MIXER_GAIN } else { 1.0 } / (columns as f32).sqrt();
    Ok(Matrix::random(name, [numbers / columns, columns], format, deviation)?)
}

pub(crate) fn vector(name: &str, shape: &[usize]) -> Result<Vector> {
    let (mean, deviation) = match shape {
        _ if name.ends_with("A_log") => (-1.0, 1.0),
        _ if name.ends_with("bias") => (0.0, 0.01),
        [_] => (1.0, 0.1),
        _ => (0.0, 0.5),
    };
    Ok(Random::named(name).vector(count(name, shape, MAX_VECTOR)?, mean, deviation))
}

fn count(name: &str, shape: &[usize], most: usize) -> Result<usize> {
    let count = shape.iter().try_fold(1usize, |count, &size| count.checked_mul(size));
    let impossible = || Error::tensor(name, format!("cannot have the shape {shape:?}"));
    count.filter(|count| (1..=most).contains(count)).ok_or_else(impossible)
}
