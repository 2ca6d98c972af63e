//! Checks a plan's kernels against the reference backend, on small inputs, before any request.

mod probe;
mod steps;

use crate::backend::Gpu;
use crate::context::Context;
use crate::parallel::{self, lock};
use crate::pipelines::{Fault, Pipelines};
use crate::plan::{Job, Plan};
use crate::schedule::Scheduled;
use crate::shader::Variant;
use crate::tables::Forced;
use kiln_program::pick::Pick;
use kiln_program::reference::ReferenceDevice;
use kiln_program::{Backend, Device, Error, KvFormat, Network, ProgramId, Space, Step};
use probe::Probe;
use std::collections::HashSet;
use std::sync::Mutex;
use steps::Script;

/// The most relative error. Rounding to f16 gives a tenth of a percent, a compressed cache up to a
/// few, and a wrong kernel tens.
const TOLERANCE: f32 = 0.05;
const MOST_THREADS: usize = 4;

/// A check that passed.
#[derive(Clone, Debug)]
pub struct Passed {
    pub op: &'static str,
    pub kernels: Vec<&'static str>,
    pub error: f32,
}

pub enum Failure {
    Kernels(Fault),
    /// Nothing that other kernels would cure.
    Other(Error),
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Self::Kernels(fault)
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Other(error)
    }
}

/// Checks each set of variants that some op of the plan uses, once.
pub fn run(
    context: &Context,
    pipelines: &Pipelines,
    job: Job,
    plan: &Plan,
) -> Result<Vec<Passed>, Failure> {
    let (mut seen, mut probes) = (HashSet::new(), Vec::new());
    for (program, planned) in job.network.programs.iter().zip(&plan.programs) {
        for (index, node) in program.nodes.iter().enumerate() {
            let variants = &planned.node_variants[index];
            if !variants.is_empty() && seen.insert(variants) {
                let fused = planned.fused[index].map(|fused| &program.nodes[fused].op);
                let space = node.output.map_or(Space::Step, |value| program.buffer(value).space);
                let probe = Probe::of(job.network, job.limits, program, &node.op, fused)?;
                probes.push((probe, program.max_rows(space, job.limits).max(1)));
            }
        }
    }
    if plan.pick.is_some() {
        probes.push((Probe::of_pick()?, usize::MAX));
    }
    let passed = Mutex::new(Vec::new());
    let check = |(): &mut (), (probe, most_rows): &(Probe, usize)| {
        let result = check(context, pipelines, job, probe, *most_rows)?;
        lock(&passed).push(result);
        Ok::<_, Failure>(())
    };
    parallel::each(&probes, MOST_THREADS, || Ok(()), check)?;
    let mut passed = lock(&passed).clone();
    passed.sort_by_key(|passed| passed.op);
    Ok(passed)
}

fn check(
    context: &Context,
    pipelines: &Pipelines,
    real: Job,
    probe: &Probe,
    most_rows: usize,
) -> Result<Passed, Failure> {
    let script = Script::new(probe, &real.registry.tuning, real.limits, most_rows);
    let Script { limits, capacity, .. } = &script;
    let Probe { network, pretended_rows, .. } = probe;
    let job = Job { network, limits, pretended_rows: *pretended_rows, ..real };
    let plan = Plan::new(job)?;
    let variants = plan.variants.clone();
    let compiled = pipelines.get(&variants, &|_| {})?;
    let mut gpu = Gpu::load(context, job, plan, &compiled, capacity, &|_| {})?;
    let mut reference = ReferenceDevice.load(network, limits, capacity, &|_| {})?;

    let steps = script.steps(probe);
    // A cache code that falls the other way at a border can move a single row by far more.
    let each_row = limits.kv_format == KvFormat::F16 || network.caches.is_empty();
    let mut worst: f32 = 0.0;
    let attention_kinds = if network.caches.is_empty() { &[false][..] } else { &[false, true] };
    let ways = |&by_row| [false, true].map(|split| Forced { split, by_row });
    for forced in attention_kinds.iter().flat_map(ways) {
        gpu.schedule().forced = Some(forced);
        for (step, picks) in &steps {
            let expected = observe(&mut *reference, network, step, picks)?;
            let error = observe(&mut gpu, network, step, picks)?.error(&expected, each_row);
            if error.is_nan() || error > TOLERANCE {
                let (rows, op) = (step.positions.len(), probe.name);
                let cause = format!("is wrong by {:.0}% for {rows} rows of {op}", 100.0 * error);
                let ran: Vec<&Variant> =
                    gpu.schedule().latest_variants().iter().map(|&i| &variants[i]).collect();
                return Err(Fault::of(ran.into_iter(), cause).into());
            }
            worst = worst.max(error);
        }
    }
    let mut kernels: Vec<_> = variants.iter().map(|variant| variant.kernel).collect();
    kernels.sort_unstable();
    kernels.dedup();
    Ok(Passed { op: probe.name, kernels, error: worst })
}

struct Observed {
    tokens: Vec<kiln_program::TokenId>,
    numbers: Vec<f32>,
    width: usize,
}

fn observe(
    backend: &mut dyn Backend,
    network: &Network,
    step: &Step,
    picks: &[Pick],
) -> Result<Observed, Error> {
    backend.forward(ProgramId::DECODER, step)?;
    backend.pick(picks)?;
    let tokens = backend.wait()?.tokens.to_vec();
    let kept = network.program(ProgramId::DECODER).kept.first().copied();
    let numbers = kept.map(|value| backend.read(ProgramId::DECODER, value)).transpose()?;
    Ok(Observed {
        tokens,
        numbers: numbers.unwrap_or_default(),
        width: kept.map_or(1, |v| v.width),
    })
}

impl Observed {
    /// The relative error of the worst row, or of all together; not a number if any result is not.
    fn error(&self, expected: &Self, each_row: bool) -> f32 {
        if self.tokens != expected.tokens {
            return 1.0;
        }
        let width = if each_row { self.width } else { self.numbers.len().max(1) };
        let rows = self.numbers.chunks(width).zip(expected.numbers.chunks(width));
        let errors = rows.map(|(found, expected)| {
            let wrong: f32 = found.iter().zip(expected).map(|(a, b)| (a - b) * (a - b)).sum();
            let size: f32 = expected.iter().map(|x| x * x).sum();
            (wrong / size.max(1e-12)).sqrt()
        });
        errors.fold(0.0, |worst, error| if error.is_nan() || error > worst { error } else { worst })
    }
}
