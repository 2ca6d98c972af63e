//! Which of a plan's dispatches a step needs, and with what tables. It touches no device.

use crate::plan::{Filling, Job, Launch, ProgramPlan, Resource};
use crate::tables::{Forced, StepShape};
use kiln_program::pick::{self, Pick};
use kiln_program::{
    Backend, Capacity, Error, Limits, Network, ProgramId, Result, Space, Step, Value,
};

/// A backend that runs a [`Schedule`].
pub trait Scheduled: Backend {
    fn schedule(&mut self) -> &mut Schedule;
}

pub struct Schedule {
    pub network: Network,
    limits: Limits,
    capacity: Capacity,
    pub programs: Vec<ProgramPlan>,
    /// The work of one command buffer, and so of one dispatch: macOS kills those that run too long.
    pub submit_flops: usize,
    latest: Option<(ProgramId, StepShape)>,
    /// The latest step's tables.
    pub words: Vec<u32>,
    /// The latest step's dispatches, by their index in its program.
    pub selected: Vec<(usize, Launch)>,
    filled: Vec<Filling>,
    pub forced: Option<Forced>,
}

/// Where the rows of a kept value lie.
pub struct Kept {
    pub home: Resource,
    pub floats: usize,
    value: Value,
    stride: usize,
}

impl Kept {
    /// The value's columns, out of the first `floats` of its home.
    pub fn columns(&self, home: &[f32]) -> Vec<f32> {
        let rows = home[..self.floats].chunks(self.stride);
        rows.flat_map(|row| &row[self.value.start..][..self.value.width]).copied().collect()
    }
}

impl Schedule {
    pub fn new(job: Job, programs: Vec<ProgramPlan>, capacity: &Capacity) -> Self {
        Self {
            network: job.network.clone(),
            limits: *job.limits,
            capacity: capacity.clone(),
            programs,
            submit_flops: job.registry.tuning.submit_gigaflops as usize * 1_000_000_000,
            latest: None,
            words: Vec::new(),
            selected: Vec::new(),
            filled: Vec::new(),
            forced: None,
        }
    }

    /// Validates a step, and makes it the latest. `picked` tokens are on the device.
    pub fn select(&mut self, id: ProgramId, step: &Step, picked: usize) -> Result<()> {
        step.validate(&self.network, id, &self.limits, &self.capacity, picked)?;
        let program = &self.programs[id.index()];
        let mut shape = program.tables.write(step, &mut self.words);
        shape.forced = self.forced;
        let least_slices = if self.forced.is_some_and(|forced| forced.split) { 2 } else { 1 };
        self.selected.clear();
        self.filled.clear();
        for (index, dispatch) in program.dispatches.iter().enumerate() {
            let Some(launch) = (dispatch.launcher)(&shape) else { continue };
            if let Some(filling) = dispatch.fills {
                if self.filled.contains(&filling) {
                    continue;
                }
                self.filled.retain(|other| other.0 != filling.0);
                self.filled.push(filling);
            }
            let slices = launch.flops.div_ceil(self.submit_flops.max(1)).max(least_slices);
            self.selected.extend(launch.slices(slices).map(|slice| (index, slice)));
        }
        self.latest = Some((id, shape));
        Ok(())
    }

    /// Validates the picks of the latest step. Returns its program and, unless there are none,
    /// their launch and the home of the logits.
    pub fn select_pick(&self, picks: &[Pick]) -> Result<(ProgramId, Option<(Launch, Resource)>)> {
        let latest = self.latest.as_ref().filter(|(id, _)| self.network.picks_after(*id));
        let Some((id, shape)) = latest else {
            return Err(Error::InvalidStep("no logits to pick from".into()));
        };
        let program = &self.programs[id.index()];
        let launch = program.pick.as_ref().and_then(|pick| (pick.launcher)(shape));
        let rows = launch.map_or(0, |_| shape.rows(Space::Outputs));
        pick::validate(picks, rows, self.network.vocabulary())?;
        let logits = self.network.program(*id).logits;
        Ok((*id, launch.zip(logits.map(|logits| program.home(logits)))))
    }

    /// Whether the latest step does.
    pub fn fits_one_command_buffer(&self) -> bool {
        self.selected.iter().map(|(_, launch)| launch.flops).sum::<usize>() <= self.submit_flops
    }

    pub fn kept(&self, id: ProgramId, value: Value) -> Result<Kept> {
        let keeps = |(latest, _): &&(ProgramId, StepShape)| {
            *latest == id && self.network.program(id).kept.contains(&value)
        };
        let Some((_, shape)) = self.latest.as_ref().filter(keeps) else {
            return Err(Error::InvalidStep("the latest step did not keep that value".into()));
        };
        let buffer = self.network.program(id).buffer(value);
        let (home, stride) = (self.programs[id.index()].home(value), buffer.width);
        Ok(Kept { home, floats: shape.rows(buffer.space) * stride, value, stride })
    }

    /// The variants that the latest step ran, by their index in the plan.
    pub fn latest_variants(&self) -> Vec<usize> {
        let Some((id, shape)) = &self.latest else { return Vec::new() };
        let ProgramPlan { dispatches, pick, .. } = &self.programs[id.index()];
        let ran = self.selected.iter().map(|&(index, _)| &dispatches[index]);
        let pick = pick.as_ref().filter(|_| shape.rows(Space::Outputs) > 0);
        ran.chain(pick).map(|dispatch| dispatch.variant).collect()
    }
}
