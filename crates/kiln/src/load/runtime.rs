//! Loads built networks within a memory plan, and starts their engine.

use super::{Drafting, Processor};
use crate::memory::{Budget, Demand, Fit, FitError};
use crate::vision::Allowance;
use crate::{Error, LoadOptions, MemoryPlan, Progress, Result, speech};
use kiln_engine::{Drafter, Engine, ModelDrafter, NgramDrafter, StartError};
use kiln_models::Model as Built;
use kiln_models::speech::Speech;
use kiln_program::{Capacity, Limits, LoadProgress, MAX_TENTATIVE, Network};

/// What the engine will be asked to do.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Workload {
    pub sequences: usize,
    /// Also the rows of a prompt that one step can score.
    pub output_rows: usize,
    /// Without a prefix cache, every sequence is given room to fill the context.
    pub prefix_cache: bool,
}

impl Workload {
    pub fn serving(options: &LoadOptions) -> Self {
        let sequences = options.max_sequences;
        Self { sequences, output_rows: sequences.saturating_add(MAX_TENTATIVE), prefix_cache: true }
    }

    /// The limits that it would like, before memory has a say.
    pub fn limits(self, built: &Built, options: &LoadOptions, step_rows: usize) -> Limits {
        let Self { sequences, output_rows, .. } = self;
        let (context, kv_format) = (built.context_length, options.kv_cache.0);
        Limits { step_rows, output_rows, sequences, context, kv_format, drafts: true }
    }
}

pub(crate) struct Runtime {
    pub engine: Engine,
    pub plan: MemoryPlan,
    pub device: String,
    pub fallbacks: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
enum Failure {
    #[error(transparent)]
    Device(#[from] kiln_program::Error),
    #[error("{0}")]
    Memory(String),
    #[error(transparent)]
    Engine(#[from] StartError),
}

impl From<FitError> for Failure {
    fn from(error: FitError) -> Self {
        match error {
            FitError::Device(error) => Self::Device(error),
            FitError::TooLarge(advice) => Self::Memory(advice),
        }
    }
}

impl Runtime {
    pub fn start(
        built: &Built,
        drafting: &Drafting,
        options: &LoadOptions,
        workload: Workload,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Self> {
        let start =
            |processor| Self::start_on(processor, built, drafting, options, workload, progress);
        let processor = Processor::open(options)?;
        let provisional = processor.provisional;
        match start(processor) {
            Err(Failure::Device(kiln_program::Error::Unsupported(cause))) if provisional => {
                let cause = format!("the GPU cannot run this model: {cause}");
                start(Processor::cpu_because(&cause, options))
            }
            outcome => outcome,
        }
        .map_err(Error::load)
    }

    fn start_on(
        processor: Processor,
        built: &Built,
        drafting: &Drafting,
        options: &LoadOptions,
        workload: Workload,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Self, Failure> {
        let (device, network) = (&*processor.device, &built.network);
        let draft = if let Drafting::Model(draft) = drafting { Some(draft) } else { None };
        let mut budget = Budget::measure(device.memory(), options);
        let images = Allowance::new(built, budget.ceiling);
        budget.process = budget.process.saturating_add(images.host_bytes());
        let prefill_rows = options.prefill_tokens.unwrap_or(processor.prefill_rows);
        let allowances = |ceiling| {
            let reserved = (options.reserved_under)(ceiling).max(options.reserved_memory);
            Allowance::new(built, ceiling).host_bytes().saturating_add(reserved)
        };
        let demand = Demand {
            device,
            network,
            draft,
            limits: Limits {
                drafts: !matches!(drafting, Drafting::Off),
                ..workload.limits(built, options, prefill_rows)
            },
            engine: kiln_engine::Options {
                prefix_cache: workload.prefix_cache,
                prefill_rows,
                shared_prefill_rows: prefill_rows.div_ceil(4),
                ..kiln_engine::Options::default()
            },
            context_was_chosen: options.max_context.is_some(),
            span_rows: built.speech.as_ref().map_or(images.rows, Speech::span_rows),
            two_way_rows: images.two_way_rows,
            sequence_bytes: built.speech.as_ref().map_or(0, |_| speech::HOST_BYTES),
            has_tower: built.vision.is_ok(),
            allowances: &allowances,
        };
        let Fit { limits, capacities, plan } = demand.fit(&budget)?;
        progress(Progress::Planned(plan.clone()));

        let load = |network: &Network, capacity: &Capacity| {
            device.load(network, &limits, capacity, &|at| {
                progress(match at {
                    LoadProgress::Kernels { done, total } => {
                        Progress::Compiling { done: done as u64, total: total as u64 }
                    }
                    LoadProgress::WeightBytes { done, total } => Progress::Reading { done, total },
                });
            })
        };
        let drafter: Option<Box<dyn Drafter>> = match drafting {
            Drafting::Off => None,
            Drafting::Ngram => Some(Box::new(NgramDrafter::default())),
            #[cfg(feature = "internal-tools")]
            Drafting::Given(make) => Some(make()),
            Drafting::Model(draft) => {
                let backend = load(draft, &capacities[1])?;
                Some(Box::new(ModelDrafter::new(
                    backend,
                    draft,
                    limits,
                    &capacities[1],
                    network,
                    None,
                )?))
            }
        };
        let (backend, capacity) = (load(network, &capacities[0])?, capacities[0].clone());
        let engine =
            Engine::start(backend, network, limits, capacity, demand.engine, drafter, None)?;
        let fallbacks = processor.fallback.iter().cloned().chain(device.fallbacks()).collect();
        Ok(Self { engine, plan, device: device.description(), fallbacks })
    }
}
