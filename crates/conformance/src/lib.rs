//! One table of op cases, which every backend must run as the reference does. Internal to Kiln.
//!
//! Each step of a case has fresh random inputs, so an output that a kernel skips still holds
//! another step's numbers and fails. `KILN_CASES=text` runs only the cases whose names contain it.

mod cases;
mod compare;
mod rig;

pub use cases::all as cases;
pub use compare::{Arithmetic, Sensitivity};

use kiln_program::pick::Pick;
use kiln_program::reference::ReferenceDevice;
use kiln_program::{Backend, Capacity, Device, Limits, Network, ProgramId, Result, Step};
use std::cmp::Reverse;
use std::error::Error;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

/// How much work a case is, mostly for the reference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Size {
    /// Quick even under emulation.
    Small,
    /// The widths of real models, on a few rows.
    Real,
    /// Whole layers of the benchmark shapes: for a hardware GPU.
    Huge,
}

pub struct Case {
    pub name: String,
    pub size: Size,
    pub sensitivity: Sensitivity,
    build: Box<dyn Fn() -> Result<Trial> + Send + Sync>,
}

/// A network and the steps to run on it. Kept values, tokens and returned logits are compared.
pub struct Trial {
    pub network: Network,
    pub limits: Limits,
    pub capacity: Capacity,
    pub steps: Vec<(ProgramId, Step, Vec<Pick>)>,
}

impl Case {
    pub fn trial(&self) -> Result<Trial> {
        (self.build)()
    }

    /// The worst error as a share of its tolerance, or what went wrong.
    pub fn check(
        &self,
        device: &dyn Device,
        arithmetic: Arithmetic,
    ) -> Result<f32, Box<dyn Error>> {
        let trial = self.trial()?;
        let load = |device: &dyn Device| {
            device.costs(&trial.network, &trial.limits)?;
            device.load(&trial.network, &trial.limits, &trial.capacity, &|_| {})
        };
        let (mut tested, mut reference) = (load(device)?, load(&ReferenceDevice)?);
        let tolerance = arithmetic.tolerance(self.sensitivity);
        let mut worst: f32 = 0.0;
        for (index, (program, step, picks)) in trial.steps.iter().enumerate() {
            let run = |backend: &mut dyn Backend| observe(backend, &trial, *program, step, picks);
            let (found, expected) = (run(&mut *tested)?, run(&mut *reference)?);
            let rows = step.positions.len();
            let place = |what: String| format!("step {index} ({rows} rows): {what}");
            if found.tokens != expected.tokens {
                let (found, expected) = (found.tokens, expected.tokens);
                return Err(place(format!("picked {found:?}, not {expected:?}")).into());
            }
            for (value, (found, expected)) in found.values.iter().zip(&expected.values).enumerate()
            {
                let share = compare::rows(&found.0, &expected.0, expected.1, tolerance);
                worst = worst.max(share.map_err(|what| place(format!("value {value}, {what}")))?);
            }
        }
        Ok(worst)
    }
}

#[derive(Default)]
struct Observation {
    tokens: Vec<u32>,
    /// Numbers and their row width.
    values: Vec<(Vec<f32>, usize)>,
}

fn observe(
    backend: &mut dyn Backend,
    trial: &Trial,
    program: ProgramId,
    step: &Step,
    picks: &[Pick],
) -> Result<Observation> {
    let mut seen = Observation::default();
    backend.forward(program, step)?;
    if program == ProgramId::DECODER {
        backend.pick(picks)?;
        let picked = backend.wait()?;
        seen.tokens = picked.tokens.iter().map(|token| token.0).collect();
        seen.values.push((picked.logits.to_vec(), trial.network.vocabulary().max(1)));
    }
    for &value in &trial.network.program(program).kept {
        seen.values.push((backend.read(program, value)?, value.width));
    }
    Ok(seen)
}

/// Runs every case up to that size, printing a line for each, and panics if any failed.
pub fn assert_conforms(device: &dyn Device, arithmetic: Arithmetic, largest: Size) {
    /// Leaves a small machine's cores to the device, and to the other tests.
    const CORES_FOR_EACH_THREAD: usize = 4;
    let filter = std::env::var("KILN_CASES").unwrap_or_default();
    let mut chosen = cases();
    chosen.retain(|case| case.size <= largest && case.name.contains(&filter));
    assert!(!chosen.is_empty(), "no case is named like `{filter}`");
    // The longest go first, so that the threads end together.
    chosen.sort_by_key(|case| Reverse(case.size));
    let next = AtomicUsize::new(0);
    let run = || {
        let mut failures = Vec::new();
        while let Some(case) = chosen.get(next.fetch_add(1, Ordering::Relaxed)) {
            let name = &case.name;
            match case.check(device, arithmetic) {
                Ok(share) => println!("ok    {name} ({:.0}% of the tolerance)", 100.0 * share),
                Err(fault) => {
                    println!("FAIL  {name}: {fault}");
                    failures.push(format!("{name}: {fault}"));
                }
            }
        }
        failures
    };
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let failures: Vec<String> = thread::scope(|scope| {
        let threads = (0..cores.div_ceil(CORES_FOR_EACH_THREAD)).map(|_| scope.spawn(run));
        Vec::from_iter(threads).into_iter().flat_map(|thread| thread.join().unwrap()).collect()
    });
    let (failed, total, device) = (failures.len(), chosen.len(), device.description());
    assert!(failed == 0, "{failed} of {total} cases failed on {device}:\n{}", failures.join("\n"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_case_is_a_valid_program() {
        assert_conforms(&ReferenceDevice, Arithmetic::Half, Size::Small);
    }
}
