//! A loaded network. Every buffer and bind group is made here, so that a step only encodes.

mod ahead;
mod encode;
mod picks;
mod profile;
mod residency;
mod tally;
mod transfer;

#[cfg(test)]
pub use picks::write_requests;

use crate::context::Context;
use crate::pipelines::Pipeline;
use crate::plan::{Dispatch, Job, Launch, Plan, Resource, STEPS_IN_FLIGHT, TALLY_BYTES};
use crate::schedule::{Schedule, Scheduled};
use crate::staging::{Readback, UploadRing};
use crate::weights;
use ahead::Ahead;
use encode::Bound;
use kiln_program::pick::{Pick, Picked};
use kiln_program::transfer::Transfers;
use kiln_program::{
    Backend, Capacity, Error, LoadProgress, OpProfile, ProgramId, Result, Step, Value,
};
use picks::{PickBuffers, Picks};
use profile::Profiler;
use residency::Residency;
use std::collections::HashMap;
use std::time::Instant;
use tally::Tally;
use transfer::Units;

/// An idle device gets a short first command buffer, so that it starts while the rest is encoded.
const FIRST_DISPATCHES: usize = 12;

pub struct Gpu {
    context: Context,
    schedule: Schedule,
    buffers: HashMap<Resource, wgpu::Buffer>,
    /// For each dispatch of each program.
    bound: Vec<Vec<Bound>>,
    /// For each program.
    bound_picks: Vec<Option<Bound>>,
    tally: Tally,
    residency: Residency,
    steps: UploadRing,
    inputs: UploadRing,
    kept: Readback,
    picks: Picks,
    ahead: Ahead<wgpu::CommandBuffer>,
    units: Units,
    /// Present while a profile is taken.
    profiler: Option<Profiler>,
}

