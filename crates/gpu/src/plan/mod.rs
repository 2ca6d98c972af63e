//! Turns a network into dispatches and buffer sizes, with no device.

mod attention;
mod cache;
mod call;
mod dispatch;
mod fusion;
mod index;
mod linear;
mod matmul;
mod recurrent;
mod rowwise;
mod sizes;
mod walk;

pub use call::{Call, MOST_ARGUMENTS, Resource};
pub use dispatch::{Dispatch, Filling, Launch, Launcher};
pub use sizes::{PICKS_IN_FLIGHT, REQUEST_WORDS, STEPS_IN_FLIGHT, TALLY_BYTES, TALLY_STRIDE};

use crate::registry::Registry;
use crate::shader::{Access, Variant};
use crate::tables::{self, StepShape, Tables};
use crate::weights::Part;
use call::View;
use fusion::Fusions;
use kiln_program::op::{Op, Rope};
use kiln_program::{
    BufferUse, Error, Limits, Matrix, Network, Program, Result, Space, Storage, Value, Vector,
};
use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

/// The most workgroups along one axis of a grid.
const MOST_GROUPS: usize = 65535;
/// Keeps the grid of every product within that limit.
const MOST_PART_ROWS: usize = 1 << 18;

pub struct ProgramPlan {
    pub dispatches: Vec<Dispatch>,
    /// For each node, the variants that run it. A node that is fused into another has none.
    pub node_variants: Vec<Vec<usize>>,
    /// For each node, the node that it does the work of too.
    pub fused: Vec<Option<usize>>,
    pub homes: Vec<Option<usize>>,
    pub tables: Tables,
    /// Present if the program has logits.
    pub pick: Option<Dispatch>,
}

impl ProgramPlan {
    pub fn home(&self, value: Value) -> Resource {
        Resource::Home(self.homes[value.buffer.index()].expect("an op or the host writes it"))
    }
}

#[derive(Default)]
pub struct Plan {
    pub variants: Vec<Variant>,
    pub programs: Vec<ProgramPlan>,
    /// Ends each command buffer. Every finished plan has it.
    pub tally: Option<Dispatch>,
    pub parts: Vec<Part>,
    pub vectors: Vec<f32>,
    /// The bytes of every buffer whose size does not depend on the capacity.
    pub scratch: BTreeMap<Resource, u64>,
    variant_ids: HashMap<Variant, usize>,
    /// By the ids of the matrices, and how many each stacks.
    part_ids: HashMap<(Vec<u64>, usize), Vec<usize>>,
    /// By address. The network holds every vector and RoPE table, so no address is reused.
    vector_starts: HashMap<(usize, usize), usize>,
}

/// What a plan is made for.
#[derive(Clone, Copy)]
pub struct Job<'a> {
    pub network: &'a Network,
    pub limits: &'a Limits,
    pub registry: &'a Registry,
    /// Picks kernels as if each matrix had so many rows, for a self-test on a smaller one.
    pub pretended_rows: Option<usize>,
    /// Leaves room to split all work, as a self-test does on however small a device.
    pub probes: bool,
}

impl<'a> Job<'a> {
    pub fn new(network: &'a Network, limits: &'a Limits, registry: &'a Registry) -> Self {
        Self { network, limits, registry, pretended_rows: None, probes: false }
    }
}

impl Plan {
    pub fn new(job: Job) -> Result<Self> {
        let mut plan = Self::default();
        for program in &job.network.programs {
            let planner = Planner { job, program, plan: &mut plan, dispatches: Vec::new() };
            let planned = planner.plan_program()?;
            plan.programs.push(planned);
        }
        plan.plan_picks(job);
        plan.plan_tally(job);
        plan.reserve(Resource::Vectors, plan.vectors.len());
        let most = job.registry.binding_bytes;
        match plan.scratch.values().find(|&&bytes| bytes > most) {
            Some(bytes) => Err(Error::Unsupported(format!(
                "a step needs a buffer of {bytes} bytes, and this GPU's hold at most {most}"
            ))),
            None => Ok(plan),
        }
    }

    /// Makes sure that a buffer has so many words.
    fn reserve(&mut self, resource: Resource, words: usize) {
        let bytes = self.scratch.entry(resource).or_default();
        *bytes = (4 * words as u64).max(*bytes);
    }

    fn dispatch(&mut self, label: String, call: Call, launcher: Launcher) -> Dispatch {
        let Call { variant, resources, arguments } = call;
        assert!(arguments.len() <= MOST_ARGUMENTS, "{label} has too many arguments");
        let variant = *self.variant_ids.entry(variant).or_insert_with_key(|variant| {
            self.variants.push(variant.clone());
            self.variants.len() - 1
        });
        Dispatch { label, variant, resources, arguments, fills: None, launcher }
    }

