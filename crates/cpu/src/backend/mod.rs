//! A loaded network: it runs a step's ops one after another, each on all threads.

mod transfer;

use crate::cache::PagedCache;
use crate::kernels::Kernels;
use crate::memory::Region;
use crate::ops::attention::AttentionPlan;
use crate::ops::heads::Angles;
use crate::ops::projection::Projector;
use crate::ops::rows::{self, Media};
use crate::ops::store::{self, PageRows};
use crate::ops::{Pass, Slots, convolution, delta, experts, index};
use crate::plan::{Plan, delta_head};
use crate::profile::Profile;
use crate::threads::{Pool, Threads};
use crate::weights::Weights;
use kiln_program::op::Op;
use kiln_program::pick::{self, HostPicks, Pick, Picked};
use kiln_program::transfer::{HostStaging, Transfers};
use kiln_program::{
    Backend, Capacity, Error, Limits, LoadProgress, Network, OpProfile, ProgramId, Result, Space,
    Step, Value,
};
use std::sync::Arc;
use std::time::Instant;

pub struct CpuBackend {
    kernels: Arc<dyn Kernels>,
    network: Network,
    limits: Limits,
    capacity: Capacity,
    weights: Weights,
    /// For each program, where each of its buffers starts in `activations`.
    starts: Vec<Vec<usize>>,
    activations: Region<f32>,
    /// For each program.
    angles: Vec<Angles>,
    scratch: Scratch,
    /// The program whose results are in `activations`.
    latest: Option<ProgramId>,
    /// The rows of each of its buffers.
    latest_rows: Vec<usize>,
    profile: Option<Profile>,
    staging: HostStaging,
}

/// What ops change, apart from their outputs.
struct Scratch {
    threads: Threads,
    projector: Projector,
    attention: AttentionPlan,
    page_rows: Vec<PageRows>,
    caches: Vec<PagedCache>,
    states: Vec<Slots>,
    media: Region<f32>,
    picks: HostPicks,
}

impl CpuBackend {
    pub fn load(
        (kernels, pool): (Arc<dyn Kernels>, Arc<Pool>),
        network: &Network,
        limits: &Limits,
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Self> {
        let plan = Plan::new(network, limits);
        let mut scratch = Scratch::new(&plan, network, capacity, pool.count())?;
        let weights = Weights::load(network, &mut scratch.threads, progress)?;
        // Reading had threads of its own, as it would hold up the networks that are running.
        scratch.threads.move_to(pool);
        let programs = network.programs.iter();
        let angles = programs.clone().map(|p| Angles::new(p, p.max_rows(Space::Step, limits)));
        Ok(Self {
            kernels,
            network: network.clone(),
            limits: *limits,
            capacity: capacity.clone(),
            weights,
            activations: Region::new(plan.activations)?,
            starts: plan.starts,
            angles: angles.collect::<Result<_>>()?,
            scratch,
            latest: None,
            latest_rows: Vec::with_capacity(programs.map(|p| p.buffers.len()).max().unwrap_or(0)),
            profile: None,
            staging: HostStaging::default(),
        })
    }

    /// Where the whole buffer of a value of the latest step lies in `activations`.
    fn latest_buffer(&self, id: ProgramId, value: Value) -> std::ops::Range<usize> {
        let (index, width) = (value.buffer.index(), self.network.program(id).buffer(value).width);
        let start = self.starts[id.index()][index];
        start..start + self.latest_rows[index] * width
    }
}

impl Scratch {
    fn new(plan: &Plan, network: &Network, capacity: &Capacity, threads: usize) -> Result<Self> {
        let mut caches = Vec::new();
        for &layout in &plan.caches {
            let pages = capacity.pages[layout.shape.pool.index()];
            caches.push(PagedCache {
                layout,
                pages,
                bytes: Region::new(pages * layout.page_bytes())?,
            });
        }
        let mut states = Vec::new();
        for &slot_floats in &plan.slots {
            let numbers = Region::new(capacity.slots * slot_floats)?;
            states.push(Slots { numbers, slot_floats, weight: Vec::new() });
        }
        for node in network.programs.iter().flat_map(|program| &program.nodes) {
            if let Op::CausalConvolution(op) = &node.op {
                states[op.state.index()].weight = convolution::transposed_weight(op);
            }
        }
        Ok(Self {
            threads: Threads::new(threads, plan.scratch)?,
            projector: Projector::new(&plan.projections)?,
            attention: AttentionPlan::new(&plan.attention)?,
            page_rows: Vec::with_capacity(plan.step_rows),
            caches,
            states,
            media: Region::new(capacity.media_rows * network.media_width)?,
            picks: HostPicks::default(),
        })
    }