impl Gpu {
    /// `pipelines` are those of the plan's variants.
    pub fn load(
        context: &Context,
        job: Job,
        plan: Plan,
        pipelines: &[Pipeline],
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self> {
        Self::load_beside(None, context, job, plan, pipelines, capacity, progress)
    }

    /// Shares the weights, caches and states of `other`, which has the same network and capacity.
    pub fn load_beside(
        other: Option<&Self>,
        context: &Context,
        job: Job,
        plan: Plan,
        pipelines: &[Pipeline],
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self> {
        let buffers = allocate(context, job, &plan, capacity, other)?;
        let bind = |dispatch: &Dispatch| {
            let pipeline = &pipelines[dispatch.variant];
            let bind_group =
                pipeline.bind(context, dispatch.resources.iter().map(|id| &buffers[id]));
            Bound { pipeline: pipeline.compiled.clone(), bind_group }
        };
        let counting = plan.tally.expect("the plan is finished");
        let bound = bind(&counting);
        let tally = Tally::new(buffers[&Resource::Tally].clone(), counting, bound);

        let mut clearing = context.encoder();
        // Otherwise wgpu would clear them during the first request.
        for (_, buffer) in buffers.iter().filter(|(id, _)| !matches!(id, Resource::Weights(_))) {
            clearing.clear_buffer(buffer, 0, None);
        }
        tally.count(&mut clearing);
        context.submit(clearing)?;
        let unread = if other.is_some() { &[][..] } else { &plan.parts };
        let homes: Vec<_> = (0..unread.len()).map(|i| &buffers[&Resource::Weights(i)]).collect();
        weights::upload(context, unread, &homes, &|encoder| tally.count(encoder), progress)?;
        let vectors = bytemuck::cast_slice(&plan.vectors);
        context.queue.write_buffer(&buffers[&Resource::Vectors], 0, vectors);

        let [input_bytes, kept_bytes] = job.transfer_bytes();
        let pick_bytes = [buffers[&Resource::Requests].size(), job.outcome_bytes()];
        let mut gpu = Self {
            context: context.clone(),
            bound: plan.programs.iter().map(|p| p.dispatches.iter().map(bind).collect()).collect(),
            bound_picks: plan.programs.iter().map(|p| p.pick.as_ref().map(bind)).collect(),
            schedule: Schedule::new(job, plan.programs, capacity),
            tally,
            residency: Residency::new(context, buffers.values().cloned().collect()),
            steps: UploadRing::new(context, STEPS_IN_FLIGHT, buffers[&Resource::Tables].size())?,
            inputs: UploadRing::new(context, 1, input_bytes)?,
            kept: Readback::new(context, kept_bytes + TALLY_BYTES)?,
            picks: Picks::new(context, job.network, pick_bytes)?,
            ahead: Ahead::new(),
            units: Units::new(job, capacity),
            profiler: None,
            buffers,
        };
        gpu.read_back(Resource::Vectors, 0, |_| ()).map(|()| gpu)
    }

    /// The seconds that the device takes for a step of the decoder, over so many in a row. All are
    /// encoded first, so that the host's work does not count.
    pub fn time(&mut self, step: &Step, repeats: usize) -> Result<f64> {
        self.schedule.select(ProgramId::DECODER, step, 0)?;
        let upload = self.upload(ProgramId::DECODER, step)?;
        let submission = self.context.submit(upload)?;
        self.steps.submitted(submission.clone());
        self.inputs.submitted(submission);
        let program = (&*self.schedule.programs[0].dispatches, &*self.bound[0]);
        let encode = |_| {
            self.tally.expect();
            encode::encode_whole(&self.context, program, &self.schedule.selected, &self.tally)
        };
        let commands: Vec<_> = (0..repeats).map(encode).collect();
        self.context.wait(None)?;
        let start = Instant::now();
        self.context.queue.submit(commands);
        self.read_back(Resource::Vectors, 0, |_| start.elapsed().as_secs_f64() / repeats as f64)
    }

    /// Blocks until all work is done, and reads the first floats of a buffer.
    fn read_back<T>(
        &mut self,
        resource: Resource,
        floats: usize,
        read: impl FnOnce(&[f32]) -> T,
    ) -> Result<T> {
        let (mut encoder, bytes) = (self.context.encoder(), 4 * floats as u64);
        self.tally.count(&mut encoder);
        encoder.copy_buffer_to_buffer(&self.buffers[&resource], 0, &self.kept.buffer, 0, bytes);
        let (expected, _) = self.tally.request(&self.context, encoder, &mut self.kept, bytes)?;
        expected.take(&self.context, &mut self.kept, |bytes| read(bytemuck::cast_slice(bytes)))
    }

    /// Copies the step's tables and inputs to the device.
    fn upload(&mut self, id: ProgramId, step: &Step) -> Result<wgpu::CommandEncoder> {
        let Schedule { network, programs, words, .. } = &self.schedule;
        let mut encoder = self.context.encoder();
        let words: &[u8] = bytemuck::cast_slice(words);
        let staged = self.steps.fill(&self.context, &[words])?;
        let tables = &self.buffers[&Resource::Tables];
        encoder.copy_buffer_to_buffer(staged, 0, tables, 0, words.len() as u64);
        if !step.inputs.is_empty() {
            let inputs: Vec<&[u8]> = step.inputs.iter().map(|i| bytemuck::cast_slice(i)).collect();
            let (staged, mut start) = (self.inputs.fill(&self.context, &inputs)?, 0);
            for (&value, input) in network.program(id).inputs.iter().zip(&inputs) {
                let home = &self.buffers[&programs[id.index()].home(value)];
                encoder.copy_buffer_to_buffer(staged, start, home, 0, input.len() as u64);
                start += input.len() as u64;
            }
        }
        Ok(encoder)
    }

    /// Submits selected dispatches from `first` on, and returns where the next command buffer
    /// starts. macOS may kill one that runs for seconds.
    fn submit(
        &mut self,
        id: ProgramId,
        first: usize,
        mut encoder: wgpu::CommandEncoder,
    ) -> Result<(usize, wgpu::SubmissionIndex)> {
        let Schedule { programs, selected, submit_flops, .. } = &self.schedule;
        let profiler = with_room(&mut self.profiler, &self.context)?;
        if first == 0
            && profiler.is_none()
            && let Some(commands) = self.ahead.take(id, selected)
        {
            self.tally.expect();
            return Ok((selected.len(), self.context.submit_all([encoder.finish(), commands])?));
        }
        let most = match &profiler {
            Some(profiler) => profiler.room(),
            // The device has as much to do as this takes to encode.
            None if self.picks.outstanding().any(|program| program == id) => usize::MAX,
            None => FIRST_DISPATCHES.max(2 * first),
        };
        let mut flops = 0;
        let within = |(_, launch): &&(usize, Launch)| {
            let before = flops;
            flops += launch.flops;
            before <= *submit_flops
        };
        let count = selected[first..].iter().take(most).take_while(within).count();
        let (dispatches, bound) = (&programs[id.index()].dispatches, &self.bound[id.index()]);
        let launches = selected[first..][..count].iter();
        let launches = launches.map(|&(index, launch)| (&dispatches[index], &bound[index], launch));
        encode::encode(&mut encoder, launches, profiler, &self.tally);
        Ok((first + count, self.context.submit(encoder)?))
    }
}

/// The profiler, if there is one, with room for at least one more dispatch.
fn with_room<'a>(
    profiler: &'a mut Option<Profiler>,
    context: &Context,
) -> Result<Option<&'a mut Profiler>> {
    if let Some(profiler) = profiler.as_mut().filter(|profiler| profiler.room() == 0) {
        profiler.collect(context)?;
    }
    Ok(profiler.as_mut())
}

