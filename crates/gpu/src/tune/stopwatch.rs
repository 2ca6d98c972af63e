//! Times steps of a network under several tuning tables, which share one copy of its weights.

use crate::GpuDevice;
use crate::backend::Gpu;
use crate::plan::{Job, Plan};
use crate::registry::{Registry, SHORT_ROWS, Tuning};
use kiln_program::{
    Backend, Capacity, KvFormat, Limits, Network, OpProfile, PAGE_TOKENS, PageId, ProgramId,
    Random, Recurrence, Result, Sequence, SlotId, Step, Token, TokenId,
};
use std::time::{Duration, Instant};

/// Long enough that submitting and waiting hardly count.
const TIMING_SECONDS: f64 = 0.02;
const MOST_REPEATS: usize = 64;
/// The clock falls while kernels are compiled, and takes this long to rise.
const WARM_UP: Duration = Duration::from_millis(700);

/// A step: so many sequences, each with so many rows after `depth` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Work {
    pub sequences: usize,
    pub rows: usize,
    pub depth: usize,
}

impl Work {
    fn pages(self) -> usize {
        (self.depth + self.rows).div_ceil(PAGE_TOKENS)
    }

    /// Only a short sequence's rows are all scored, as a draft's are.
    fn scored_rows(self) -> usize {
        if self.rows <= SHORT_ROWS { self.rows } else { 1 }
    }

    pub(crate) fn step(self, network: &Network) -> Step {
        let Self { sequences, rows, depth } = self;
        let sequence = |index: usize| {
            let pages = (index * self.pages()..).take(self.pages()).map(|page| PageId(page as u32));
            let (slot, tentative) = (SlotId(index as u32), self.scored_rows() - 1);
            let (source, replay) = (Some(slot), 0);
            Sequence {
                rows: index * rows..(index + 1) * rows,
                context: depth,
                pages: vec![pages.collect(); network.pools.len()],
                recurrence: Some(Recurrence { source, destination: slot, replay, tentative }),
                ..Sequence::default()
            }
        };
        let (mut random, all) = (Random::new(0), 0..sequences * rows);
        let entries = network.matrices().first().map_or(1, |table| table.rows());
        let scored = all.clone().filter(|row| row % rows >= rows - self.scored_rows());
        Step {
            tokens: all
                .clone()
                .map(|_| Token::Known(TokenId(random.below(entries) as u32)))
                .collect(),
            positions: all.map(|row| [(depth + row % rows) as u32; 3]).collect(),
            sequences: (0..sequences).map(sequence).collect(),
            outputs: scored.map(|row| row as u32).collect(),
            ..Step::default()
        }
    }
}

pub struct Stopwatch<'a> {
    device: &'a GpuDevice,
    network: &'a Network,
    limits: Limits,
    capacity: Capacity,
    /// Owns the buffers that the others share.
    first: Option<Gpu>,
}

/// The network under one table.
pub struct Contender(Gpu);

impl<'a> Stopwatch<'a> {
    /// Has room for any of `works`.
    pub fn new(
        device: &'a GpuDevice,
        network: &'a Network,
        kv_format: KvFormat,
        works: &[Work],
    ) -> Self {
        let most = |size: fn(&Work) -> usize| works.iter().map(size).max().unwrap_or(1);
        let limits = Limits {
            step_rows: most(|work| work.sequences * work.rows),
            output_rows: most(|work| work.sequences * work.scored_rows()),
            sequences: most(|work| work.sequences),
            context: most(|work| work.depth + work.rows),
            kv_format,
            drafts: true,
        };
        let pages = vec![most(|work| work.sequences * work.pages()); network.pools.len()];
        let capacity = Capacity { pages, slots: limits.sequences, media_rows: 0 };
        Self { device, network, limits, capacity, first: None }
    }

    /// About what a race takes: contenders share all but the buffers that they need larger.
    pub(crate) fn bytes(&self) -> Result<u64> {
        let job = Job::new(self.network, &self.limits, &self.device.registry);
        Ok(Plan::new(job)?
            .buffers(job, &self.capacity)
            .into_iter()
            .map(|(_, bytes)| bytes)
            .sum::<u64>()
            * 5
            / 4)
    }

    /// Under the device's table, with some fields replaced by those of a JSON object.
    pub fn load_overridden(&mut self, json: &str) -> Result<Contender> {
        let Registry { tuning, lanes, .. } = &self.device.registry;
        self.load(&tuning.with_overrides(json, *lanes)?)
    }

    pub(crate) fn load(&mut self, tuning: &Tuning) -> Result<Contender> {
        let Self { device, network, limits, capacity, first } = self;
        let registry = Registry { tuning: tuning.clone(), ..device.working_registry() };
        let job = Job::new(network, limits, &registry);
        let load = |other: Option<&Gpu>| {
            let plan = Plan::new(job)?;
            let pipelines = device.pipelines.get(&plan.variants, &|_| {});
            let pipelines =
                pipelines.map_err(|fault| kiln_program::Error::Unsupported(fault.to_string()))?;
            Gpu::load_beside(other, &device.context, job, plan, &pipelines, capacity, &|_| {})
        };
        if first.is_none() {
            *first = Some(load(None)?);
        }
        load(first.as_ref()).map(Contender)
    }

    /// The least seconds that each takes for the work. They take turns, so that a change in the
    /// clock or the load hits all alike.
    pub fn race(
        &self,
        contenders: &mut [Contender],
        work: Work,
        rounds: usize,
    ) -> Result<Vec<f64>> {
        let step = work.step(self.network);
        let mut times = vec![f64::INFINITY; contenders.len()];
        let (start, mut counted) = (Instant::now(), 0);
        while counted < rounds {
            counted += usize::from(start.elapsed() > WARM_UP);
            for (Contender(gpu), time) in contenders.iter_mut().zip(&mut times) {
                let repeats = ((TIMING_SECONDS / *time) as usize).clamp(1, MOST_REPEATS);
                *time = time.min(gpu.time(&step, repeats)?);
            }
        }
        Ok(times)
    }

    /// The seconds of one step, at whatever clock.
    pub(crate) fn glance(&self, Contender(gpu): &mut Contender, work: Work) -> Result<f64> {
        gpu.time(&work.step(self.network), 1)
    }

    pub fn profile(&self, Contender(gpu): &mut Contender, work: Work) -> Result<Vec<OpProfile>> {
        gpu.start_profile();
        gpu.forward(ProgramId::DECODER, &work.step(self.network))?;
        Ok(gpu.finish_profile())
    }
}
