//! The linears of the benchmark shapes, just as models have them. Backends pick kernels by size and
//! by what they fuse, so these are the kernels that are timed.

use super::{AFFINE4, Table, matrix};
use crate::rig::Rig;
use crate::{Sensitivity, Size, Trial};
use kiln_program::op::{ExpertLinear, Norm, Projection};
use kiln_program::{Activation, Builder, NetworkBuilder, Random, Result, Space, Value};

const DECODING: &[usize] = &[1, 2, 4, 5, 6, 8];

#[derive(Clone, Copy, Debug)]
enum Kind {
    Plain,
    Normed,
    Gated,
    Residual,
}

pub fn add(table: &mut Table) {
    use Kind::{Gated, Normed, Plain, Residual};
    let sensitivity = Sensitivity::QuantizedWeights;
    for (kind, shape, row_counts) in [
        (Normed, [151_936, 4096], DECODING),
        (Normed, [6144, 4096], DECODING),
        (Residual, [4096, 4096], DECODING),
        (Gated, [12288, 4096], DECODING),
        (Residual, [4096, 12288], DECODING),
        (Normed, [12352, 2048], DECODING),
        (Normed, [9216, 2048], DECODING),
        (Residual, [2048, 4096], DECODING),
        (Normed, [257, 2048], DECODING),
        (Gated, [512, 2048], &[1, 2, 4, 5, 6, 8, 16, 32, 64, 300]),
        (Plain, [2048, 512], DECODING),
    ] {
        let name = format!("benchmark linear {kind:?} {shape:?}");
        table.add(name, Size::Huge, sensitivity, move || linear(kind, shape, row_counts));
    }
    table.add("benchmark experts", Size::Huge, sensitivity, experts);
}

fn normed(p: &mut Builder, input: Value) -> Result<Value> {
    p.push(Norm::rms(input, Random::new(2).vector(input.width, 1.0, 0.3), 1e-6))
}

fn gated(shape: [usize; 2]) -> Result<Projection> {
    let (main, gate) = (matrix("up", shape, AFFINE4)?, matrix("gate", shape, AFFINE4)?);
    Ok(Projection { main: main.into(), gate: Some(gate.into()), activation: Activation::Silu })
}

fn linear(kind: Kind, shape: [usize; 2], row_counts: &[usize]) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let mut input = p.input(Space::Step, shape[1]);
    if matches!(kind, Kind::Normed | Kind::Gated) {
        input = normed(p, input)?;
    }
    let projection = match kind {
        Kind::Gated => gated(shape)?,
        _ => matrix("weight", shape, AFFINE4)?.into(),
    };
    let residual = matches!(kind, Kind::Residual).then(|| p.input(Space::Step, shape[0]));
    let output = p.linear(input, projection, residual)?;
    p.keep(output);
    Ok(Rig::plain(network, row_counts, 1.0))
}

/// With the shared one.
fn experts() -> Result<Trial> {
    let (experts, chosen, width, inner) = (257, 9, 2048, 512);
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let logits = p.input(Space::Step, experts);
    let routing = p.push(super::experts::top(logits, chosen))?;
    let (input, hidden) = (p.input(Space::Step, width), p.input(Space::Step, chosen * inner));
    let up = (normed(p, input)?, gated([experts * inner, width])?);
    let down = (hidden, matrix("down", [experts * width, inner], AFFINE4)?.into());
    for (input, projection) in [up, down] {
        let output = p.expert_linear(ExpertLinear { input, routing, experts, projection })?;
        p.keep(output);
    }
    Ok(Rig::plain(network, &[100, 1, 5], 1.0))
}