    /// Where some numbers start among the vectors. Each is stored once, and aligned to a quad.
    fn place(&mut self, key: (usize, usize), numbers: impl FnOnce() -> Vec<f32>) -> usize {
        *self.vector_starts.entry(key).or_insert_with(|| {
            let start = self.vectors.len();
            self.vectors.extend(numbers());
            self.vectors.resize(self.vectors.len().next_multiple_of(4), 0.0);
            start
        })
    }
}

/// Plans one program.
struct Planner<'a> {
    job: Job<'a>,
    program: &'a Program,
    plan: &'a mut Plan,
    dispatches: Vec<Dispatch>,
}

impl Planner<'_> {
    fn plan_program(mut self) -> Result<ProgramPlan> {
        let Self { job, program, .. } = self;
        let mut most_rows = program.buffers.iter().map(|b| program.max_rows(b.space, job.limits));
        if let Some(rows) = most_rows.find(|&rows| rows > MOST_GROUPS) {
            let what = format!("a step of {rows} rows is past the GPU's limit of {MOST_GROUPS}");
            return Err(Error::Unsupported(what));
        }
        let fusions = Fusions::find(job, program);
        let (mut uses, mut node_variants) = (Vec::new(), Vec::new());
        for (index, node) in program.nodes.iter().enumerate() {
            let first = self.dispatches.len();
            if !fusions.absorbed[index] {
                let fused = fusions.fused[index].map(|fused| &program.nodes[fused].op);
                self.plan_op(&node.op, node.output, fused)?;
            }
            let own = &self.dispatches[first..];
            uses.push(buffer_use(own, &self.plan.variants));
            node_variants.push(own.iter().map(|dispatch| dispatch.variant).collect());
        }

        let Storage { sizes, homes } = Storage::plan(program, &uses, |id| {
            let buffer = program.buffers[id.index()];
            program.max_rows(buffer.space, job.limits) * buffer.width
        });
        // Programs run one at a time, so they share their homes.
        for (home, words) in sizes.into_iter().enumerate() {
            self.plan.reserve(Resource::Home(home), words);
        }
        for resource in self.dispatches.iter_mut().flat_map(|dispatch| &mut dispatch.resources) {
            if let Resource::Buffer(id) = *resource {
                *resource = Resource::Home(homes[id.index()].expect("a kernel uses it"));
            }
        }
        let tables = Tables::new(job.network, program, job.limits);
        self.plan.reserve(Resource::Tables, tables.most_words);
        let (dispatches, fused) = (self.dispatches, fusions.fused);
        Ok(ProgramPlan { dispatches, node_variants, fused, homes, tables, pick: None })
    }

    fn plan_op(&mut self, op: &Op, output: Option<Value>, fused: Option<&Op>) -> Result<()> {
        let output = || output.expect("the builder gave the op an output");
        let norm = if let Some(Op::Norm(norm)) = fused { Some(norm) } else { None };
        let store = if let Some(Op::StoreKv(store)) = fused { Some(store) } else { None };
        match op {
            Op::Embed(op) => self.embed(op, output())?,
            Op::Norm(op) => match fused {
                Some(Op::GatedDelta(delta)) => self.normed_delta(delta, op, output())?,
                _ => self.norm(op, output()),
            },
            Op::Linear(op) => self.linear(op, norm, output())?,
            Op::Elementwise(op) => self.elementwise(op, output()),
            Op::StoreKv(op) => self.store_kv(op, |_| true),
            Op::Attention(op) => self.attention(op, store, output())?,
            Op::HeadLinear(op) => self.head_linear(op, output())?,
            Op::Route(op) => self.route(op, output()),
            Op::ExpertLinear(op) => self.expert_linear(op, norm, output())?,
            Op::Combine(op) => match fused {
                Some(Op::ExpertLinear(experts)) => self.summed_experts(experts, op, output())?,
                _ => self.combine(op, output()),
            },
            Op::CausalConvolution(op) => self.convolution(op, output()),
            Op::GatedDelta(op) => self.delta(op, output())?,
            Op::SelectiveScan(op) => self.selective_scan(op, output())?,
            Op::IndexScores(op) => self.index_scores(op, output())?,
            Op::SelectGroups(op) => self.select_groups(op, output()),
            Op::MergeStreams(op) => self.merge_streams(op, output()),
            Op::SpreadStreams(op) => self.spread_streams(op, output()),
            Op::EmbedNgrams(op) => self.embed_ngrams(op, output())?,
            Op::GatherRows(op) => self.gather_rows(op, output()),
            Op::StoreMedia(op) => self.store_media(op),
            Op::SpliceMedia(op) => self.splice_media(op, output()),
        }
        Ok(())
    }

    fn push(
        &mut self,
        label: impl Into<String>,
        call: Call,
        launcher: impl Fn(&StepShape) -> Option<Launch> + Send + Sync + 'static,
    ) -> &mut Dispatch {
        let index = self.dispatches.len();
        self.dispatches.push(self.plan.dispatch(label.into(), call, Box::new(launcher)));
        &mut self.dispatches[index]
    }

    /// Keeps the dispatches from `first` on out of the steps that a fused kernel takes.
    fn skip_when(
        &mut self,
        first: usize,
        fused: impl Fn(&StepShape) -> bool + Copy + Send + Sync + 'static,
    ) {
        for dispatch in &mut self.dispatches[first..] {
            let launcher = std::mem::replace(&mut dispatch.launcher, Box::new(|_| None));
            dispatch.launcher = Box::new(move |shape| launcher(shape).filter(|_| !fused(shape)));
        }
    }

    /// A call with the usual number of threads.
    fn call(&self, kernel: &'static str) -> Call {
        Call::new(kernel, self.job.registry.tuning.threads, self.job.registry)
    }

    /// Lets a kernel include `step.wgsl`.
    fn with_step(&self, call: Call) -> Call {
        call.reads("tables", "u32", Resource::Tables)
            .argument("sequence_words", tables::sequence_words(self.job.network))
    }

    fn space(&self, value: Value) -> Space {
        self.program.buffer(value).space
    }

    fn most_rows(&self, value: Value) -> usize {
        self.program.max_rows(self.space(value), self.job.limits)
    }

    fn view(&self, value: impl Into<Option<Value>>) -> Option<View> {
        value.into().map(|value| View { value, stride: self.program.buffer(value).width })
    }

    fn vector<'v>(&mut self, vector: impl Into<Option<&'v Vector>>) -> Option<usize> {
        vector.into().map(|v| self.plan.place((v.as_ptr().addr(), v.len()), || v.to_vec()))
    }

    /// For each number of a padded head: its partner, a signed frequency, an axis and a scale.
    fn rope(&mut self, rope: Option<&Arc<Rope>>, width: usize) -> Option<usize> {
        rope.map(|rope| {
            self.plan.place((Arc::as_ptr(rope).addr(), width), || {
                let mut table = vec![[0.0, 0.0, 0.0, 1.0]; width];
                for turn in &rope.rotations {
                    let axis = turn.axis as f32;
                    table[turn.first] = [turn.second as f32, -turn.frequency, axis, rope.scale];
                    table[turn.second] = [turn.first as f32, turn.frequency, axis, rope.scale];
                }
                table.into_flattened()
            })
        })
    }

    /// The parts that hold those stacks of matrices, which are stored once however often used.
    fn parts(&mut self, sources: Vec<Matrix>, matrices: usize) -> Result<Vec<(usize, Part)>> {
        self.parts_of_at_most(MOST_PART_ROWS, sources, matrices)
    }

    fn parts_of_at_most(
        &mut self,
        rows: usize,
        sources: Vec<Matrix>,
        matrices: usize,
    ) -> Result<Vec<(usize, Part)>> {
        let key = (sources.iter().map(Matrix::id).collect(), matrices);
        if !self.plan.part_ids.contains_key(&key) {
            let first = self.plan.parts.len();
            let most = self.job.registry.binding_bytes.min(self.job.registry.part_bytes);
            self.plan.parts.extend(Part::cut(sources, matrices, most, rows)?);
            self.plan.part_ids.insert(key.clone(), (first..self.plan.parts.len()).collect());
        }
        Ok(self.plan.part_ids[&key].iter().map(|&id| (id, self.plan.parts[id].clone())).collect())
    }
}

fn buffer_use(dispatches: &[Dispatch], variants: &[Variant]) -> BufferUse {
    let mut used = BufferUse::default();
    for dispatch in dispatches {
        for (resource, bound) in dispatch.resources.iter().zip(&variants[dispatch.variant].bindings)
        {
            match (resource, bound.access) {
                (Resource::Buffer(id), Access::Read) => used.reads.push(*id),
                (Resource::Buffer(id), Access::Write) => used.writes.push(*id),
                _ => {}
            }
        }
    }
    used
}