    fn run(&mut self, pass: &Pass, op: &Op, network: &Network, angles: &Angles, out: &mut [f32]) {
        let threads = &mut self.threads;
        let media = Media { numbers: &mut self.media, width: network.media_width };
        match op {
            Op::Embed(op) => rows::embed(pass, op, self.picks.latest(), threads, out),
            Op::Norm(op) => rows::norm(pass, op, threads, out),
            Op::Linear(op) => self.projector.linear(pass, op, threads, out),
            Op::Elementwise(op) => rows::elementwise(pass, op, threads, out),
            Op::StoreKv(op) => {
                let cache = &mut self.caches[op.cache.index()];
                store::store(pass, op, (angles, &self.page_rows), cache, threads);
            }
            Op::Attention(op) => {
                let cache = &self.caches[op.cache.index()];
                self.attention.attend(pass, op, (angles, cache), threads, out);
            }
            Op::HeadLinear(op) => self.projector.heads(pass, op, threads, out),
            Op::Route(op) => experts::route(pass, op, threads, out),
            Op::ExpertLinear(op) => self.projector.experts(pass, op, threads, out),
            Op::Combine(op) => experts::combine(pass, op, threads, out),
            Op::CausalConvolution(op) => {
                convolution::convolve(pass, op, &mut self.states[op.state.index()], threads, out);
            }
            Op::GatedDelta(op) => {
                let head = delta_head(network.states[op.state.index()]);
                delta::recur(pass, op, (head, &mut self.states[op.state.index()]), threads, out);
            }
            Op::SelectiveScan(op) => {
                let head = delta_head(network.states[op.state.index()]);
                delta::recur(pass, op, (head, &mut self.states[op.state.index()]), threads, out);
            }
            Op::IndexScores(op) => {
                index::scores(pass, op, &mut self.caches[op.cache.index()], threads, out);
            }
            Op::SelectGroups(op) => index::select(pass, op, threads, out),
            Op::MergeStreams(op) => rows::merge_streams(pass, op, threads, out),
            Op::SpreadStreams(op) => rows::spread_streams(pass, op, threads, out),
            Op::EmbedNgrams(op) => rows::embed_ngrams(pass, op, threads, out),
            Op::GatherRows(op) => rows::gather(pass, op, threads, out),
            Op::StoreMedia(op) => rows::store_media(pass, op, media),
            Op::SpliceMedia(op) => rows::splice(pass, op, media, threads, out),
        }
    }
}

impl Backend for CpuBackend {
    fn forward(&mut self, id: ProgramId, step: &Step) -> Result<()> {
        let Self { network, scratch, weights, activations, .. } = self;
        step.validate(network, id, &self.limits, &self.capacity, scratch.picks.latest().len())?;
        let (program, starts) = (network.program(id), &self.starts[id.index()][..]);
        self.latest = Some(id);
        self.latest_rows.clear();
        self.latest_rows.extend(program.buffers.iter().map(|buffer| step.rows(buffer.space)));
        for (input, numbers) in program.inputs.iter().zip(&step.inputs) {
            activations[starts[input.buffer.index()]..][..numbers.len()].copy_from_slice(numbers);
        }
        let angles = &mut self.angles[id.index()];
        angles.update(&step.positions, &mut scratch.threads);
        store::list_page_rows(step, &mut scratch.page_rows);

        for node in &program.nodes {
            let (start, length) = node.output.map_or((0, 0), |Value { buffer, width, .. }| {
                (starts[buffer.index()], self.latest_rows[buffer.index()] * width)
            });
            if node.output.is_some() && length == 0 {
                continue;
            }
            let (before, rest) = activations.split_at_mut(start);
            let (out, after) = rest.split_at_mut(length);
            let (kernels, after) = (&*self.kernels, (start + length, &*after));
            let pass = Pass { kernels, weights, step, program, starts, before, after };
            let started = self.profile.is_some().then(Instant::now);
            scratch.run(&pass, &node.op, network, angles, out);
            if let Some((profile, started)) = self.profile.as_mut().zip(started) {
                profile.record_op(&pass, node, (network, &scratch.caches), started);
            }
        }
        Ok(())
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        let id = self.latest.filter(|&id| self.network.picks_after(id));
        let id = id.ok_or_else(|| Error::InvalidStep("no logits to pick from".into()))?;
        let logits = self.network.program(id).logits;
        let logits = &self.activations[logits.map_or(0..0, |value| self.latest_buffer(id, value))];
        let vocabulary = self.network.vocabulary().max(1);
        pick::validate(picks, logits.len() / vocabulary, vocabulary)?;
        let (started, outcome) = (Instant::now(), self.scratch.picks.start()?);
        crate::picks::choose(&*self.kernels, picks, logits, &mut self.scratch.threads, outcome);
        if let Some(profile) = &mut self.profile {
            profile.record_pick(logits, started);
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        self.scratch.picks.wait()
    }

    fn read(&mut self, id: ProgramId, value: Value) -> Result<Vec<f32>> {
        if self.latest != Some(id) || !self.network.program(id).kept.contains(&value) {
            return Err(Error::InvalidStep("the latest step did not keep that value".into()));
        }
        let buffer = &self.activations[self.latest_buffer(id, value)];
        let rows = buffer.chunks(self.network.program(id).buffer(value).width);
        Ok(rows.map(|row| &row[value.start..][..value.width]).collect::<Vec<_>>().concat())
    }

    fn transfers(&mut self) -> Option<&mut dyn Transfers> {
        Some(self)
    }

    fn rest(&mut self) {
        self.scratch.threads.rest();
    }

    fn start_profile(&mut self) {
        self.profile = Some(Profile::default());
    }

    fn finish_profile(&mut self) -> Vec<OpProfile> {
        self.profile.take().map(Profile::finish).unwrap_or_default()
    }
}
