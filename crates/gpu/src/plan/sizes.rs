//! The size of every buffer, known before any exists.

use super::cache::CacheLayout;
use super::recurrent::slot_floats;
use super::{Call, Dispatch, Job, Launch, Plan, Resource};
use crate::weights::{self, Part};
use kiln_program::pick::MAX_EDITS;
use kiln_program::{CacheId, Capacity, Costs, Program, Space, StateId, Value};

/// Steps and picks that may be submitted and not yet done.
pub const STEPS_IN_FLIGHT: usize = 3;
pub const PICKS_IN_FLIGHT: usize = 2;
/// The fixed part of a pick's request.
pub const REQUEST_WORDS: usize = 9;
/// What each read-back needs for the count of command buffers.
pub const TALLY_BYTES: u64 = 4;
/// Large and odd, so that a stale token in a read-back does not pass for the count.
pub const TALLY_STRIDE: u32 = 0x9e37_79b1;
/// An allowance for the driver, its compiler and the pipelines.
const DRIVER_BYTES: u64 = 192 << 20;

/// Which count of a [`Capacity`] a buffer grows with.
#[derive(Clone, Copy)]
pub enum Unit {
    Page(usize),
    Slot,
    MediaRow,
}

impl Unit {
    fn count(self, capacity: &mut Capacity) -> &mut usize {
        match self {
            Self::Page(pool) => &mut capacity.pages[pool],
            Self::Slot => &mut capacity.slots,
            Self::MediaRow => &mut capacity.media_rows,
        }
    }
}

impl Job<'_> {
    /// The buffers that grow with the capacity, and their bytes for each unit.
    pub fn stores(self) -> Vec<(Resource, Unit, u64)> {
        let Self { network, limits, .. } = self;
        let mut stores = vec![(Resource::Media, Unit::MediaRow, 4 * network.media_width as u64)];
        for (id, cache) in (0..).zip(&network.caches) {
            let bytes = CacheLayout::new(network, limits, cache).page_bytes() as u64;
            stores.push((Resource::Cache(CacheId(id)), Unit::Page(cache.pool.index()), bytes));
        }
        for (id, state) in (0..).zip(&network.states) {
            let [own, saved] = slot_floats(state).map(|floats| 4 * floats as u64);
            stores.push((Resource::State(StateId(id)), Unit::Slot, own));
            if limits.drafts {
                stores.push((Resource::Saved(StateId(id)), Unit::Slot, saved));
            }
        }
        stores
    }

    /// The bytes of the largest set of inputs, and of the largest kept value.
    pub fn transfer_bytes(self) -> [u64; 2] {
        let bytes = |program: &Program, &value: &Value| {
            let buffer = program.buffer(value);
            4 * (program.max_rows(buffer.space, self.limits) * buffer.width) as u64
        };
        let programs = self.network.programs.iter();
        let inputs = programs.clone().map(|p| p.inputs.iter().map(|v| bytes(p, v)).sum());
        let kept = programs.flat_map(|p| p.kept.iter().map(move |value| bytes(p, value)));
        [inputs.max().unwrap_or(0), kept.max().unwrap_or(0)]
    }

    /// The most that a pick reads back: each row's token and logits.
    pub fn outcome_bytes(self) -> u64 {
        4 * (self.limits.output_rows * (1 + self.network.vocabulary())) as u64
    }
}

impl Plan {
    pub(super) fn plan_picks(&mut self, job: Job) {
        let (vocabulary, rows) = (job.network.vocabulary(), job.limits.output_rows);
        let request_words = REQUEST_WORDS + 3 * MAX_EDITS.min(vocabulary) + vocabulary.div_ceil(32);
        self.reserve(Resource::Requests, rows * request_words);
        self.reserve(Resource::Picked, rows);
        for (index, program) in job.network.programs.iter().enumerate() {
            let home = program.logits.map(|logits| self.programs[index].home(logits));
            self.programs[index].pick = home.map(|home| self.pick_from(job, home));
        }
    }

    fn pick_from(&mut self, job: Job, logits: Resource) -> Dispatch {
        let vocabulary = job.network.vocabulary();
        let threads = job.registry.tuning.wide_threads;
        let call = Call::new("pick", threads, job.registry)
            .number("request_words", REQUEST_WORDS)
            .number("unroll", threads.div_ceil(128))
            .writes("logits", "f32", logits)
            .writes("requests", "u32", Resource::Requests)
            .writes("picked", "u32", Resource::Picked)
            .argument("vocabulary", vocabulary);
        let launcher = Box::new(move |shape: &crate::tables::StepShape| {
            let rows = Some(shape.rows(Space::Outputs)).filter(|&rows| rows > 0)?;
            Some(Launch { grid: [rows, 1, 1], bytes: 4 * rows * vocabulary, ..Launch::default() })
        });
        self.dispatch("pick".into(), call, launcher)
    }

    pub(super) fn plan_tally(&mut self, job: Job) {
        self.reserve(Resource::Tally, 1);
        let call = Call::new("tally", job.registry.lanes, job.registry)
            .number("stride", TALLY_STRIDE as usize)
            .writes("tally", "u32", Resource::Tally);
        self.tally = Some(self.dispatch("tally".into(), call, Box::new(|_| None)));
    }

    /// Every buffer that kernels bind, and its bytes.
    pub fn buffers(&self, job: Job, capacity: &Capacity) -> Vec<(Resource, u64)> {
        let mut capacity = capacity.clone();
        let weights = self.parts.iter().enumerate();
        let stores = job.stores().into_iter();
        (weights.map(|(index, part)| (Resource::Weights(index), part.bytes())))
            .chain(self.scratch.clone())
            .chain(stores.map(|(id, unit, bytes)| (id, bytes * *unit.count(&mut capacity) as u64)))
            .collect()
    }

    pub fn costs(&self, job: Job) -> Costs {
        let (pools, most) = (job.network.pools.len(), u32::MAX as usize);
        let mut costs = Costs {
            weights: self.parts.iter().map(Part::bytes).sum(),
            activations: self.scratch.values().sum(),
            host: DRIVER_BYTES + weights::host_bytes(&self.parts).max(self.staging_bytes(job)),
            page: vec![0; pools],
            max: Capacity { pages: vec![most; pools], slots: most, media_rows: most },
            ..Costs::default()
        };
        for (_, unit, bytes) in job.stores() {
            *match unit {
                Unit::Page(pool) => &mut costs.page[pool],
                Unit::Slot => &mut costs.slot,
                Unit::MediaRow => &mut costs.media_row,
            } += bytes;
            let most = unit.count(&mut costs.max);
            *most = (job.registry.binding_bytes / bytes.max(1)).min(*most as u64) as usize;
        }
        costs
    }

    /// The rings, and the host's copy of what passes through them.
    fn staging_bytes(&self, job: Job) -> u64 {
        let bytes = |resource| self.scratch.get(&resource).copied().unwrap_or(0);
        let [inputs, kept] = job.transfer_bytes();
        (STEPS_IN_FLIGHT as u64 + 1) * bytes(Resource::Tables)
            + (PICKS_IN_FLIGHT as u64 + 1) * (bytes(Resource::Requests) + job.outcome_bytes())
            + inputs
            + 2 * kept
    }
}
