//! Finds the ops that a later kernel can do on its way, which saves their dispatch.

use super::Job;
use crate::registry::Optional;
use crate::weights::RUN;
use kiln_program::op::{Norm, NormKind, Op};
use kiln_program::{Activation, Pool, Program, State, Value};

pub struct Fusions {
    /// For each node, the node that it does the work of too.
    pub fused: Vec<Option<usize>>,
    /// For each node, whether others plan its work.
    pub absorbed: Vec<bool>,
}

impl Fusions {
    pub fn find(job: Job, program: &Program) -> Self {
        let nodes = &program.nodes;
        let mut readers = vec![Vec::new(); program.buffers.len()];
        for (index, node) in nodes.iter().enumerate() {
            node.op.inputs().iter().for_each(|input| readers[input.buffer.index()].push(index));
        }
        let mut fusions =
            Self { fused: vec![None; nodes.len()], absorbed: vec![false; nodes.len()] };
        for (index, node) in nodes.iter().enumerate() {
            let next = nodes.get(index + 1).map(|node| &node.op);
            let is_seen = |output: Value| {
                program.kept.iter().chain(&program.logits).any(|seen| seen.buffer == output.buffer)
            };
            let only_next_reads =
                |output: Value| !is_seen(output) && readers[output.buffer.index()] == [index + 1];
            let takers = match (&node.op, node.output, next) {
                (Op::Norm(norm), Some(output), _) if job.registry.allows(Optional::FusedNorm) => {
                    let readers = &readers[output.buffer.index()];
                    let fits = is_plain(norm)
                        && !is_seen(output)
                        && readers.iter().all(|&reader| only_projects(&nodes[reader].op, output));
                    if fits { readers.clone() } else { Vec::new() }
                }
                (Op::StoreKv(store), _, Some(Op::Attention(attention))) => {
                    let pool = job.network.pool(job.network.cache(store.cache).pool);
                    let fits = job.registry.allows(Optional::FusedStore)
                        && store.cache == attention.cache
                        && attention.selection.is_none()
                        && matches!(pool, Pool::Full | Pool::Window(_));
                    Vec::from_iter(fits.then_some(index + 1))
                }
                (Op::ExpertLinear(op), Some(output), Some(Op::Combine(sum))) => {
                    let fits = job.registry.allows(Optional::FusedCombine)
                        && only_next_reads(output)
                        && (sum.input, sum.routing) == (output, op.routing)
                        && !op.shares_input()
                        && op.projection.gate.is_none()
                        && op.projection.activation == Activation::Identity
                        && op.projection.main.weight.columns().is_multiple_of(RUN);
                    Vec::from_iter(fits.then_some(index + 1))
                }
                (Op::GatedDelta(op), Some(output), Some(Op::Norm(norm))) => {
                    let state = job.network.states[op.state.index()];
                    let fits = job.registry.allows(Optional::FusedDelta)
                        && only_next_reads(output)
                        && matches!(state, State::Delta { value_width, .. } if value_width == norm.group)
                        && job.registry.whole_head_delta(norm.group).is_some()
                        && (norm.input, norm.kind, norm.scale) == (output, NormKind::Rms, 1.0)
                        && norm.gate.is_some()
                        && norm.weight_step() == 0
                        && norm.bias.is_none()
                        && norm.residual.is_none();
                    Vec::from_iter(fits.then_some(index + 1))
                }
                _ => Vec::new(),
            };
            fusions.absorbed[index] = !takers.is_empty();
            takers.into_iter().for_each(|taker| fusions.fused[taker] = Some(index));
        }
        fusions
    }
}

fn is_plain(norm: &Norm) -> bool {
    (norm.kind, norm.group) == (NormKind::Rms, norm.input.width)
        && norm.bias.is_none()
        && norm.gate.or(norm.residual).is_none()
}

/// Whether the op reads `value`'s buffer only as the whole input of its matrices.
fn only_projects(op: &Op, value: Value) -> bool {
    let (input, other) = match op {
        Op::Linear(op) => (op.input, op.residual),
        Op::ExpertLinear(op) if op.shares_input() => (op.input, Some(op.routing)),
        _ => return false,
    };
    input == value && other.is_none_or(|other| other.buffer != value.buffer)
}
