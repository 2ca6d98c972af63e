//! One table of op cases, which every backend must run as the reference does. Internal to Kiln.
//!
//! Each step of a case has fresh random inputs, so an output that a kernel skips still holds
//! another step's numbers and fails. `KILN_CASES=text` runs only the cases whose names contain it.

mod cases;
mod rig;
mod transfers;

pub use cases::all as cases;
pub use kiln_program::compare::{Arithmetic, Sensitivity};
pub use transfers::assert_transfers;

use kiln_program::compare::Observation;
use kiln_program::pick::Pick;
use kiln_program::reference::ReferenceDevice;
use kiln_program::{Capacity, Device, Limits, Network, ProgramId, Result, Step};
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
        self.check_each(&[device], arithmetic)
    }

    /// The reference is the slowest, so it runs once for all of the devices.
    fn check_each(
        &self,
        devices: &[&dyn Device],
        arithmetic: Arithmetic,
    ) -> Result<f32, Box<dyn Error>> {
        let trial = self.trial()?;
        let load = |device: &dyn Device| {
            device.costs(&trial.network, &trial.limits)?;
            device.load(&trial.network, &trial.limits, &trial.capacity, &|_| {})
        };
        let mut tested = devices.iter().map(|&device| load(device)).collect::<Result<Vec<_>>>()?;
        let mut reference = load(&ReferenceDevice)?;
        let tolerance = arithmetic.tolerance(self.sensitivity);
        let mut worst: f32 = 0.0;
        for (index, step) in trial.steps.iter().enumerate() {
            let expected = Observation::of(&mut *reference, &trial.network, step)?;
            for (device, backend) in devices.iter().zip(&mut tested) {
                let found = Observation::of(&mut **backend, &trial.network, step)?;
                let share = found.compare(&expected, tolerance).map_err(|what| {
                    let (rows, device) = (step.1.positions.len(), device.description());
                    format!("step {index} ({rows} rows) on {device}: {what}")
                });
                worst = worst.max(share?);
            }
        }
        Ok(worst)
    }
}

/// Runs every case up to that size, printing a line for each, and panics if any failed.
pub fn assert_conforms(device: &dyn Device, arithmetic: Arithmetic, largest: Size) {
    assert_each_conforms(&[device], arithmetic, largest);
}

pub fn assert_each_conforms(devices: &[&dyn Device], arithmetic: Arithmetic, largest: Size) {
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
            match case.check_each(devices, arithmetic) {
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
    let (failed, total) = (failures.len(), chosen.len());
    assert!(failed == 0, "{failed} of {total} cases failed:\n{}", failures.join("\n"));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_small_case_is_a_valid_program() {
        assert_conforms(&ReferenceDevice, Arithmetic::Half, Size::Small);
    }

    #[test]
    fn the_reference_moves_pages_and_slots() {
        assert_transfers(&ReferenceDevice, 3);
    }
}
