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
use crate::registry::{Optional, PART_BYTES, Registry};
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
    let passed = Mutex::new(Vec::new());
    let check = |(): &mut (), probe: &Probe| {
        let result = check(job, probe, load)?;
        lock(&passed).push(result);
        Ok::<_, Failure>(())
    };
    parallel::each(&probes(job, plan)?, MOST_THREADS, || Ok(()), check)?;
    let mut passed = lock(&passed).clone();
    passed.sort_by_key(|passed| passed.op);
    Ok(passed)
}

fn probes(job: Job, plan: &Plan) -> Result<Vec<Probe>, Error> {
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
    Ok(probes)
}

fn check(real: Job, probe: &Probe, load: Loader) -> Result<Passed, Failure> {
    let Script { limits, capacity, steps } = &Script::new(probe, real);
    let Probe { name: op, network, .. } = probe;
    let mut reference = ReferenceDevice.load(network, limits, capacity, &|_| {})?;
    let expected = steps.iter().map(|step| Observation::of(&mut *reference, network, step));
    let expected = expected.collect::<Result<Vec<_>, _>>()?;

    let mut passed = Passed { op, launched: HashSet::new(), share: 0.0 };
    for (forced, registry) in &ways(probe, real.registry) {
        let job = probe.job(limits, registry);
        let plan = Plan::new(job)?;
        let variants = plan.variants.clone();
        // Loaded afresh, so that what one way wrote cannot stand in for what the next leaves out.
        let mut tested = load(job, plan, capacity)?;
        tested.schedule().forced = Some(*forced);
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

/// The choices that a larger step or matrix would make, each with its registry.
fn ways(probe: &Probe, real: &Registry) -> Vec<(Forced, Registry)> {
    let mut whole = Registry { part_bytes: PART_BYTES, ..real.clone() };
    whole.disabled.extend(probe.stores_apart.then_some(Optional::FusedStore));
    let way = |split, by_row| (Forced { split, by_row }, whole.clone());
    let mut ways = vec![way(false, false)];
    if !probe.network.caches.is_empty() {
        ways.extend([way(true, false), way(false, true), way(true, true)]);
    } else if probe.pretended_rows.is_some() {
        ways.push(way(true, false));
    }
    if probe.in_parts {
        let bytes: u64 = probe.network.matrices().iter().map(|matrix| matrix.bytes()).sum();
        ways.push((ways[0].0, Registry { part_bytes: bytes * 3 / 4, ..whole }));
    }
    ways
}

/// The variants that [`run`] would launch, found with no device.
#[cfg(test)]
pub fn launched(real: Job, plan: &Plan) -> Result<HashSet<Variant>, Error> {
    let mut launched = HashSet::new();
    for probe in probes(real, plan)? {
        let Script { limits, capacity, steps } = &Script::new(&probe, real);
        for (forced, registry) in &ways(&probe, real.registry) {
            let job = probe.job(limits, registry);
            let Plan { programs, variants, .. } = Plan::new(job)?;
            let mut schedule = crate::schedule::Schedule::new(job, programs, capacity);
            schedule.forced = Some(*forced);
            for (id, step, _) in steps {
                schedule.select(*id, step, limits.output_rows)?;
                launched
                    .extend(schedule.latest_variants().into_iter().map(|i| variants[i].clone()));
            }
        }
    }
    Ok(launched)
}
