//! A device that runs the planner's dispatches for Apple's chips through their Metal source.

use super::clang::{Clang, Kernel};
use crate::backend::write_requests;
use crate::parallel::{self, lock};
use crate::plan::{Dispatch, Job, Launch, MOST_ARGUMENTS, Plan, Resource};
use crate::registry::Registry;
use crate::schedule::{Schedule, Scheduled};
use crate::shader::{Templates, Variant};
use kiln_program::pick::{Pick, Picked};
use kiln_program::{
    Backend, Capacity, Costs, Device, DeviceMemory, Error, Limits, LoadProgress, Network,
    ProgramId, Result, Step, TokenId, Value,
};
use std::collections::{BTreeSet, HashMap, VecDeque};
use std::sync::{Arc, Mutex};

/// After each buffer. As a float it is NaN, so a read past the end shows as a write does.
const GUARD: [u128; 256] = [u128::MAX; 256];

pub struct Emulator {
    clang: &'static Clang,
    pub templates: Templates,
    pub registry: Registry,
    compiled: Mutex<HashMap<Variant, Kernel>>,
    /// The kernels that have run.
    pub launched: Arc<Mutex<BTreeSet<&'static str>>>,
}

impl Emulator {
    pub fn new() -> Option<Self> {
        let (templates, registry) = (Templates::default(), Registry::metal());
        let (compiled, launched) = Default::default();
        Some(Self { clang: Clang::find()?, templates, registry, compiled, launched })
    }

    pub fn load_plan(&self, job: Job, plan: Plan, capacity: &Capacity) -> Result<Emulated> {
        let compile = |(): &mut (), variant: &Variant| {
            if !lock(&self.compiled).contains_key(variant) {
                let kernel = self.clang.kernel(&crate::metal::source(&self.templates, variant)?)?;
                lock(&self.compiled).insert(variant.clone(), kernel);
            }
            Ok(())
        };
        parallel::each(&plan.variants, usize::MAX, || Ok(()), compile).map_err(Error::Device)?;
        let kernels = plan.variants.iter().map(|v| (v.kernel, lock(&self.compiled)[v])).collect();
        let buffers = plan.buffers(job, capacity).into_iter().map(|(resource, bytes)| {
            (resource, [&vec![0; bytes.div_ceil(16) as usize][..], &GUARD].concat())
        });
        let mut memory =
            Memory { buffers: buffers.collect(), kernels, launched: self.launched.clone() };
        memory.write(Resource::Vectors, 0, &plan.vectors);
        let mut bytes = Vec::new();
        for (index, part) in plan.parts.iter().enumerate() {
            for rows in part.pieces(part.matrix_rows()) {
                part.read(rows.clone(), &mut bytes)?;
                for (from, to) in part.places(rows) {
                    memory.write(Resource::Weights(index), to, &bytes[from]);
                }
            }
        }
        let tally = plan.tally.expect("the plan is finished");
        memory.run(&tally, &Launch { grid: [1; 3], ..Launch::default() })?;
        assert_eq!(memory.numbers::<u32>(Resource::Tally)[0], crate::plan::TALLY_STRIDE);
        let schedule = Schedule::new(job, plan.programs, capacity);
        let (outstanding, waited) = Default::default();
        Ok(Emulated { schedule, memory, picked: 0, outstanding, waited })
    }
}

impl Device for Emulator {
    fn description(&self) -> String {
        "Metal source, emulated".into()
    }

    fn memory(&self) -> DeviceMemory {
        DeviceMemory::Shared { recommended: None }
    }

    fn costs(&self, network: &Network, limits: &Limits) -> Result<Costs> {
        let job = Job::new(network, limits, &self.registry);
        Plan::new(job).map(|plan| plan.costs(job))
    }

    fn load(
        &self,
        network: &Network,
        limits: &Limits,
        capacity: &Capacity,
        _: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>> {
        let job = Job::new(network, limits, &self.registry);
        Ok(Box::new(self.load_plan(job, Plan::new(job)?, capacity)?))
    }
}

struct Memory {
    buffers: HashMap<Resource, Vec<u128>>,
    /// For each variant of the plan.
    kernels: Vec<(&'static str, Kernel)>,
    launched: Arc<Mutex<BTreeSet<&'static str>>>,
}

impl Memory {
    fn numbers<T: bytemuck::Pod>(&self, resource: Resource) -> &[T] {
        bytemuck::cast_slice(&self.buffers[&resource])
    }

