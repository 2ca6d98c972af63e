//! What a built model asks of a host, and the start of its engine.

use super::refusal::Savings;
use super::{LoadError, Progress, Result};
use crate::vision::Allowance;
use crate::{LoadOptions, MemoryPlan};
use kiln_engine::{DiskModel, DraftLength, Engine};
use kiln_models::Model as Built;
use kiln_models::embedding::{Embedder, Reader};
use kiln_models::speech::Speech;
use kiln_program::{Limits, LoadProgress, MAX_TENTATIVE};
use kiln_runtime::{Demand, Drafting, Error, Footprint, Host, Plan, Processor, Room};

/// The tokenizer's tables. SmolLM2's and Whisper's take about 250.
const TOKENIZER_BYTES_PER_TOKEN: u64 = 320;

/// The grammar engine's trie and lexer, built when a request first needs them.
const GRAMMAR_BYTES_PER_TOKEN: u64 = 200;

/// What the engine will be asked to do.
#[derive(Clone, Copy, Debug)]
pub struct Workload {
    pub sequences: usize,
    /// Also the rows of a prompt that one step can score.
    pub output_rows: usize,
    /// Without a prefix cache, every sequence is given room to fill the context.
    pub prefix_cache: bool,
    /// [`kiln_engine::Options::simulated_acceptance`].
    pub simulated_acceptance: Option<u8>,
}

impl Workload {
    pub fn serving(options: &LoadOptions) -> Self {
        let sequences = options.max_sequences;
        let output_rows = sequences.saturating_add(MAX_TENTATIVE);
        Self { prefix_cache: true, ..Self::uncached(sequences, output_rows) }
    }

    pub fn uncached(sequences: usize, output_rows: usize) -> Self {
        Self { sequences, output_rows, prefix_cache: false, simulated_acceptance: None }
    }

    /// The limits that it would like, before memory has a say.
    pub fn limits(self, built: &Built, options: &LoadOptions, step_rows: usize) -> Limits {
        let Self { sequences, output_rows, .. } = self;
        let (context, kv_format) = (built.context_length, options.kv_cache.0);
        Limits { step_rows, output_rows, sequences, context, kv_format, drafts: true }
    }
}

/// All that a memory plan depends on. It holds no weights and no tokenizer.
pub struct Blueprint {
    pub built: Built,
    pub drafting: Drafting,
    pub options: LoadOptions,
    pub workload: Workload,
}

/// A step's rows as they are read back, and what a Unigram tokenizer's trie takes beyond others.
fn embedder_bytes(embedder: &Embedder, prefill_rows: usize) -> u64 {
    const TRIE_BYTES_PER_TOKEN: usize = 800;
    let (rows, tries) = match &embedder.reader {
        Reader::Encoder(encoder) => (encoder.step_rows, TRIE_BYTES_PER_TOKEN * embedder.vocabulary),
        Reader::Decoder | Reader::Chat(_) => (prefill_rows, 0),
    };
    (2 * rows * embedder.row_width * size_of::<f32>() + tries) as u64
}

impl Blueprint {
    pub fn plan(&self, host: &Host, beside: Footprint) -> Result<Plan> {
        let plan_on = |processor: &Processor| self.plan_on(host, processor, beside);
        plan_on(host.processor())
            .or_else(|error| {
                host.fallback(host.processor(), &error).map_or(Err(error), |cpu| plan_on(&cpu))
            })
            .map_err(|error| self.explain(error))
    }

    /// Takes the plan's bytes, or if they are not free, those of a smaller plan.
    pub fn reserve(&self, host: &Host, plan: Plan) -> Result<(Plan, Room)> {
        match host.reserve(&plan) {
            Ok(room) => Ok((plan, room)),
            Err(_) => self.reserve_on(host, &plan.processor).map_err(|error| self.explain(error)),
        }
    }

    /// Returns the plan that it came to, which is the CPU's if the GPU failed its self-test.
    pub fn start(
        &self,
        host: &Host,
        (plan, room): (Plan, Room),
        disk: &[Option<DiskModel>; 2],
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<(Engine, Plan)> {
        let report = |at| {
            progress(match at {
                LoadProgress::Kernels { done, total } => {
                    Progress::Compiling { done: done as u64, total: total as u64 }
                }
                LoadProgress::WeightBytes { done, total } => Progress::Reading { done, total },
            });
        };
        let start = |(plan, room): (Plan, Room)| {
            progress(Progress::Planned(MemoryPlan::from(&plan)));
            let engine =
                host.start((&plan, room), &self.built.network, &self.drafting, disk, &report)?;
            Ok((engine, plan))
        };
        let processor = plan.processor.clone();
        start((plan, room))
            .or_else(|error| match host.fallback(&processor, &error) {
                Some(cpu) => start(self.reserve_on(host, &cpu)?),
                None => Err(error),
            })
            .map_err(|error| self.explain(error))
    }

    fn reserve_on(
        &self,
        host: &Host,
        processor: &Processor,
    ) -> std::result::Result<(Plan, Room), Error> {
        let plan = self.plan_on(host, processor, host.loaded())?;
        host.reserve(&plan).map(|room| (plan, room))
    }

    fn plan_on(
        &self,
        host: &Host,
        processor: &Processor,
        beside: Footprint,
    ) -> std::result::Result<Plan, Error> {
        let Self { built, drafting, options, workload } = self;
        let images = Allowance::new(built, 0);
        let prefill_rows = options.prefill_tokens.unwrap_or(processor.prefill_rows);
        let text_bytes = (TOKENIZER_BYTES_PER_TOKEN + GRAMMAR_BYTES_PER_TOKEN)
            * built.vocabulary() as u64
            + built.embedder.as_deref().map_or(0, |it| embedder_bytes(it, prefill_rows));
        let demand = Demand {
            network: &built.network,
            draft: if let Drafting::Model(draft) = drafting { Some(draft) } else { None },
            limits: Limits {
                drafts: !matches!(drafting, Drafting::Off),
                ..workload.limits(built, options, prefill_rows)
            },
            engine: kiln_engine::Options {
                prefix_cache: workload.prefix_cache,
                disk_cache: options.disk_cache.is_some() && built.chats(),
                prefill_rows,
                shared_prefill_rows: prefill_rows.div_ceil(4),
                draft_length: options
                    .draft_length
                    .map_or(DraftLength::Measured, DraftLength::Fixed),
                simulated_acceptance: workload.simulated_acceptance,
                ..kiln_engine::Options::default()
            },
            context_was_chosen: options.max_context.is_some(),
            span_rows: built.speech.as_ref().map_or(images.rows, Speech::span_rows),
            two_way_rows: images.two_way_rows,
            sequence_bytes: built.speech.as_ref().map_or(0, |_| kiln_speech::HOST_BYTES),
            host_bytes: &|room| text_bytes + Allowance::new(built, room).host_bytes(),
        };
        host.plan(processor, &demand, beside)
    }

    fn explain(&self, error: Error) -> LoadError {
        let matrices = self.built.network.matrices();
        let float_weights = matrices.iter().any(|matrix| matrix.format().bits() > 8);
        LoadError::of_runtime(error, Savings { float_weights, tower: self.built.vision.is_ok() })
    }
}
