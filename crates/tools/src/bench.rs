//! Measures speed through the real scheduler and sampler, with no prefix cache. Drafts gain nothing,
//! or as much as they are told to.

mod drafts;
mod whisper;

use drafts::WrongDrafter;
use kiln::internal::{Blueprint, Workload, build};
use kiln::{Error, Host, LoadOptions, Progress, Result, Sampling};
use kiln_engine::{Engine, Event, Request, Sink, Ticket};
use kiln_models::speech::{Speech, Whisper};
use kiln_program::{MAX_TENTATIVE, OpProfile, Peak, Pool, Random, TokenId};
use kiln_runtime::{Drafting, Processor};
use std::collections::HashSet;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

/// An idle GPU's clock takes about this long to rise.
const WARM_UP: Duration = Duration::from_secs(1);

const WARM_UP_TOKENS: usize = 128;

/// Prefills are shared with decoding streams in chunks of at least this many rows.
const SMALLEST_CHUNK: usize = 32;

/// The steps by which the engine may be ahead of the thread that counts its tokens.
const LEAD: usize = 256;

/// A part of 0 tokens is skipped.
#[derive(Clone, Debug)]
pub struct Workloads {
    pub prefill: usize,
    pub decode: usize,
    /// The tokens in each stream's cache when decoding starts.
    pub depth: usize,
    pub streams: usize,
    /// The wrong tokens that each stream drafts in every step. With 0 it only looks for a match.
    pub wrong_drafts: Option<usize>,
    /// Runs the MTP head, and lets so many of its tokens in a hundred pass.
    pub acceptance: Option<u8>,
    pub sampling: Sampling,
    pub repetitions: usize,
    pub profile: bool,
}

#[derive(Clone, Debug)]
pub struct Measurement {
    /// The median of the repetitions, summed over the streams.
    pub tokens_per_second: f64,
    /// From one more run, if it was asked for.
    pub profile: Vec<OpProfile>,
}

pub struct Bench {
    engine: Engine,
    processor: Processor,
    work: Workloads,
    vocabulary: usize,
    random: Random,
    /// It is measured by the window, in place of prefill and decode.
    whisper: Option<Arc<Whisper>>,
}

