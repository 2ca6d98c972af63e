use kiln_checkpoint::{Config, Result, Weights};
use kiln_program::op::{Affine, HeadLinear};
use kiln_program::{Builder, Matrix, Value};

/// Whether a linear layer has a bias.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bias {
    With,
    Without,
}

impl Bias {
    /// As a switch in the config says.
    pub fn from_flag(config: &Config, key: &str) -> Result<Self> {
        Ok(if config.flag(key)? { Self::With } else { Self::Without })
    }
}

/// A linear layer of shape `[outputs, inputs]`, or a stack of them.
pub fn affine(module: &Weights, shape: &[usize], bias: Bias) -> Result<Affine> {
    let outputs = &shape[..shape.len() - 1];
    Ok(Affine {
        weight: module.matrix("", shape)?,
        bias: (bias == Bias::With).then(|| module.vector("bias", outputs)).transpose()?,
    })
}

/// Takes apart a fused layer whose outputs repeat a pattern of runs with those lengths, such as a
/// query and a gate for each head.
pub fn unfuse<const N: usize>(fused: &Affine, lengths: [usize; N]) -> Result<[Affine; N]> {
    let period = lengths.iter().sum();
    let (mut parts, mut offset) = (Vec::new(), 0);
    for length in lengths {
        let runs = (offset..fused.weight.rows()).step_by(period).map(|start| start..start + length);
        let bias =
            fused.bias.as_ref().map(|bias| runs.clone().flatten().map(|row| bias[row]).collect());
        parts.push(Affine { weight: fused.weight.select_rows(runs)?, bias });
        offset += length;
    }
    Ok(std::array::from_fn(|index| parts[index].clone()))
}

/// Repeats each number of a row so many times, such as a gate for each head over its width.
pub fn repeat(p: &mut Builder, input: Value, times: usize) -> Result<Value> {
    let (heads, outputs) = (input.width, input.width * times);
    let weight = Matrix::from_f32("repeat", [outputs, 1], vec![1.0; outputs])?;
    Ok(p.push(HeadLinear { input, weight, heads, carried: 0 })?)
}

/// Whether two matrices are stored alike, byte for byte.
pub fn is_copy(left: &Matrix, right: &Matrix) -> Result<bool> {
    const ROWS_AT_A_TIME: usize = 256;
    let mut same = left.format() == right.format() && left.bytes() == right.bytes();
    let mut row = 0;
    while same && row < left.rows() {
        let rows = row..left.rows().min(row + ROWS_AT_A_TIME);
        same = left.read(rows.clone())?.planes == right.read(rows)?.planes;
        row += ROWS_AT_A_TIME;
    }
    Ok(same)
}
