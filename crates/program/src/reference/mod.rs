//! The plainest statement of each op, in f32 throughout. The other backends are tested against it.

mod attention;
mod dense;
mod experts;
mod recurrent;
mod rows;
mod streams;
mod transfer;

use crate::error::require;
use crate::op::Op;
use crate::pick::{self, HostPicks, Pick, Picked};
use crate::transfer::{HostStaging, Transfers};
use crate::{
    Backend, Block, BufferUse, CachedValue, Capacity, Costs, Device, DeviceMemory, Error, Limits,
    LoadProgress, Matrix, Network, PAGE_TOKENS, Program, ProgramId, Result, Step, Storage, TokenId,
    Value,
};
use attention::PagedCache;
use recurrent::Slot;
use std::collections::HashMap;

const FLOAT: u64 = size_of::<f32>() as u64;

#[derive(Clone, Copy, Debug, Default)]
pub struct ReferenceDevice;

impl Device for ReferenceDevice {
    fn description(&self) -> String {
        "reference (plain f32, one thread)".into()
    }

    fn memory(&self) -> DeviceMemory {
        DeviceMemory::Shared { recommended: None }
    }

    fn costs(&self, network: &Network, limits: &Limits) -> Result<Costs> {
        let mut page = vec![0; network.pools.len()];
        for cache in &network.caches {
            let parts = if cache.value == CachedValue::Separate { 2 } else { 1 };
            let floats = PAGE_TOKENS * parts * cache.heads * cache.key_width;
            page[cache.pool.index()] += floats as u64 * FLOAT;
        }
        let activations = network.programs.iter().flat_map(|p| plan(p, limits).sizes);
        let unlimited = u32::MAX as usize;
        Ok(Costs {
            weights: network.matrices().iter().map(|matrix| matrix.bytes()).sum(),
            // An op's result is made beside the one that it replaces.
            activations: 2 * activations.sum::<usize>() as u64 * FLOAT,
            host: HostPicks::bytes(limits.output_rows, network.vocabulary()),
            page,
            slot: network.states.iter().map(|state| Slot::floats(state) as u64 * FLOAT).sum(),
            media_row: network.media_width as u64 * FLOAT,
            max: Capacity {
                pages: vec![unlimited; network.pools.len()],
                slots: unlimited,
                media_rows: unlimited,
            },
        })
    }

    fn load(
        &self,
        network: &Network,
        limits: &Limits,
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>> {
        let matrices = network.matrices();
        let (mut done, total) = (0, matrices.iter().map(|matrix| matrix.bytes()).sum());
        let mut weights = HashMap::new();
        for matrix in matrices {
            weights.insert(matrix.id(), matrix.read(0..matrix.rows())?);
            done += matrix.bytes();
            progress(LoadProgress::WeightBytes { done, total });
        }
        let paged = |cache| PagedCache::new(cache, network, limits, capacity);
        Ok(Box::new(Reference {
            network: network.clone(),
            limits: *limits,
            capacity: capacity.clone(),
            weights,
            plans: network.programs.iter().map(|program| plan(program, limits)).collect(),
            activations: Vec::new(),
            caches: network.caches.iter().map(paged).collect(),
            slots: vec![vec![Slot::default(); capacity.slots]; network.states.len()],
            media: vec![0.0; capacity.media_rows * network.media_width],
            latest: None,
            picks: HostPicks::default(),
            staging: HostStaging::default(),
        }))
    }
}

fn plan(program: &Program, limits: &Limits) -> Storage {
    let uses: Vec<_> = program.nodes.iter().map(BufferUse::from).collect();
    Storage::plan(program, &uses, |id| {
        let buffer = program.buffers[id.index()];
        program.max_rows(buffer.space, limits) * buffer.width
    })
}

struct Reference {
    network: Network,
    limits: Limits,
    capacity: Capacity,
    weights: HashMap<u64, Block>,
    plans: Vec<Storage>,
    activations: Vec<Vec<f32>>,
    caches: Vec<PagedCache>,
    /// For each state, its slots.
    slots: Vec<Vec<Slot>>,
    media: Vec<f32>,
    latest: Option<ProgramId>,
    picks: HostPicks,
    staging: HostStaging,
}

/// What an op can read.
struct Pass<'a> {
    step: &'a Step,
    program: &'a Program,
    plan: &'a Storage,
    activations: &'a [Vec<f32>],
    weights: &'a HashMap<u64, Block>,
    picked: &'a [TokenId],
}

impl Pass<'_> {
    fn rows(&self, value: Value) -> std::ops::Range<usize> {
        0..self.step.rows(self.program.buffer(value).space)
    }

    fn row(&self, value: Value, row: usize) -> &[f32] {
        let buffer = &self.activations[home(self.plan, value)];
        &buffer[row * self.program.buffer(value).width + value.start..][..value.width]
    }

    /// One number of an optional input.
    fn at(&self, value: Option<Value>, row: usize, column: usize) -> Option<f32> {
        value.map(|value| self.row(value, row)[column])
    }

    fn weight(&self, matrix: &Matrix) -> &Block {
        &self.weights[&matrix.id()]
    }
}