impl Bench {
    pub fn load(
        name: &str,
        options: &LoadOptions,
        mut work: Workloads,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Self> {
        let package = super::checkpoint_or_shape(name, progress)?;
        let mut built = build(&package, options)?;
        if work.acceptance.is_some() {
            built = drafts::with_mtp_head(&package, options, built.vision.is_err())?;
        }
        if built.embedder.is_some() {
            return Err(Error::Load(
                "an embedding model has no prefill or decoding to time".into(),
            ));
        }
        let mut whisper = None;
        if let Some(Speech::Whisper(model)) = &built.speech {
            if work.wrong_drafts.is_some() {
                return Err(Error::Load("Whisper does not speculate".into()));
            }
            (whisper, work.prefill, work.depth) = (Some(model.clone()), 0, 0);
        }
        // Streams whose drafts pass more often run ahead of the one that is counted.
        let lead = if work.streams > 1 { work.decode } else { 0 };
        let drafted =
            work.acceptance.map_or(work.wrong_drafts.unwrap_or(0), |_| lead + MAX_TENTATIVE);
        let decoded =
            if work.decode == 0 { 0 } else { work.depth.saturating_add(work.decode + drafted) };
        let needed = work.prefill.max(decoded).saturating_add(2);
        if needed > built.context_length {
            let context = built.context_length;
            return Err(Error::Load(format!(
                "the benchmark needs {needed} tokens, and the context is {context}"
            )));
        }
        // Early streams decode on while the later ones read their prompts.
        let head_start = (work.streams - 1) * work.depth.div_ceil(SMALLEST_CHUNK);
        built.context_length = built.context_length.min(needed + head_start);
        let mut options = options.clone();
        options.max_context = Some(built.context_length);
        options.draft_length = work.wrong_drafts.or(options.draft_length);
        let drafted_rows = match options.draft_length {
            Some(length) => work.streams * length,
            None => work.acceptance.map_or(0, |_| MAX_TENTATIVE),
        };
        let workload = Workload {
            simulated_acceptance: work.acceptance,
            ..Workload::uncached(work.streams, work.streams + drafted_rows)
        };
        let drafting = match (work.acceptance, work.wrong_drafts) {
            (Some(_), _) => Drafting::Head { with_lookup: false },
            (None, Some(_)) => Drafting::Given(Box::new(|| Box::<WrongDrafter>::default())),
            (None, None) => Drafting::Off,
        };
        let fills_a_window = built
            .network
            .pools
            .iter()
            .any(|it| matches!(*it, Pool::Window(size) if size <= decoded));
        let (host, vocabulary) = (Host::for_one_model(&options)?, built.network.vocabulary());
        let (host, blueprint) = (host.runtime(), Blueprint { built, drafting, options, workload });
        let reserved = blueprint.reserve(host, blueprint.plan(host, host.loaded())?)?;
        let (engine, started) = blueprint.start(host, reserved, &[None, None], progress)?;
        let plan = kiln::MemoryPlan::from(&started);
        if plan.context_length < needed
            || plan.sequences < work.streams
            || fills_a_window && started.breakdown.long_sequences < work.streams
            || started.breakdown.cache_tokens < work.streams * decoded
        {
            let streams = work.streams;
            return Err(Error::Load(format!(
                "{streams} streams of {needed} tokens do not fit in {plan}"
            )));
        }
        Ok(Self {
            engine,
            processor: started.processor,
            work,
            vocabulary,
            random: Random::new(0),
            whisper,
        })
    }

    pub fn device(&self) -> String {
        self.processor.device.description()
    }

    /// The drafted tokens, the accepted ones and the steps so far, warm-up included.
    pub fn drafts(&self) -> [u64; 3] {
        let stats = self.engine.stats();
        [stats.drafted_tokens, stats.accepted_tokens, stats.steps]
    }

    /// The device's limits.
    pub fn peak(&self) -> Option<Peak> {
        self.processor.device.peak()
    }

    /// Counts from the submission of one prompt until its first token.
    pub fn prefill(&mut self) -> Result<Option<Measurement>> {
        let tokens = self.work.prefill;
        self.measure(tokens, |bench, run| {
            let tokens = if run == Run::WarmUp { tokens.min(WARM_UP_TOKENS) } else { tokens };
            let prompts = vec![bench.prompt(tokens)];
            if run == Run::Profiled {
                bench.engine.start_profile();
            }
            let start = Instant::now();
            let (_, first) = bench.start(prompts, 1, LEAD)?.next_token()?;
            Ok(tokens as f64 / (first - start).as_secs_f64())
        })
    }

    /// Counts from the moment when every stream has read its prompt.
    pub fn decode(&mut self) -> Result<Option<Measurement>> {
        let Workloads { decode, depth, streams, .. } = self.work;
        self.measure(if self.whisper.is_some() { 0 } else { decode }, |bench, run| {
            let (decode, depth) =
                if run == Run::WarmUp { (decode.min(8), 1) } else { (decode, depth) };
            let prompts = (0..streams).map(|_| bench.prompt(depth.max(1))).collect();
            // With a lead, the steps could all be over before the profile starts.
            let lead = if run == Run::Profiled { 0 } else { LEAD };
            let running = bench.start(prompts, usize::MAX, lead)?;
            let mut waiting: HashSet<usize> = (0..streams).collect();
            let (last, start) = loop {
                let (stream, time) = running.next_token()?;
                if waiting.remove(&stream) && waiting.is_empty() {
                    break (stream, time);
                }
            };
            if run == Run::Profiled {
                bench.engine.start_profile();
            }
            let (mut tokens, mut steps, mut end) = (0, 0, start);
            while steps < decode {
                let (stream, time) = running.next_token()?;
                (tokens, steps, end) = (tokens + 1, steps + usize::from(stream == last), time);
            }
            Ok(f64::from(tokens) / (end - start).as_secs_f64())
        })
    }

    fn measure(
        &mut self,
        tokens: usize,
        run: impl Fn(&mut Self, Run) -> Result<f64>,
    ) -> Result<Option<Measurement>> {
        if tokens == 0 {
            return Ok(None);
        }
        let start = Instant::now();
        while start.elapsed() < WARM_UP {
            run(self, Run::WarmUp)?;
        }
        let timed =
            (0..self.work.repetitions).map(|_| self.settle().and_then(|_| run(self, Run::Timed)));
        let mut rates = timed.collect::<Result<Vec<_>>>()?;
        rates.sort_by(f64::total_cmp);
        let mut profile = Vec::new();
        if self.work.profile {
            self.settle()?;
            run(self, Run::Profiled)?;
            profile = self.engine.finish_profile()?;
        }
        Ok(Some(Measurement { tokens_per_second: rates[(rates.len() - 1) / 2], profile }))
    }

    /// Waits out the steps of cancelled streams, which would count against the next run.
    fn settle(&mut self) -> Result<()> {
        if self.whisper.is_some() {
            return Ok(());
        }
        let prompts = vec![self.prompt(1)];
        self.start(prompts, 1, LEAD)?.next_token().map(drop)
    }

    fn prompt(&mut self, tokens: usize) -> Vec<TokenId> {
        (0..tokens).map(|_| TokenId(self.random.below(self.vocabulary) as u32)).collect()
    }

    fn start(&self, prompts: Vec<Vec<TokenId>>, max_tokens: usize, lead: usize) -> Result<Streams> {
        let (sender, tokens) = mpsc::sync_channel(lead * prompts.len());
        let request = |(stream, prompt): (usize, Vec<TokenId>)| {
            let sender = sender.clone();
            let sink: Sink = Box::new(move |event| {
                // The receiver is gone once the measurement has enough.
                let _ = match event {
                    Event::Token(_) => sender.send(Ok((stream, Instant::now()))),
                    Event::Failed(failure) => sender.send(Err(failure.into())),
                    _ => Ok(()),
                };
            });
            let (sampling, seed) = (self.work.sampling.clone(), stream as u64);
            (
                Request { prompt: prompt.into(), max_tokens, sampling, seed, ..Request::default() },
                sink,
            )
        };
        let requests = prompts.into_iter().enumerate().map(request).collect();
        Ok(Streams { tokens, _tickets: self.engine.submit_all(requests)? })
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Run {
    WarmUp,
    Timed,
    Profiled,
}

struct Streams {
    /// Which stream got a token, and when.
    tokens: mpsc::Receiver<Result<(usize, Instant)>>,
    _tickets: Vec<Ticket>,
}

impl Streams {
    fn next_token(&self) -> Result<(usize, Instant)> {
        self.tokens.recv().map_err(|_| Error::Failed("a stream ran out of context".into()))?
    }
}
