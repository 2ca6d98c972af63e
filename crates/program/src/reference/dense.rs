//! Norms, linears and elementwise functions.

use super::{Pass, dot};
use crate::op::{Affine, Elementwise, HeadLinear, Linear, Norm, NormKind, Operand, Projection};
use std::ops::Range;

pub(super) fn norm(pass: &Pass, op: &Norm) -> Vec<f32> {
    let mut output = Vec::new();
    for row in pass.rows(op.input) {
        let mut numbers = pass.row(op.input, row).to_vec();
        for (index, group) in numbers.chunks_mut(op.group).enumerate() {
            if op.kind == NormKind::Layer {
                let mean = group.iter().sum::<f32>() / op.group as f32;
                group.iter_mut().for_each(|x| *x -= mean);
            }
            let weight = op.weight.as_ref().map(|weight| &weight[index * op.weight_step()..]);
            rms_norm(group, weight, op.eps);
        }
        for (column, x) in numbers.into_iter().enumerate() {
            let bias = op.bias.as_ref().map_or(0.0, |bias| bias[column % op.group]);
            let gate = pass.at(op.gate, row, column).map_or(1.0, |z| op.gating.apply(z));
            let residual = pass.at(op.residual, row, column).unwrap_or(0.0);
            output.push(op.scale * (residual + gate * (x + bias)));
        }
    }
    output
}

pub(super) fn rms_norm(numbers: &mut [f32], weight: Option<&[f32]>, eps: f32) {
    let rms = (dot(numbers, numbers) / numbers.len() as f32 + eps).sqrt();
    for (index, x) in numbers.iter_mut().enumerate() {
        *x = *x / rms * weight.map_or(1.0, |weight| weight[index]);
    }
}

pub(super) fn linear(pass: &Pass, op: &Linear) -> Vec<f32> {
    let inputs: Vec<_> = pass.rows(op.input).map(|row| pass.row(op.input, row)).collect();
    let mut outputs = project(pass, &op.projection, 0..op.projection.main.weight.rows(), &inputs);
    for (row, output) in outputs.iter_mut().enumerate() {
        for (column, x) in output.iter_mut().enumerate() {
            *x += pass.at(op.residual, row, column).unwrap_or(0.0);
        }
    }
    outputs.concat()
}

/// Applies some rows of a projection to each input.
pub(super) fn project(
    pass: &Pass,
    projection: &Projection,
    weight_rows: Range<usize>,
    inputs: &[&[f32]],
) -> Vec<Vec<f32>> {
    let apply = |affine: &Affine, weight_row: usize| -> Vec<f32> {
        let mut weights = vec![0.0; affine.weight.columns()];
        pass.weight(&affine.weight).decode_row(weight_row, &mut weights);
        let bias = affine.bias.as_ref().map_or(0.0, |bias| bias[weight_row]);
        inputs.iter().map(|input| dot(&weights, input) + bias).collect()
    };
    let mut outputs = vec![Vec::new(); inputs.len()];
    for weight_row in weight_rows.take_while(|_| !inputs.is_empty()) {
        let main = apply(&projection.main, weight_row);
        let gate = projection.gate.as_ref().map(|gate| apply(gate, weight_row));
        for (index, output) in outputs.iter_mut().enumerate() {
            output.push(match &gate {
                Some(gate) => projection.activation.gate(gate[index], main[index]),
                None => projection.activation.apply(main[index]),
            });
        }
    }
    outputs
}

pub(super) fn head_linear(pass: &Pass, op: &HeadLinear) -> Vec<f32> {
    let (inputs, outputs) = (op.weight.columns(), op.weight.rows() / op.heads);
    let projection = Projection::from(op.weight.clone());
    let mut rows = vec![Vec::new(); pass.rows(op.input).len()];
    for head in 0..op.heads {
        let input = op.input.columns(head * (inputs + op.carried), inputs + op.carried);
        let heads: Vec<_> = pass.rows(input).map(|row| &pass.row(input, row)[..inputs]).collect();
        let results = project(pass, &projection, head * outputs..(head + 1) * outputs, &heads);
        for (row, result) in results.into_iter().enumerate() {
            rows[row].extend(result.iter().chain(&pass.row(input, row)[inputs..]));
        }
    }
    rows.concat()
}

pub(super) fn elementwise(pass: &Pass, op: &Elementwise) -> Vec<f32> {
    let mut output = Vec::new();
    for row in pass.rows(op.input) {
        for (column, &x) in pass.row(op.input, row).iter().enumerate() {
            let result = match op.operand {
                Operand::None => op.activation.apply(x),
                Operand::Add(other) => op.activation.apply(x) + pass.row(other, row)[column],
                Operand::Multiply(other) => op.activation.gate(x, pass.row(other, row)[column]),
            };
            output.push(op.scale * result);
        }
    }
    output
}
