//! Mixtures of experts.

use super::dense::project;
use super::{Pass, softmax};
use crate::Activation;
use crate::op::{Combine, ExpertLinear, Route, Scoring};

pub(super) fn route(pass: &Pass, op: &Route) -> Vec<f32> {
    let route = |row| route_row(op, pass.row(op.logits, row), pass.at(op.shared_gate(), row, 0));
    pass.rows(op.logits).flat_map(route).collect()
}

fn route_row(op: &Route, logits: &[f32], shared_gate: Option<f32>) -> Vec<f32> {
    let mut scores = logits.to_vec();
    match op.scoring {
        Scoring::Softmax => softmax(&mut scores),
        Scoring::Sigmoid => scores.iter_mut().for_each(|x| *x = Activation::Sigmoid.apply(*x)),
    }
    let bias = |expert: usize| op.selection_bias.as_ref().map_or(0.0, |bias| bias[expert]);
    let mut merits: Vec<_> =
        (0..scores.len()).map(|expert| scores[expert] + bias(expert)).collect();
    if let Some(groups) = op.groups {
        let size = merits.len() / groups.count;
        let rank = |group: &[f32]| best(group, groups.ranked_by).iter().map(|&e| group[e]).sum();
        let kept = best(&merits.chunks(size).map(rank).collect::<Vec<f32>>(), groups.kept);
        for (index, group) in merits.chunks_mut(size).enumerate() {
            if !kept.contains(&index) {
                group.fill(f32::MIN);
            }
        }
    }
    let chosen = best(&merits, op.chosen);
    let total: f32 = chosen.iter().map(|&expert| scores[expert]).sum();
    let scale = if op.normalize { op.scale / (total + 1e-20) } else { op.scale };
    let weight = |&expert: &usize| {
        scores[expert] * scale * op.expert_scales.as_ref().map_or(1.0, |scales| scales[expert])
    };
    let mut slots: Vec<_> = chosen.iter().map(|expert| (*expert as f32, weight(expert))).collect();
    let shared_weight = shared_gate.map_or(1.0, |gate| Activation::Sigmoid.apply(gate));
    slots.extend(op.shared.map(|_| (scores.len() as f32, shared_weight)));
    let (experts, weights): (Vec<_>, Vec<_>) = slots.into_iter().unzip();
    [experts, weights].concat()
}

/// The indices of the `count` highest numbers, best first.
pub(super) fn best(numbers: &[f32], count: usize) -> Vec<usize> {
    let mut order: Vec<_> = (0..numbers.len()).collect();
    order.sort_by(|&a, &b| numbers[b].total_cmp(&numbers[a]));
    order.truncate(count);
    order
}

pub(super) fn linear(pass: &Pass, op: &ExpertLinear) -> Vec<f32> {
    let (chosen, outputs, columns) =
        (op.chosen(), op.outputs(), op.projection.main.weight.columns());
    let choices = pass.rows(op.input).len() * chosen;
    let expert_of = |choice: usize| pass.row(op.routing, choice / chosen)[choice % chosen] as usize;
    let input_of = |&choice: &usize| {
        let start = if op.shares_input() { 0 } else { choice % chosen * columns };
        &pass.row(op.input, choice / chosen)[start..][..columns]
    };
    let mut results = vec![Vec::new(); choices];
    for expert in 0..op.experts {
        let served: Vec<_> = (0..choices).filter(|&choice| expert_of(choice) == expert).collect();
        let inputs: Vec<_> = served.iter().map(input_of).collect();
        let rows = expert * outputs..(expert + 1) * outputs;
        for (&choice, result) in served.iter().zip(project(pass, &op.projection, rows, &inputs)) {
            results[choice] = result;
        }
    }
    results.concat()
}

pub(super) fn combine(pass: &Pass, op: &Combine) -> Vec<f32> {
    let chosen = op.routing.width / 2;
    let width = op.input.width / chosen;
    let mut output = Vec::new();
    for row in pass.rows(op.input) {
        let (results, weights) = (pass.row(op.input, row), &pass.row(op.routing, row)[chosen..]);
        let gate = pass.at(op.shared_gate, row, 0).map_or(1.0, |z| Activation::Sigmoid.apply(z));
        for column in 0..width {
            let routed: f32 = (0..chosen).map(|i| weights[i] * results[i * width + column]).sum();
            let shared = gate * pass.at(op.shared, row, column).unwrap_or(0.0);
            output.push(routed + shared + pass.at(op.residual, row, column).unwrap_or(0.0));
        }
    }
    output
}
