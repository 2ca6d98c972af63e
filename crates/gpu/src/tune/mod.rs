//! Finds the tile sizes that are fastest on this device, one knob at a time.

mod excerpt;
mod knobs;
mod stopwatch;
pub(crate) mod store;

pub use excerpt::excerpt;
pub use stopwatch::{Contender, Stopwatch, Work};

use crate::GpuDevice;
use crate::plan::{Job, Plan};
use crate::registry::{Registry, Tuning};
use crate::selftest;
use kiln_program::{Capacity, Error, Limits, Network, Result};
use knobs::Knob;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

/// A smaller gain may be noise.
const LEAST_GAIN: f64 = 1.01;
const ROUNDS: usize = 3;

/// What to tune for.
pub struct Order<'a> {
    pub network: &'a Network,
    /// As a server would have them. Their `step_rows` are a prefill's.
    pub limits: &'a Limits,
    pub folder: &'a Path,
    /// Candidates that would not fit in this time are left out.
    pub patience: Duration,
    pub free_bytes: u64,
}

pub struct Outcome {
    pub file: PathBuf,
    /// As JSON.
    pub table: String,
    /// For each kind of step, the seconds of the model's first layers: before and after.
    pub seconds: Vec<(&'static str, [f64; 2])>,
}

/// As JSON, for trying it on other hardware.
pub fn apple_table() -> String {
    serde_json::to_string(&Tuning::apple()).expect("a table is plain data")
}

impl GpuDevice {
    /// Starts from the built-in table. `progress` gets each knob's name, its index and their count.
    pub fn tune(
        &self,
        order: &Order,
        progress: &dyn Fn(&'static str, usize, usize),
    ) -> Result<Outcome> {
        let (network, rows) = (&excerpt(order.network), order.limits.step_rows);
        let is_metal = self.context.adapter.get_info().backend == wgpu::Backend::Metal;
        let knobs = knobs::knobs(network, &self.registry, rows, is_metal);
        let works: Vec<_> = knobs.iter().map(|knob| knob.work).collect();
        let mut stopwatch = Stopwatch::new(self, network, order.limits.kv_format, &works);
        let (needed, free) = (stopwatch.bytes()? >> 20, order.free_bytes >> 20);
        if needed > free {
            return Err(Error::Device(format!("tuning needs {needed} MiB, and has {free}")));
        }
        let (end, built_in) = (Instant::now() + order.patience, &self.registry.tuning);
        let mut best = Tuning { name: format!("{}, tuned", built_in.name), ..built_in.clone() };
        for (index, knob) in knobs.iter().enumerate() {
            progress(knob.name, index, knobs.len());
            if index > 0 && Instant::now() > end {
                tracing::warn!("the time ran out before trying \"{}\"", knob.name);
                break;
            }
            let share =
                end.saturating_duration_since(Instant::now()) / (knobs.len() - index) as u32;
            let faster = self.faster(&mut stopwatch, knob, &best, share)?;
            let passes = |table: &Tuning| self.passes(network, order.limits, table);
            best = faster.into_iter().find(passes).unwrap_or(best);
        }
        let mut both = [stopwatch.load(built_in)?, stopwatch.load(&best)?];
        let race = |(name, work)| {
            stopwatch.race(&mut both, work, ROUNDS).map(|times| (name, [times[0], times[1]]))
        };
        let seconds = knobs::summary(rows).into_iter().map(race).collect::<Result<_>>()?;
        let file = store::Key::of(&self.context).write(order.folder, &best).map_err(|error| {
            Error::Device(format!("cannot write to {}: {error}", order.folder.display()))
        })?;
        let table = serde_json::to_string(&best).expect("a table is plain data");
        Ok(Outcome { file, table, seconds })
    }

    /// The knob's candidates that beat `best`, the fastest first.
    fn faster(
        &self,
        stopwatch: &mut Stopwatch,
        knob: &Knob,
        best: &Tuning,
        patience: Duration,
    ) -> Result<Vec<Tuning>> {
        let (mut tables, mut contenders) = (vec![best.clone()], vec![stopwatch.load(best)?]);
        let start = Instant::now();
        let one_race = (ROUNDS + 1) as f64 * stopwatch.glance(&mut contenders[0], knob.work)?;
        for table in (knob.candidates)(best) {
            let racing = Duration::from_secs_f64(one_race * tables.len() as f64);
            if tables.len() > 1 && start.elapsed() + racing > patience {
                break;
            }
            if tables.contains(&table) || table.fault(self.registry.lanes).is_some() {
                continue;
            }
            match stopwatch.load(&table) {
                Ok(contender) => contenders.push(contender),
                // It is too large for this device.
                Err(Error::Unsupported(_)) => continue,
                Err(error) => return Err(error),
            }
            tables.push(table);
        }
        let times = stopwatch.race(&mut contenders, knob.work, ROUNDS)?;
        tracing::debug!("{}: {times:?}", knob.name);
        let mut faster: Vec<_> = times.iter().zip(tables).collect();
        faster.retain(|(time, _)| *time * LEAST_GAIN < times[0]);
        faster.sort_by(|a, b| a.0.total_cmp(b.0));
        Ok(faster.into_iter().map(|(_, table)| table).collect())
    }

    fn passes(&self, network: &Network, limits: &Limits, tuning: &Tuning) -> bool {
        let registry = Registry { tuning: tuning.clone(), ..self.working_registry() };
        let job = Job::new(network, limits, &registry);
        let load = |job: Job, plan, capacity: &Capacity| self.load_probe(job, plan, capacity);
        let tested =
            Plan::new(job).map_err(Into::into).and_then(|plan| selftest::run(job, &plan, &load));
        tested.inspect_err(|cause| tracing::debug!("a faster table fails: {cause:?}")).is_ok()
    }
}