fn home(plan: &Storage, value: Value) -> usize {
    plan.homes[value.buffer.index()].expect("every buffer is an input or an op's output")
}

/// Eight running sums, which are both faster and more exact than one.
fn dot(left: &[f32], right: &[f32]) -> f32 {
    let ((left, left_rest), (right, right_rest)) = (left.as_chunks::<8>(), right.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (left, right) in left.iter().zip(right) {
        (0..8).for_each(|lane| sums[lane] += left[lane] * right[lane]);
    }
    sums.iter().sum::<f32>() + left_rest.iter().zip(right_rest).map(|(a, b)| a * b).sum::<f32>()
}

fn softmax(scores: &mut [f32]) {
    let highest = scores.iter().copied().fold(f32::MIN, f32::max);
    scores.iter_mut().for_each(|score| *score = (*score - highest).exp());
    let total: f64 = scores.iter().copied().map(f64::from).sum();
    scores.iter_mut().for_each(|score| *score /= total as f32);
}

impl Backend for Reference {
    fn forward(&mut self, id: ProgramId, step: &Step) -> Result<()> {
        let (network, picked) = (&self.network, self.picks.latest());
        step.validate(network, id, &self.limits, &self.capacity, picked.len())?;
        let (program, plan) = (network.program(id), &self.plans[id.index()]);
        self.activations = vec![Vec::new(); plan.sizes.len()];
        for (&input, numbers) in program.inputs.iter().zip(&step.inputs) {
            self.activations[home(plan, input)].clone_from(numbers);
        }
        for node in &program.nodes {
            let (activations, weights) = (&self.activations, &self.weights);
            let pass = &Pass { step, program, plan, activations, weights, picked };
            let result = match &node.op {
                Op::Embed(op) => rows::embed(pass, op),
                Op::Norm(op) => dense::norm(pass, op),
                Op::Linear(op) => dense::linear(pass, op),
                Op::Elementwise(op) => dense::elementwise(pass, op),
                Op::HeadLinear(op) => dense::head_linear(pass, op),
                Op::StoreKv(op) => {
                    self.caches[op.cache.index()].store(pass, op);
                    Vec::new()
                }
                Op::Attention(op) => self.caches[op.cache.index()].attend(pass, op),
                Op::Route(op) => experts::route(pass, op),
                Op::ExpertLinear(op) => experts::linear(pass, op),
                Op::Combine(op) => experts::combine(pass, op),
                Op::CausalConvolution(op) => {
                    recurrent::convolve(pass, op, &mut self.slots[op.state.index()])
                }
                Op::GatedDelta(op) => {
                    let state = op.state.index();
                    recurrent::delta(pass, op, &mut self.slots[state], network.states[state])
                }
                Op::SelectiveScan(op) => {
                    let (slots, state) = (&mut self.slots, op.state.index());
                    recurrent::selective_scan(pass, op, &mut slots[state], network.states[state])
                }
                Op::IndexScores(op) => self.caches[op.cache.index()].index_scores(pass, op),
                Op::SelectGroups(op) => attention::select_groups(pass, op),
                Op::MergeStreams(op) => streams::merge(pass, op),
                Op::SpreadStreams(op) => streams::spread(pass, op),
                Op::EmbedNgrams(op) => rows::embed_ngrams(pass, op),
                Op::GatherRows(op) => rows::gather(pass, op),
                Op::StoreMedia(op) => {
                    rows::store_media(pass, op, &mut self.media, network.media_width);
                    Vec::new()
                }
                Op::SpliceMedia(op) => rows::splice(pass, op, &self.media, network.media_width),
            };
            if let Some(output) = node.output {
                self.activations[home(plan, output)] = result;
            }
        }
        self.latest = Some(id);
        Ok(())
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        let id = self.latest.filter(|&id| self.network.picks_after(id));
        let id = id.ok_or_else(|| Error::InvalidStep("no logits to pick from".into()))?;
        let (logits, plan) = (self.network.program(id).logits, &self.plans[id.index()]);
        let logits = logits.map_or(&[][..], |value| &self.activations[home(plan, value)]);
        let vocabulary = self.network.vocabulary().max(1);
        pick::validate(picks, logits.len() / vocabulary, vocabulary)?;
        let (tokens, returned) = self.picks.start()?;
        for (pick, row) in picks.iter().zip(logits.chunks(vocabulary)) {
            if pick.return_logits {
                returned.extend_from_slice(row);
            }
            tokens.push(pick.choose_if_finite(row));
        }
        Ok(())
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        self.picks.wait()
    }

    fn transfers(&mut self) -> Option<&mut dyn Transfers> {
        Some(self)
    }

    fn read(&mut self, id: ProgramId, value: Value) -> Result<Vec<f32>> {
        let readable = self.latest == Some(id) && self.network.program(id).kept.contains(&value);
        require!(readable, InvalidStep, "the latest step did not keep that value");
        let buffer = &self.activations[home(&self.plans[id.index()], value)];
        let rows = buffer.chunks(self.network.program(id).buffer(value).width);
        Ok(rows.flat_map(|row| &row[value.start..][..value.width]).copied().collect())
    }
}
