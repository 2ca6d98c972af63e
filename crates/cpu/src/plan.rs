//! The size of everything that a backend holds. Its costs and its allocations both come from here.

use crate::cache::Layout;
use crate::kernels::delta::Head;
use crate::memory::{LINE_FLOATS, REGION_SLACK};
use crate::ops::heads::Angles;
use crate::ops::store::PageRows;
use crate::ops::{attention, convolution, delta, experts, projection};
use crate::threads::STACK_BYTES;
use crate::weights::Weights;
use kiln_program::op::Op;
use kiln_program::pick::HostPicks;
use kiln_program::{
    BufferUse, Capacity, Costs, Limits, MAX_TENTATIVE, Network, Program, Space, State, Storage,
};

const FLOAT: usize = size_of::<f32>();

/// A generous bound on what one op takes in the backend's copy of the network and in its lists.
const NODE_BYTES: usize = 1024;

#[derive(Default)]
pub struct Plan {
    /// For each program, where each of its buffers starts among the activations.
    pub starts: Vec<Vec<usize>>,
    /// In floats. Programs take turns, so they share them.
    pub activations: usize,
    /// Floats for each thread.
    pub scratch: usize,
    /// The most rows in a step of any program.
    pub step_rows: usize,
    pub projections: projection::Room,
    pub attention: attention::Room,
    pub caches: Vec<Layout>,
    /// For each state, the floats of one slot.
    pub slots: Vec<usize>,
}

pub fn delta_head(state: State) -> Head {
    let (State::Delta { key_width, value_width, .. } | State::Scan { key_width, value_width, .. }) =
        state
    else {
        unreachable!("the builder checked the state");
    };
    Head { key_width, value_width, recalls: matches!(state, State::Delta { .. }) }
}

impl Plan {
    pub fn new(network: &Network, limits: &Limits) -> Self {
        let tentative = if limits.drafts { MAX_TENTATIVE } else { 0 };
        let slot = |&state: &State| match state {
            State::Convolution { channels, taps } => {
                convolution::slot_floats(channels, taps, tentative)
            }
            State::Delta { value_heads, .. } | State::Scan { value_heads, .. } => {
                value_heads * delta::slot_floats(delta_head(state), tentative)
            }
        };
        let layout = |cache| Layout::new(cache, network, limits.kv_format);
        let mut plan = Self {
            scratch: Weights::scratch(network).max(crate::picks::scratch(network.vocabulary())),
            caches: network.caches.iter().map(layout).collect(),
            slots: network.states.iter().map(slot).collect(),
            ..Self::default()
        };
        for program in &network.programs {
            plan.step_rows = plan.step_rows.max(program.max_rows(Space::Step, limits));
            plan.place_buffers(program, limits);
            for node in &program.nodes {
                let space = node.output.map_or(Space::Step, |output| program.buffer(output).space);
                let context = program.step_rows.unwrap_or(limits.context);
                let step =
                    [program.max_rows(space, limits), program.max_sequences(limits), context];
                let scratch = plan.fit(&node.op, network, step);
                plan.scratch = plan.scratch.max(scratch);
            }
        }
        plan
    }

    fn place_buffers(&mut self, program: &Program, limits: &Limits) {
        let uses: Vec<_> = program.nodes.iter().map(BufferUse::from).collect();
        let storage = Storage::plan(program, &uses, |id| {
            let buffer = program.buffers[id.index()];
            // One row even in an empty space, so that every column has a place.
            (program.max_rows(buffer.space, limits).max(1) * buffer.width)
                .next_multiple_of(LINE_FLOATS)
        });
        let start = |home: &Option<usize>| storage.sizes[..home.unwrap_or(0)].iter().sum();
        self.starts.push(storage.homes.iter().map(start).collect());
        self.activations = self.activations.max(storage.sizes.iter().sum());
    }

    /// Makes room for an op in a step of that many rows, sequences and tokens of context, and
    /// returns the scratch that it needs.
    fn fit(&mut self, op: &Op, network: &Network, step @ [rows, ..]: [usize; 3]) -> usize {
        let mut project = |matrix, inputs_in_a_row: usize, runs| {
            self.projections.fit(matrix, rows * inputs_in_a_row, runs);
            projection::SCRATCH
        };
        match op {
            Op::Linear(op) => project(&op.projection.main.weight, 1, 1),
            Op::HeadLinear(op) => project(&op.weight, op.heads, op.heads),
            Op::ExpertLinear(op) => project(&op.projection.main.weight, op.chosen(), op.experts),
            Op::Attention(op) => {
                let layout = &self.caches[op.cache.index()];
                self.attention.fit(op, layout, step);
                attention::scratch(layout)
            }
            Op::StoreKv(op) => self.caches[op.cache.index()].keys.width,
            Op::Norm(op) => op.input.width,
            Op::Route(op) => experts::route_scratch(op),
            Op::CausalConvolution(op) => convolution::scratch(op),
            Op::GatedDelta(op) => delta::scratch(delta_head(network.states[op.state.index()])),
            Op::SelectiveScan(op) => delta::scratch(delta_head(network.states[op.state.index()])),
            Op::IndexScores(op) => op.query.width,
            Op::SelectGroups(op) => op.scores.width,
            Op::Embed(_)
            | Op::EmbedNgrams(_)
            | Op::MergeStreams(_)
            | Op::SpreadStreams(_)
            | Op::Elementwise(_)
            | Op::Combine(_)
            | Op::GatherRows(_)
            | Op::StoreMedia(_)
            | Op::SpliceMedia(_) => 0,
        }
    }

    pub fn costs(&self, network: &Network, limits: &Limits, threads: usize) -> Costs {
        let mut page = vec![0; network.pools.len()];
        for layout in &self.caches {
            page[layout.shape.pool.index()] += layout.page_bytes() as u64;
        }
        let nodes = || network.programs.iter().flat_map(|program| &program.nodes);
        let transposed = nodes().map(|node| match &node.op {
            Op::CausalConvolution(op) => op.weight.len() * FLOAT,
            _ => 0,
        });
        let angles = |program| Angles::bytes(program, program.max_rows(Space::Step, limits));
        let activations = (self.activations + threads * self.scratch) * FLOAT
            + network.programs.iter().map(angles).sum::<usize>()
            + self.step_rows * size_of::<PageRows>()
            + self.projections.bytes()
            + self.attention.bytes();
        // Beside those that are counted here: weights, activations, media, and four in the rooms.
        let regions = 7 + threads + self.caches.len() + self.slots.len();
        let host = regions * REGION_SLACK + threads * STACK_BYTES + nodes().count() * NODE_BYTES;
        let unlimited = u32::MAX as usize;
        Costs {
            weights: (Weights::size(network) + transposed.sum::<usize>()) as u64,
            activations: activations as u64,
            host: host as u64 + HostPicks::bytes(limits.output_rows, network.vocabulary()),
            slot: (self.slots.iter().sum::<usize>() * FLOAT) as u64,
            media_row: (network.media_width * FLOAT) as u64,
            max: Capacity {
                pages: vec![unlimited; page.len()],
                slots: unlimited,
                media_rows: unlimited,
            },
            page,
        }
    }
}