fn allocate(
    context: &Context,
    job: Job,
    plan: &Plan,
    capacity: &Capacity,
    other: Option<&Gpu>,
) -> Result<HashMap<Resource, wgpu::Buffer>> {
    let allocate = |(resource, bytes): (Resource, u64)| {
        // What a load writes differs between plans, but for the weights.
        let shareable = !matches!(resource, Resource::Vectors | Resource::Tally);
        let shared = other.and_then(|other| other.buffers.get(&resource)).filter(|_| shareable);
        if let Some(buffer) = shared.filter(|buffer| buffer.size() >= bytes) {
            return Ok((resource, buffer.clone()));
        }
        if bytes > job.registry.binding_bytes {
            let what = format!("{resource:?} needs {bytes} bytes, more than a GPU buffer holds");
            return Err(Error::Unsupported(what));
        }
        Ok((resource, context.storage(&format!("{resource:?}"), bytes)?))
    };
    plan.buffers(job, capacity).into_iter().map(allocate).collect()
}

impl Scheduled for Gpu {
    fn schedule(&mut self) -> &mut Schedule {
        &mut self.schedule
    }
}

impl Backend for Gpu {
    fn runs_ahead(&self) -> bool {
        true
    }

    fn forward(&mut self, id: ProgramId, step: &Step) -> Result<()> {
        self.context.check()?;
        self.schedule.select(id, step, self.picks.latest)?;
        self.picks.followed = true;
        self.residency.note_use();

        let encoder = self.upload(id, step)?;
        let (mut next, submission) = self.submit(id, 0, encoder)?;
        if !step.inputs.is_empty() {
            self.inputs.submitted(submission.clone());
        }
        self.steps.submitted(submission);
        while next < self.schedule.selected.len() {
            next = self.submit(id, next, self.context.encoder())?.0;
        }
        Ok(())
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        self.context.check()?;
        let (id, selected) = self.schedule.select_pick(picks)?;
        self.picks.check_room(picks)?;
        let Some((launch, logits)) = selected else {
            self.picks.skip(id);
            return Ok(());
        };
        if self.profiler.is_none() && self.schedule.fits_one_command_buffer() {
            self.ahead.note(id, &self.schedule.selected);
        }
        let buffers = PickBuffers {
            requests: &self.buffers[&Resource::Requests],
            picked: &self.buffers[&Resource::Picked],
            logits: &self.buffers[&logits],
            tally: &self.tally,
        };
        let profiler = with_room(&mut self.profiler, &self.context)?;
        let pick =
            self.schedule.programs[id.index()].pick.iter().zip(&self.bound_picks[id.index()]);
        let launches = pick.map(|(dispatch, bound)| (dispatch, bound, launch));
        self.picks.start(&self.context, id, picks, buffers, |encoder| {
            encode::encode(encoder, launches, profiler, &self.tally);
        })
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        if self.picks.outstanding().next() == Some(ProgramId::DECODER) {
            let will_idle = !self.picks.followed && self.picks.outstanding().count() == 1;
            self.ahead.end_round(will_idle, |id, launches| {
                let dispatches = &self.schedule.programs[id.index()].dispatches;
                let program = (&**dispatches, &*self.bound[id.index()]);
                encode::encode_whole(&self.context, program, launches, &self.tally)
            });
        }
        self.picks.wait(&self.context)
    }

    fn read(&mut self, id: ProgramId, value: Value) -> Result<Vec<f32>> {
        let kept = self.schedule.kept(id, value)?;
        self.read_back(kept.home, kept.floats, |home| kept.columns(home))
    }

    fn transfers(&mut self) -> Option<&mut dyn Transfers> {
        Some(self)
    }

    fn start_profile(&mut self) {
        self.profiler = Profiler::new(&self.context).unwrap_or_else(|error| {
            tracing::warn!("cannot take a profile: {error}");
            None
        });
    }

    fn finish_profile(&mut self) -> Vec<OpProfile> {
        let Some(mut profiler) = self.profiler.take() else { return Vec::new() };
        if let Err(error) = profiler.collect(&self.context) {
            tracing::warn!("the profile is incomplete: {error}");
        }
        profiler.finish()
    }
}
