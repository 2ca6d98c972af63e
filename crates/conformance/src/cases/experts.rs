//! Routing, expert linears and their combination.

use super::{AFFINE4, Table, biased, formats, matrix, sensitivity_of};
use crate::rig::{Rig, misaligned};
use crate::{Sensitivity, Size, Trial};
use kiln_program::op::{
    Combine, ExpertGroups, ExpertLinear, Projection, Route, Scoring, SharedExpert,
};
use kiln_program::{Activation, Format, NetworkBuilder, Random, Result, Space, Value};

#[derive(Clone, Copy)]
struct Shape {
    experts: usize,
    chosen: usize,
    width: usize,
    inner: usize,
}

pub fn add(table: &mut Table) {
    for (experts, chosen) in [(12, 3), (64, 6), (256, 8), (512, 10)] {
        let name = format!("route {chosen} of {experts}");
        table.add(name, Size::Small, Sensitivity::Exact, move || routes(experts, chosen));
    }
    let mut add = |size, format, shape: Shape, row_counts: &'static [usize]| {
        let Shape { experts, width, inner, .. } = shape;
        let name = format!("experts {format} {experts} of {inner} x {width}");
        table.add(name, size, sensitivity_of(format), move || layer(format, shape, row_counts));
    };
    for format in formats() {
        let width = if format.group() == 1 { 50 } else { 3 * format.group().max(32) };
        let inner = format.group().max(32) + if format.group() == 1 { 3 } else { 0 };
        add(Size::Small, format, Shape { experts: 7, chosen: 3, width, inner }, &[150, 1, 2, 9]);
    }
    add(
        Size::Real,
        AFFINE4,
        Shape { experts: 256, chosen: 8, width: 192, inner: 64 },
        &[200, 1, 5],
    );
    // With the shared one.
    let real = Shape { experts: 257, chosen: 9, width: 2048, inner: 512 };
    add(Size::Huge, AFFINE4, real, &[1024, 1, 32]);
}

pub fn top(logits: Value, chosen: usize) -> Route {
    Route {
        logits,
        scoring: Scoring::Softmax,
        chosen,
        selection_bias: None,
        groups: None,
        normalize: true,
        scale: 1.0,
        expert_scales: None,
        shared: None,
    }
}

fn routes(experts: usize, chosen: usize) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let mut random = Random::new(6);
    let plain = top(misaligned(p, experts), chosen);
    let groups = |ranked_by| Some(ExpertGroups { count: 4, kept: 2, ranked_by });
    let selection_bias = Some(random.vector(experts, 0.0, 0.2));
    let (gate, shared) = (Some(misaligned(p, 1)), Some(SharedExpert { gate: None }));
    for op in [
        plain.clone(),
        Route { shared: Some(SharedExpert { gate }), ..plain.clone() },
        Route { expert_scales: Some(random.vector(experts, 1.0, 0.3)), ..plain.clone() },
        Route { normalize: false, scale: 16.0, groups: groups(1), shared, ..plain.clone() },
        Route { scoring: Scoring::Sigmoid, selection_bias, scale: 2.5, groups: groups(2), ..plain },
    ] {
        let (slots, routing) = (op.slots(), p.push(op)?);
        p.keep(routing.columns(0, slots));
        p.keep(routing.columns(slots, slots));
    }
    let mut trial = Rig::plain(network, &[33, 1, 1], 1.5);
    trial.steps[2].1.inputs[0].fill(0.25);
    Ok(trial)
}

/// Each expert op reads inputs of its own, so that their errors do not add up.
fn layer(format: Format, shape: Shape, row_counts: &[usize]) -> Result<Trial> {
    let Shape { experts, chosen, width, inner } = shape;
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let logits = p.input(Space::Step, experts);
    let routing = p.push(top(logits, chosen))?;
    let (input, hidden) = (p.input(Space::Step, width), p.input(Space::Step, chosen * inner));
    let gated = Projection {
        main: biased("up", [experts * inner, width], format)?,
        gate: Some(matrix("gate", [experts * inner, width], format)?.into()),
        activation: Activation::Silu,
    };
    let up = p.expert_linear(ExpertLinear { input, routing, experts, projection: gated })?;
    p.keep(up);
    let (shared, shared_gate) = (Some(misaligned(p, width)), Some(misaligned(p, 1)));
    let down = biased("down", [experts * width, inner], format)?;
    // Each sum is the only reader of its product, as in a model, where a backend may fuse the two.
    for (down, [shared, shared_gate, residual]) in [
        (down.weight.clone().into(), [None, None, Some(input)]),
        (down, [shared, shared_gate, None]),
    ] {
        let projection = Projection::from(down);
        let input =
            p.expert_linear(ExpertLinear { input: hidden, routing, experts, projection })?;
        let sum = p.push(Combine { input, routing, shared, shared_gate, residual })?;
        p.keep(sum);
    }
    let mut trial = Rig::plain(network, row_counts, 1.0);
    // In the largest step one expert serves every row, and another none.
    for logits in trial.steps[0].1.inputs[0].chunks_mut(experts) {
        (logits[1], logits[2]) = (2.0, -9.0);
    }
    Ok(trial)
}
