//! A tiny network that stands for one op of a model, and how closely it must match the reference.

use super::copier::Copier;
use super::inputs::Draw;
use crate::plan::Job;
use crate::registry::Registry;
use kiln_program::compare::{Arithmetic, Sensitivity, Tolerance};
use kiln_program::op::Op;
use kiln_program::{KvFormat, Limits, Network, NetworkBuilder, Node, Program, Result, Space};

/// The errors of fewer numbers vary too much to be judged alone.
pub const NARROWEST_ROW: usize = 64;

pub struct Probe {
    pub name: &'static str,
    pub network: Network,
    /// For each input.
    pub draws: Vec<Draw>,
    pub tolerance: Tolerance,
    /// No step has more than the model's can, so that no further kernel is compiled.
    pub most_rows: usize,
    /// The rows of the matrix that it stands for.
    pub pretended_rows: Option<usize>,
    /// Whether that matrix is too large for one binding.
    pub in_parts: bool,
    /// Whether it attends to a cache that another layer wrote, which takes other variants.
    pub stores_apart: bool,
    /// A context through which every thread of the attention kernels goes more than once.
    pub depth: usize,
}

impl Probe {
    /// `fused` is an op whose work the node's kernels do too.
    pub fn all_of(
        job: Job,
        program: &Program,
        node: &Node,
        fused: Option<&Op>,
    ) -> Result<Vec<Self>> {
        let space = node.output.map_or(Space::Step, |value| program.buffer(value).space);
        // A sum or a norm only finishes the work of an op that is fused into it.
        let main = fused.filter(|_| matches!(node.op, Op::Combine(_) | Op::Norm(_)));
        let main = main.unwrap_or(&node.op);
        let bytes: u64 = main.matrices().iter().map(|matrix| matrix.bytes()).sum();
        let probe = |few_experts| {
            let mut built = NetworkBuilder::default();
            let mut copier = Copier::new(built.decoder(), job, program, few_experts);
            let output = copier.copy(&node.op, fused)?;
            // Among the indices, the weights would be lost.
            let parts = if matches!(node.op, Op::Route(_)) { 2 } else { 1 };
            let width = output.width / parts;
            (0..parts).for_each(|part| copier.to.keep(output.columns(part * width, width)));
            let Copier { draws, pretended_rows, depth, .. } = copier;
            let network = built.finish();
            Ok(Self {
                name: main.name(),
                tolerance: tolerance(main, &network, job.limits.kv_format),
                most_rows: program.max_rows(space, job.limits).max(1),
                in_parts: bytes > job.registry.part_bytes.min(job.registry.binding_bytes),
                stores_apart: matches!(node.op, Op::Attention(_)) && fused.is_none(),
                network,
                draws,
                pretended_rows,
                depth,
            })
        };
        // All experts at more than a tile each would take the reference too long.
        let few_too = matches!(main, Op::ExpertLinear(_)).then_some(true);
        [false].into_iter().chain(few_too).map(probe).collect()
    }

    pub fn job<'a>(&'a self, limits: &'a Limits, registry: &'a Registry) -> Job<'a> {
        let Self { network, pretended_rows, .. } = self;
        Job { network, limits, registry, pretended_rows: *pretended_rows, probes: true }
    }

    pub fn of_pick(job: Job) -> Result<Self> {
        let threads = job.registry.tuning.wide_threads;
        let mut built = NetworkBuilder::default();
        let mut decoder = built.decoder();
        // More than the threads take in one turn, and than their list holds.
        let logits = decoder.input(Space::Outputs, 8 * threads + 803);
        decoder.set_logits(logits)?;
        Ok(Self {
            name: "Pick",
            network: built.finish(),
            draws: vec![Draw::centred(3.0)],
            tolerance: Arithmetic::Half.tolerance(Sensitivity::Exact),
            most_rows: usize::MAX,
            pretended_rows: None,
            in_parts: false,
            stores_apart: false,
            depth: 0,
        })
    }
}

fn tolerance(op: &Op, probe: &Network, kv_format: KvFormat) -> Tolerance {
    let codec = probe.caches.first().map(|cache| kv_format.codec(cache, probe.pool(cache.pool)));
    let (sensitivity, narrowest_row) = match (op, codec) {
        // A code that falls the other way at a border can move a single row by far more.
        (_, Some(Some(_))) => (Sensitivity::CompressedCache, usize::MAX),
        // A row may have a single score, and that near zero.
        (Op::IndexScores(_), _) => (Sensitivity::HalfCache, usize::MAX),
        (_, Some(None)) => (Sensitivity::HalfCache, NARROWEST_ROW),
        (Op::Linear(_) | Op::ExpertLinear(_) | Op::HeadLinear(_) | Op::GatedDelta(_), _) => {
            (Sensitivity::FloatWeights, NARROWEST_ROW)
        }
        _ => (Sensitivity::Exact, NARROWEST_ROW),
    };
    Tolerance { narrowest_row, ..Arithmetic::Half.tolerance(sensitivity) }
}
