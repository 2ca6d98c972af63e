//! Several residual streams.

use super::Pass;
use crate::Activation;
use crate::op::{MergeStreams, SpreadStreams};

pub(super) fn merge(pass: &Pass, op: &MergeStreams) -> Vec<f32> {
    let (width, mut output) = (op.input.width / op.streams, Vec::new());
    for row in pass.rows(op.input) {
        let (input, weights) = (pass.row(op.input, row), pass.row(op.weights, row));
        for column in 0..width {
            let places = (column..input.len()).step_by(width);
            output.push(places.map(|place| weights[place] * input[place]).sum());
        }
    }
    output
}

pub(super) fn spread(pass: &Pass, op: &SpreadStreams) -> Vec<f32> {
    let mut output = Vec::new();
    for row in pass.rows(op.input) {
        for stream in 0..op.streams {
            let gate = pass.at(op.gates, row, stream).map_or(1.0, |z| Activation::Sigmoid.apply(z));
            for (column, x) in (stream * op.input.width..).zip(pass.row(op.input, row)) {
                output.push(pass.at(op.residual, row, column).unwrap_or(0.0) + op.scale * gate * x);
            }
        }
    }
    output
}
