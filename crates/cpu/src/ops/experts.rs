//! Choosing experts, and joining their results. [`super::projection`] runs them.

use super::{Pass, add, scale};
use crate::kernels::Kernels;
use crate::memory::{carve, carved};
use crate::simd::LANES;
use crate::threads::Threads;
use kiln_program::Activation;
use kiln_program::op::{Combine, ExpertGroups, Route, Scoring};

/// Scores in whole vectors, merits, and the ranks of groups.
fn scratch_parts(op: &Route) -> [usize; 3] {
    let experts = op.logits.width;
    [experts.next_multiple_of(LANES), experts, op.groups.map_or(0, |groups| groups.count)]
}

pub fn route_scratch(op: &Route) -> usize {
    carved(&scratch_parts(op))
}

pub fn route(pass: &Pass, op: &Route, threads: &mut Threads, out: &mut [f32]) {
    let (kernels, logits) = (pass.kernels, pass.rows(op.logits));
    let gate = pass.optional(op.shared_gate());
    threads.for_rows(out, 2 * op.slots(), &|row, out, scratch| {
        let [scores, merits, ranks] = carve(scratch, scratch_parts(op));
        scores[..logits.width].copy_from_slice(logits.row(row));
        match op.scoring {
            Scoring::Softmax => {
                let (_, sum) = kernels.exponentiate(scores, 0..logits.width);
                scale(scores, sum.recip());
            }
            Scoring::Sigmoid => kernels.activate(Activation::Sigmoid, scores),
        }
        merits.copy_from_slice(&scores[..logits.width]);
        if let Some(bias) = &op.selection_bias {
            add(kernels, merits, bias);
        }
        if let Some(groups) = op.groups {
            drop_groups(kernels, groups, merits, ranks);
        }

        let (experts, weights) = out.split_at_mut(op.slots());
        if op.shared.is_some() {
            experts[op.chosen] = logits.width as f32;
            weights[op.chosen] =
                gate.map_or(1.0, |gate| Activation::Sigmoid.apply(gate.row(row)[0]));
        }
        let (experts, weights) = (&mut experts[..op.chosen], &mut weights[..op.chosen]);
        for (expert, weight) in experts.iter_mut().zip(&mut *weights) {
            let best = take_best(kernels, merits);
            (*expert, *weight) = (best as f32, scores[best]);
        }
        let total = if op.normalize { weights.iter().sum::<f32>() + 1e-20 } else { 1.0 };
        for (weight, &expert) in weights.iter_mut().zip(&*experts) {
            let own = op.expert_scales.as_ref().map_or(1.0, |scales| scales[expert as usize]);
            *weight *= op.scale / total * own;
        }
    });
}

/// Returns the first of the highest numbers, and rules it out for the next time.
fn take_best(kernels: &dyn Kernels, numbers: &mut [f32]) -> usize {
    let best = kernels.most_likely(numbers).index();
    numbers[best] = f32::NEG_INFINITY;
    best
}

/// Rules out the experts of all but the best groups.
fn drop_groups(kernels: &dyn Kernels, groups: ExpertGroups, merits: &mut [f32], ranks: &mut [f32]) {
    let size = merits.len() / groups.count;
    for (rank, group) in ranks.iter_mut().zip(merits.chunks(size)) {
        let keep_two = |[best, second]: [f32; 2], &x: &f32| [best.max(x), second.max(best.min(x))];
        *rank = group.iter().fold([f32::MIN; 2], keep_two)[..groups.ranked_by].iter().sum();
    }
    for _ in 0..groups.kept {
        take_best(kernels, ranks);
    }
    for (&rank, group) in ranks.iter().zip(merits.chunks_mut(size)) {
        if rank != f32::NEG_INFINITY {
            group.fill(f32::MIN);
        }
    }
}

pub fn combine(pass: &Pass, op: &Combine, threads: &mut Threads, out: &mut [f32]) {
    let (kernels, input, routing) = (pass.kernels, pass.rows(op.input), pass.rows(op.routing));
    let (shared, gate) = (pass.optional(op.shared), pass.optional(op.shared_gate));
    let (residual, chosen) = (pass.optional(op.residual), routing.width / 2);
    threads.for_rows(out, input.width / chosen, &|row, out, _| {
        out.fill(0.0);
        for (result, &weight) in input.row(row).chunks(out.len()).zip(&routing.row(row)[chosen..]) {
            kernels.blend(out, 1.0, result, weight);
        }
        if let Some(shared) = shared {
            let weight = gate.map_or(1.0, |gate| Activation::Sigmoid.apply(gate.row(row)[0]));
            kernels.blend(out, 1.0, shared.row(row), weight);
        }
        if let Some(residual) = residual {
            add(kernels, out, residual.row(row));
        }
    });
}
