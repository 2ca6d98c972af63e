//! Checks a plan's kernels against the reference backend, on small inputs, before any request.
//!
//! Each op with kernels of its own becomes a `probe`, a tiny network that needs the same variants.
//! Its `steps` and their `inputs` are chosen to reach every branch, and more than one tile.

mod copier;
mod inputs;
mod probe;
mod steps;

use crate::parallel::{self, lock};
use crate::pipelines::Fault;
use crate::plan::{Job, Plan};
use crate::registry::{PART_BYTES, Registry};
use crate::schedule::Scheduled;
use crate::shader::Variant;
use crate::tables::Forced;
use kiln_program::compare::Observation;
use kiln_program::reference::ReferenceDevice;
use kiln_program::{Capacity, Device, Error};
use probe::Probe;
use std::collections::HashSet;
use std::sync::Mutex;
use steps::Script;

const MOST_THREADS: usize = 4;

/// A check that passed.
#[derive(Clone, Debug)]
pub struct Passed {
    pub op: &'static str,
    pub launched: HashSet<Variant>,
    /// Its worst error, as a share of the tolerance.
    pub share: f32,
}

#[derive(Debug)]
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

pub type Loaded = Result<Box<dyn Scheduled>, Failure>;
/// Puts a probe on the device under test.
pub type Loader<'a> = &'a (dyn Fn(Job, Plan, &Capacity) -> Loaded + Sync);

/// Checks each set of variants that some op of the plan uses, once.
pub fn run(job: Job, plan: &Plan, load: Loader) -> Result<Vec<Passed>, Failure> {
    let (mut seen, mut probes) = (HashSet::new(), Vec::new());
    for (program, planned) in job.network.programs.iter().zip(&plan.programs) {
        for (index, node) in program.nodes.iter().enumerate() {
            let variants = &planned.node_variants[index];
            if !variants.is_empty() && seen.insert(variants) {
                let fused = planned.fused[index].map(|fused| &program.nodes[fused].op);
                probes.extend(Probe::all_of(job, program, node, fused)?);
            }
        }
    }
    if plan.programs[0].pick.is_some() {
        probes.push(Probe::of_pick(job)?);
    }
    let passed = Mutex::new(Vec::new());
    let check = |(): &mut (), probe: &Probe| {
        let result = check(job, probe, load)?;
        lock(&passed).push(result);
        Ok::<_, Failure>(())
    };
    parallel::each(&probes, MOST_THREADS, || Ok(()), check)?;
    let mut passed = lock(&passed).clone();
    passed.sort_by_key(|passed| passed.op);
    Ok(passed)
}

fn check(real: Job, probe: &Probe, load: Loader) -> Result<Passed, Failure> {
    let Script { limits, capacity, steps } = &Script::new(probe, real);
    let Probe { name: op, network, pretended_rows, .. } = probe;
    let mut reference = ReferenceDevice.load(network, limits, capacity, &|_| {})?;
    let expected = steps.iter().map(|step| Observation::of(&mut *reference, network, step));
    let expected = expected.collect::<Result<Vec<_>, _>>()?;

    let mut passed = Passed { op, launched: HashSet::new(), share: 0.0 };
    for (forced, part_bytes) in ways(probe) {
        let registry = &Registry { part_bytes, ..real.registry.clone() };
        let job = Job { network, limits, registry, pretended_rows: *pretended_rows, probes: true };
        let plan = Plan::new(job)?;
        let variants = plan.variants.clone();
        // Loaded afresh, so that what one way wrote cannot stand in for what the next leaves out.
        let mut tested = load(job, plan, capacity)?;
        tested.schedule().forced = Some(forced);
        for (step, expected) in steps.iter().zip(&expected) {
            let found = Observation::of(&mut *tested, network, step)?;
            let latest = tested.schedule().latest_variants();
            let ran = latest.iter().map(|&index| &variants[index]);
            let share = found.compare(expected, probe.tolerance).map_err(|what| {
                let rows = step.1.positions.len();
                Fault::of(ran.clone(), format!("is wrong for {rows} rows of {op} ({what})"))
            })?;
            passed.share = passed.share.max(share);
            passed.launched.extend(ran.cloned());
        }
    }
    Ok(passed)
}

/// The choices that a larger step or matrix would make, each with the most bytes of a binding.
fn ways(probe: &Probe) -> Vec<(Forced, u64)> {
    let way = |split, by_row| (Forced { split, by_row }, PART_BYTES);
    let mut ways = vec![way(false, false)];
    if !probe.network.caches.is_empty() {
        ways.extend([way(true, false), way(false, true), way(true, true)]);
    } else if probe.pretended_rows.is_some() {
        ways.push(way(true, false));
    }
    if probe.in_parts {
        let bytes: u64 = probe.network.matrices().iter().map(|matrix| matrix.bytes()).sum();
        ways.push((ways[0].0, bytes * 3 / 4));
    }
    ways
}
