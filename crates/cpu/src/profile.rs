//! Where a step's time goes, and the limits to set that against.

use crate::cache::PagedCache;
use crate::kernels::{Kernels, peak};
use crate::memory::Region;
use crate::ops::Pass;
use crate::threads::Threads;
use kiln_program::op::{Attention, ExpertLinear, Op};
use kiln_program::{Matrix, Network, Node, OpProfile, PAGE_TOKENS, Peak, Result, StateId, Value};
use std::collections::{BTreeMap, HashSet};
use std::hint::black_box;
use std::time::Instant;

#[derive(Default)]
pub struct Profile {
    totals: BTreeMap<String, OpProfile>,
}

/// The least that an op has to do, beside reading its inputs and writing its output.
#[derive(Default)]
struct Work {
    bytes: usize,
    flops: usize,
}

impl Profile {
    pub fn record_op(
        &mut self,
        pass: &Pass,
        node: &Node,
        (network, caches): (&Network, &[PagedCache]),
        started: Instant,
    ) {
        let seconds = started.elapsed().as_secs_f64();
        let rows = |value: Value| pass.step.rows(pass.program.buffer(value).space);
        let (matrices, outputs) = (node.op.matrices(), node.output.map_or(0, rows));
        let bytes = matrices.iter().map(|matrix| matrix.bytes() as usize).sum();
        let weights: usize = matrices.iter().map(|matrix| matrix.rows() * matrix.columns()).sum();
        let state_work = |state: StateId, flops_for_each: usize| {
            let floats = network.states[state.index()].floats();
            let bytes = pass.step.sequences.len() * floats * size_of::<f32>();
            Work { bytes, flops: outputs * floats * flops_for_each }
        };
        let mut work = match &node.op {
            Op::Linear(_) | Op::HeadLinear(_) => Work { bytes, flops: 2 * outputs * weights },
            Op::ExpertLinear(op) => Work {
                bytes: bytes / op.experts * experts_in_use(pass, op),
                flops: 2 * outputs * op.chosen() * (weights / op.experts),
            },
            Op::Attention(op) => attention_work(pass, op, &caches[op.cache.index()]),
            Op::CausalConvolution(op) => state_work(op.state, 2),
            Op::GatedDelta(op) => state_work(op.state, 7),
            Op::SelectiveScan(op) => state_work(op.state, 5),
            Op::IndexScores(op) => {
                let groups = pass.step.sequences.iter().map(|it| it.rows.len() * it.length());
                let groups = groups.sum::<usize>() / op.group;
                Work { bytes: 2 * groups * op.key.width, flops: 2 * groups * op.query.width }
            }
            _ => Work::default(),
        };
        let values = node.op.inputs().into_iter().chain(node.output);
        work.bytes +=
            values.map(|value| rows(value) * value.width * size_of::<f32>()).sum::<usize>();
        let shape = |matrix: &&Matrix| {
            let gated = if matrices.len() > 1 { "2x" } else { "" };
            format!(" {gated}{}x{} {}", matrix.rows(), matrix.columns(), matrix.format())
        };
        let name = node.op.name().to_owned() + &matrices.first().map(shape).unwrap_or_default();
        self.add(name, seconds, work);
    }

    pub fn record_pick(&mut self, logits: &[f32], started: Instant) {
        let work = Work { bytes: size_of_val(logits), flops: 0 };
        self.add("Pick".into(), started.elapsed().as_secs_f64(), work);
    }

    fn add(&mut self, name: String, seconds: f64, work: Work) {
        let total = self.totals.entry(name).or_default();
        total.calls += 1;
        total.seconds += seconds;
        total.bytes += work.bytes as u64;
        total.flops += work.flops as u64;
    }

    pub fn finish(self) -> Vec<OpProfile> {
        self.totals.into_iter().map(|(name, total)| OpProfile { name, ..total }).collect()
    }
}

fn experts_in_use(pass: &Pass, op: &ExpertLinear) -> usize {
    let routing = pass.rows(op.routing);
    let choices = (0..routing.count).flat_map(|row| &routing.row(row)[..op.chosen()]);
    choices.map(|&expert| expert as usize).collect::<HashSet<_>>().len()
}

fn attention_work(pass: &Pass, op: &Attention, cache: &PagedCache) -> Work {
    let (layout, mut work) = (&cache.layout, Work::default());
    let heads = op.query.width / layout.shape.key_width;
    for sequence in &pass.step.sequences {
        let visible = |row| sequence.visible(row, layout.pool, op.visibility);
        let tokens = visible(sequence.rows.end - 1).end - visible(sequence.rows.start).start;
        let most = op.selection.map_or(usize::MAX, |selection| selection.most_tokens());
        let pairs: usize = sequence.rows.clone().map(|row| visible(row).len().min(most)).sum();
        work.bytes += tokens.min(pairs) * layout.page_bytes() / PAGE_TOKENS;
        work.flops += 2 * pairs * heads * (layout.shape.key_width + layout.shape.value_width());
    }
    work
}

/// The best of a few tries at reading memory, and at f32 multiply-adds. Int8 kernels can do better
/// than the latter.
pub fn measure_peak(kernels: &dyn Kernels, threads: usize) -> Result<Peak> {
    /// Far more than any cache holds.
    const BYTES: usize = 512 << 20;
    const ITEMS: usize = 512;
    const ROUNDS: usize = 20_000;
    let (mut threads, mut memory) = (Threads::new(threads, 0)?, Region::<f32>::new(BYTES / 4)?);
    // Untouched pages would all be the same page of zeros.
    threads.for_rows(&mut memory, BYTES / 4 / ITEMS, &|_, part, _| part.fill(1.0));
    let bytes: &[u8] = bytemuck::cast_slice(&memory);
    let mut best_rate = |job: &(dyn Fn(usize) -> f32 + Sync)| {
        let rate = |_| {
            let started = Instant::now();
            threads.run(ITEMS, &|item, _| _ = black_box(job(item)));
            started.elapsed().as_secs_f64().recip()
        };
        (0..8).map(rate).fold(0.0, f64::max)
    };
    let passes =
        best_rate(&|item| kernels.stream(&bytes[item * (BYTES / ITEMS)..][..BYTES / ITEMS]));
    let churns = best_rate(&|_| kernels.churn(ROUNDS));
    Ok(Peak {
        bytes_per_second: passes * BYTES as f64,
        flops_per_second: churns * (ITEMS * ROUNDS * peak::ROUND_FLOPS) as f64,
    })
}
