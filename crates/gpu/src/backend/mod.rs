//! A loaded network. Every buffer and bind group is made here, so that a step only encodes.

mod encode;
mod picks;
mod profile;

use crate::context::Context;
use crate::pipelines::Pipeline;
use crate::plan::{Dispatch, Job, Launch, Plan, ProgramPlan, Resource, STEPS_IN_FLIGHT};
use crate::staging::{Readback, UploadRing};
use crate::tables::{Forced, StepShape};
use crate::weights;
use encode::Bound;
use kiln_program::pick::{self, Pick, Picked};
use kiln_program::{
    Backend, Capacity, Error, Limits, LoadProgress, Network, OpProfile, ProgramId, Result, Space,
    Step, Value,
};
use picks::{PickBuffers, Picks};
use profile::Profiler;
use std::collections::HashMap;

/// An idle device gets a short first command buffer, so that it starts while the rest is encoded.
const FIRST_DISPATCHES: usize = 12;

pub struct Gpu {
    context: Context,
    network: Network,
    limits: Limits,
    capacity: Capacity,
    buffers: HashMap<Resource, wgpu::Buffer>,
    programs: Vec<(ProgramPlan, Vec<Bound>)>,
    pick: Option<Bound>,
    steps: UploadRing,
    inputs: UploadRing,
    kept: Readback,
    picks: Picks,
    profiler: Option<Profiler>,
    submit_flops: usize,
    latest: Option<(ProgramId, StepShape)>,
    words: Vec<u32>,
    selected: Vec<(usize, Launch)>,
    pub forced: Option<Forced>,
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
        let buffers = allocate(context, job, &plan, capacity)?;
        let homes: Vec<_> =
            (0..plan.parts.len()).map(|i| &buffers[&Resource::Weights(i)]).collect();
        weights::upload(context, &plan.parts, &homes, progress)?;
        context.queue.write_buffer(
            &buffers[&Resource::Vectors],
            0,
            bytemuck::cast_slice(&plan.vectors),
        );
        context.wait(Some(context.submit(context.encoder())?))?;

        let bind = |dispatch: Dispatch| {
            let pipeline = &pipelines[dispatch.variant];
            let bind_group =
                pipeline.bind(context, dispatch.resources.iter().map(|id| &buffers[id]));
            Bound { dispatch, pipeline: pipeline.compiled.clone(), bind_group }
        };
        let programs = plan.programs.into_iter().map(|mut program| {
            let bound = std::mem::take(&mut program.dispatches).into_iter().map(bind).collect();
            (program, bound)
        });
        let [input_bytes, kept_bytes] = job.transfer_bytes();
        let pick_bytes = [buffers[&Resource::Requests].size(), job.outcome_bytes()];
        let gpu = Self {
            context: context.clone(),
            network: job.network.clone(),
            limits: *job.limits,
            capacity: capacity.clone(),
            programs: programs.collect(),
            pick: plan.pick.map(bind),
            steps: UploadRing::new(context, STEPS_IN_FLIGHT, buffers[&Resource::Tables].size())?,
            inputs: UploadRing::new(context, 1, input_bytes)?,
            kept: Readback::new(context, kept_bytes)?,
            picks: Picks::new(context, job.network.vocabulary(), pick_bytes)?,
            profiler: Profiler::new(context)?,
            submit_flops: job.registry.tuning.submit_gigaflops as usize * 1_000_000_000,
            latest: None,
            words: Vec::new(),
            selected: Vec::new(),
            forced: None,
            buffers,
        };
        context.check().map(|()| gpu)
    }

    /// The variants that the latest step ran, by their index in the plan.
    pub fn latest_variants(&self) -> Vec<usize> {
        let Some((id, shape)) = &self.latest else { return Vec::new() };
        let ran = self.selected.iter().map(|&(index, _)| &self.programs[id.index()].1[index]);
        let pick = self.pick.as_ref().filter(|_| shape.rows(Space::Outputs) > 0);
        ran.chain(pick).map(|bound| bound.dispatch.variant).collect()
    }

    /// Copies the step's tables and inputs to the device.
    fn upload(&mut self, id: ProgramId, step: &Step) -> Result<wgpu::CommandEncoder> {
        let mut encoder = self.context.encoder();
        let words: &[u8] = bytemuck::cast_slice(&self.words);
        let staged = self.steps.fill(&self.context, &[words])?;
        let tables = &self.buffers[&Resource::Tables];
        encoder.copy_buffer_to_buffer(staged, 0, tables, 0, words.len() as u64);
        if !step.inputs.is_empty() {
            let inputs: Vec<&[u8]> = step.inputs.iter().map(|i| bytemuck::cast_slice(i)).collect();
            let (staged, mut start) = (self.inputs.fill(&self.context, &inputs)?, 0);
            for (&value, input) in self.network.program(id).inputs.iter().zip(&inputs) {
                let home = &self.buffers[&self.programs[id.index()].0.home(value)];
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
        let mut profiler = running(&mut self.profiler, &self.context)?;
        let most = match &profiler {
            Some(profiler) => profiler.room(),
            None if self.picks.any_outstanding() => usize::MAX,
            None => FIRST_DISPATCHES.max(4 * first),
        };
        let mut flops = 0;
        let within = |(_, launch): &&(usize, Launch)| {
            let before = flops;
            flops += launch.flops;
            before <= self.submit_flops
        };
        let count = self.selected[first..].iter().take(most).take_while(within).count();
        let program = &self.programs[id.index()].1;
        let launches = self.selected[first..][..count].iter();
        let launches = launches.map(|&(index, launch)| (&program[index], launch));
        encode::encode(&mut encoder, launches, profiler.take());
        Ok((first + count, self.context.submit(encoder)?))
    }
}

/// The profiler if it is running, with room for at least one more dispatch.
fn running<'a>(
    profiler: &'a mut Option<Profiler>,
    context: &Context,
) -> Result<Option<&'a mut Profiler>> {
    let mut profiler = profiler.as_mut().filter(|profiler| profiler.running);
    if let Some(profiler) = profiler.as_mut().filter(|profiler| profiler.room() == 0) {
        profiler.collect(context)?;
    }
    Ok(profiler)
}