    fn write<T: bytemuck::Pod>(&mut self, resource: Resource, start: usize, numbers: &[T]) {
        let buffer: &mut [T] = bytemuck::cast_slice_mut(self.buffers.get_mut(&resource).unwrap());
        buffer[start..][..numbers.len()].copy_from_slice(numbers);
    }

    /// Binds as wgpu does: the immediates, the buffers, and their sizes.
    fn run(&mut self, dispatch: &Dispatch, launch: &Launch) -> Result<()> {
        let (name, kernel) = self.kernels[dispatch.variant];
        lock(&self.launched).insert(name);
        let mut immediates = [0; MOST_ARGUMENTS];
        dispatch.arguments_for(launch, &mut immediates);
        let (mut slots, mut sizes) = (vec![immediates.as_mut_ptr().cast()], Vec::new());
        for resource in &dispatch.resources {
            let buffer = self.buffers.get_mut(resource).unwrap();
            slots.push(buffer.as_mut_ptr().cast());
            sizes.push(16 * (buffer.len() - GUARD.len()) as u32);
        }
        slots.push(sizes.as_mut_ptr().cast());
        // SAFETY: the step was validated, as it is for a real device. A test of kernels can do no more.
        let ran = unsafe { kernel.dispatch(launch.grid.map(|groups| groups as u32), &slots) };
        let overrun = dispatch.resources.iter().find(|id| !self.buffers[id].ends_with(&GUARD));
        ran.and(overrun.map_or(Ok(()), |id| Err(format!("it wrote past the end of {id:?}"))))
            .map_err(|fault| Error::Device(format!("{}: {fault}", dispatch.label)))
    }
}

type Outcome = (Vec<TokenId>, Vec<f32>);

pub struct Emulated {
    schedule: Schedule,
    memory: Memory,
    picked: usize,
    outstanding: VecDeque<Outcome>,
    waited: Outcome,
}

impl Scheduled for Emulated {
    fn schedule(&mut self) -> &mut Schedule {
        &mut self.schedule
    }
}

impl Backend for Emulated {
    fn forward(&mut self, id: ProgramId, step: &Step) -> Result<()> {
        self.schedule.select(id, step, self.picked)?;
        let Schedule { network, programs, words, selected, .. } = &self.schedule;
        let program = &programs[id.index()];
        self.memory.write(Resource::Tables, 0, words);
        for (&value, input) in network.program(id).inputs.iter().zip(&step.inputs) {
            self.memory.write(program.home(value), 0, input);
        }
        selected
            .iter()
            .try_for_each(|(at, launch)| self.memory.run(&program.dispatches[*at], launch))
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        let (mut outcome, vocabulary) = (Outcome::default(), self.schedule.network.vocabulary());
        if let (id, Some((launch, logits))) = self.schedule.select_pick(picks)? {
            let mut requests = Vec::new();
            write_requests(picks, vocabulary, &mut requests);
            self.memory.write(Resource::Requests, 0, &requests);
            self.memory.run(self.schedule.programs[id.index()].pick.as_ref().unwrap(), &launch)?;
            let tokens = self.memory.numbers(Resource::Picked);
            let rows = self.memory.numbers::<f32>(logits).chunks(vocabulary);
            for ((pick, &token), row) in picks.iter().zip(tokens).zip(rows) {
                outcome.0.push(TokenId(token));
                outcome.1.extend(row.iter().filter(|_| pick.return_logits));
            }
        }
        self.picked = picks.len();
        self.outstanding.push_back(outcome);
        Ok(())
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        self.waited = self.outstanding.pop_front().expect("a pick is outstanding");
        Ok(Picked { tokens: &self.waited.0, logits: &self.waited.1 })
    }

    fn read(&mut self, id: ProgramId, value: Value) -> Result<Vec<f32>> {
        let kept = self.schedule.kept(id, value)?;
        Ok(kept.columns(self.memory.numbers(kept.home)))
    }
}