fn allocate(
    context: &Context,
    job: Job,
    plan: &Plan,
    capacity: &Capacity,
) -> Result<HashMap<Resource, wgpu::Buffer>> {
    let (mut buffers, mut encoder) = (HashMap::new(), context.encoder());
    for (resource, bytes) in plan.buffers(job, capacity) {
        if bytes > job.registry.binding_bytes {
            let what = format!("{resource:?} needs {bytes} bytes, more than a GPU buffer holds");
            return Err(Error::Unsupported(what));
        }
        let buffer = context.storage(&format!("{resource:?}"), bytes)?;
        // Otherwise wgpu would clear it during the first request.
        if !matches!(resource, Resource::Weights(_)) {
            encoder.clear_buffer(&buffer, 0, None);
        }
        buffers.insert(resource, buffer);
    }
    context.submit(encoder).map(|_| buffers)
}

impl Backend for Gpu {
    fn runs_ahead(&self) -> bool {
        true
    }

    fn forward(&mut self, id: ProgramId, step: &Step) -> Result<()> {
        self.context.check()?;
        step.validate(&self.network, id, &self.limits, &self.capacity, self.picks.latest)?;
        let (plan, program) = &self.programs[id.index()];
        let mut shape = plan.tables.write(step, &mut self.words);
        shape.forced = self.forced;
        encode::select(program, &shape, &mut self.selected);
        self.latest = Some((id, shape));
        self.picks.followed = true;

        let encoder = self.upload(id, step)?;
        let (mut next, submission) = self.submit(id, 0, encoder)?;
        if !step.inputs.is_empty() {
            self.inputs.submitted(submission.clone());
        }
        self.steps.submitted(submission);
        while next < self.selected.len() {
            next = self.submit(id, next, self.context.encoder())?.0;
        }
        Ok(())
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        self.context.check()?;
        let Some((ProgramId::DECODER, shape)) = &self.latest else {
            return Err(Error::InvalidStep("no logits to pick from".into()));
        };
        let launched = self.pick.as_ref().and_then(|b| Some((b, (b.dispatch.launcher)(shape)?)));
        let rows = launched.map_or(0, |_| shape.rows(Space::Outputs));
        pick::validate(picks, rows, self.network.vocabulary())?;
        self.picks.check_room(picks)?;
        let logits = self.network.program(ProgramId::DECODER).logits;
        let Some((launched, logits)) = launched.zip(logits) else {
            self.picks.skip();
            return Ok(());
        };
        let buffers = PickBuffers {
            requests: &self.buffers[&Resource::Requests],
            picked: &self.buffers[&Resource::Picked],
            logits: &self.buffers[&self.programs[0].0.home(logits)],
        };
        let profiler = running(&mut self.profiler, &self.context)?;
        self.picks.start(&self.context, picks, buffers, |encoder| {
            encode::encode(encoder, std::iter::once(launched), profiler);
        })
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        self.picks.wait(&self.context)
    }

    fn read(&mut self, id: ProgramId, value: Value) -> Result<Vec<f32>> {
        let kept = |(latest, _): &&(ProgramId, StepShape)| {
            *latest == id && self.network.program(id).kept.contains(&value)
        };
        let Some((_, shape)) = self.latest.as_ref().filter(kept) else {
            return Err(Error::InvalidStep("the latest step did not keep that value".into()));
        };
        let buffer = self.network.program(id).buffer(value);
        let bytes = 4 * (shape.rows(buffer.space) * buffer.width) as u64;
        if bytes == 0 {
            return self.context.wait(None).map(|()| Vec::new());
        }
        let mut encoder = self.context.encoder();
        let home = &self.buffers[&self.programs[id.index()].0.home(value)];
        encoder.copy_buffer_to_buffer(home, 0, &self.kept.buffer, 0, bytes);
        self.kept.request(bytes, self.context.submit(encoder)?);
        self.kept.take(&self.context, |bytes| {
            let rows = bytemuck::cast_slice::<_, f32>(bytes).chunks(buffer.width);
            rows.flat_map(|row| &row[value.start..][..value.width]).copied().collect()
        })
    }

    fn start_profile(&mut self) {
        if let Some(profiler) = &mut self.profiler {
            profiler.running = true;
        }
    }

    fn finish_profile(&mut self) -> Vec<OpProfile> {
        let Some(profiler) = &mut self.profiler else { return Vec::new() };
        if let Err(error) = profiler.collect(&self.context) {
            tracing::warn!("the profile is incomplete: {error}");
        }
        profiler.finish()
    }
}
