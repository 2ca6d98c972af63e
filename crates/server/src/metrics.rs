//! What `/metrics` reports. The released names add up all the models, and those that start with
//! `kiln_model_` tell them apart.

use std::time::Duration;

use kiln::{DiskStats, MemoryPlan, Stats};
use prometheus::core::Collector;
use prometheus::{
    Counter, CounterVec, Gauge, GaugeVec, Histogram, HistogramOpts, IntCounterVec, Opts, Registry,
    Result, TextEncoder,
};

use crate::models::{History, Models};
use crate::record::Record;

/// In seconds.
const BUCKETS: [f64; 15] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

/// One model at the time of a scrape.
struct Sample {
    name: String,
    stats: Stats,
    disk: DiskStats,
    plan: Option<MemoryPlan>,
    history: History,
    /// Requests that wait for it to be loaded.
    in_line: usize,
}

/// A name, its help, and a model's part in it. Names that end in `_total` are counters.
type Series = (&'static str, &'static str, fn(&Sample) -> u64);

#[rustfmt::skip]
const SUMMED: &[Series] = &[
    ("requests_running", "Sequences in the batch.", |it| it.stats.running as u64),
    ("requests_waiting", "Sequences in the queue.", |it| (it.stats.waiting + it.in_line) as u64),
    ("cache_pages", "All pages.", |it| it.stats.pages.total as u64),
    ("cache_pages_used", "Pages that running requests hold.", |it| it.stats.pages.used as u64),
    ("cache_pages_cached", "Pages kept for later requests.", |it| it.stats.pages.cached as u64),
    ("cache_slots", "All slots for recurrent state.", |it| it.stats.slots.total as u64),
    ("cache_slots_used", "Slots that running requests hold.", |it| it.stats.slots.used as u64),
    ("cache_slots_cached", "Slots kept for later requests.", |it| it.stats.slots.cached as u64),
    ("memory_weights_bytes", "The weights' part of the plan.", |it| it.planned(|p| p.weight_bytes)),
    ("memory_cache_bytes", "The cache's part of the plan.", |it| it.planned(|p| p.cache_bytes)),
    ("prompt_tokens_total", "Prompt tokens, cached or not.", |it| it.stats.prompt_tokens),
    ("prefix_cache_hit_tokens_total", "Prompt tokens from the cache.", |it| it.stats.cached_tokens),
    ("generated_tokens_total", "Tokens of replies.", |it| it.stats.generated_tokens),
    ("draft_tokens_total", "Tokens that speculation proposed.", |it| it.stats.drafted_tokens),
    ("draft_tokens_accepted_total", "Proposals that were kept.", |it| it.stats.accepted_tokens),
    ("preemptions_total", "Sequences set aside for lack of cache.", |it| it.stats.preemptions),
    ("steps_total", "Steps of the decoder.", |it| it.stats.steps),
    ("encoder_steps_total", "Steps of the image or audio encoder.", |it| it.stats.encoder_steps),
    ("disk_cache_hits_total", "Prompts of which a part was restored.", |it| it.disk.hits),
    ("disk_cache_misses_total", "Prompts that the disk did nothing for.", |it| it.disk.misses),
    ("disk_cache_restored_tokens_total", "Tokens of restored pages.", |it| it.disk.restored_tokens),
    ("disk_cache_read_bytes_total", "Bytes that restores read.", |it| it.disk.read_bytes),
    ("disk_cache_written_bytes_total", "Bytes that were written.", |it| it.disk.written_bytes),
    ("disk_cache_written_snapshots_total", "Snapshots among them.", |it| it.disk.written_snapshots),
];

const BY_MODEL: &[Series] = &[
    ("loaded", "Whether it is loaded.", |it| it.plan.is_some().into()),
    ("memory_bytes", "What it holds under the ceiling.", |it| it.planned(|p| p.model_bytes)),
    ("loads_total", "How often it was loaded.", |it| it.history.loads),
    ("failed_loads_total", "How often it failed to load.", |it| it.history.failed_loads),
];

impl Sample {
    fn planned(&self, bytes: fn(&MemoryPlan) -> u64) -> u64 {
        self.plan.as_ref().map_or(0, bytes)
    }
}

/// What only the server knows. The rest is read from the models at each scrape.
pub struct Metrics {
    by_status: IntCounterVec,
    queued: Histogram,
    first_token: Histogram,
    per_token: Histogram,
    total: Histogram,
}

impl Default for Metrics {
    fn default() -> Self {
        const FIXED: &str = "the names and buckets are fixed";
        let histogram = |name, help| {
            let options = HistogramOpts::from(options(name, help)).buckets(BUCKETS.into());
            Histogram::with_opts(options).expect(FIXED)
        };
        let requests = options("requests_total", "Requests, apart from successful reads.");
        Self {
            by_status: IntCounterVec::new(requests, &["status"]).expect(FIXED),
            queued: histogram("queue_time_seconds", "From arrival until the engine begins."),
            first_token: histogram("time_to_first_token_seconds", "From arrival until output."),
            per_token: histogram("time_per_output_token_seconds", "A request's mean pace."),
            total: histogram("request_duration_seconds", "From arrival until the end."),
        }
    }
}

impl Metrics {
    pub fn count(&self, status: u16, record: &Record, total: Duration) {
        self.by_status.with_label_values(&[status.to_string()]).inc();
        for (histogram, time) in [
            (&self.queued, record.admitted),
            (&self.first_token, record.first_token),
            (&self.per_token, record.time_per_token(total)),
            (&self.total, record.admitted.and(Some(total))),
        ] {
            time.inspect(|time| histogram.observe(time.as_secs_f64()));
        }
    }

    /// In Prometheus's text format.
    pub fn report(&self, models: &Models) -> Result<String> {
        let samples: Vec<_> = (models.entries().iter())
            .map(|entry| {
                let history = entry.history();
                let plan = history.loaded.as_ref().map(|model| model.memory_plan().clone());
                let (name, in_line) = (entry.offer().name.clone(), models.status(entry).waiting);
                Sample {
                    name,
                    stats: history.stats(),
                    disk: history.disk_stats(),
                    plan,
                    history,
                    in_line,
                }
            })
            .collect();
        let sum = |part: fn(&Sample) -> u64| samples.iter().map(part).sum::<u64>() as f64;
        let usage =
            sum(|it| it.stats.pages.used as u64) / sum(|it| it.stats.pages.total as u64).max(1.0);
        let host = models.host();
        let restoring = sum(|it| it.disk.restore_time.as_micros() as u64) / 1e6;
        let derived = [
            ("disk_cache_restore_seconds_total", "The time that restores took.", restoring),
            ("cache_usage_ratio", "The share of the pages that running requests hold.", usage),
            ("memory_planned_bytes", "The whole memory plan.", host.planned_bytes() as f64),
            ("memory_ceiling_bytes", "The most that may be planned.", host.ceiling() as f64),
        ];

        let registry = Registry::new();
        let summed = SUMMED.iter().map(|&(name, help, part)| (name, help, sum(part)));
        for (name, help, value) in summed.chain(derived) {
            registry.register(single(options(name, help), value)?)?;
        }
        for &(name, help, part) in SUMMED.iter().chain(BY_MODEL).filter(|_| models.only().is_none())
        {
            registry.register(by_model(options(name, help).subsystem("model"), &samples, part)?)?;
        }
        registry.register(Box::new(self.by_status.clone()))?;
        for histogram in [&self.queued, &self.first_token, &self.per_token, &self.total] {
            registry.register(Box::new(histogram.clone()))?;
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

fn options(name: &str, help: &str) -> Opts {
    Opts::new(name, help).namespace("kiln")
}

fn single(options: Opts, value: f64) -> Result<Box<dyn Collector>> {
    Ok(if options.name.ends_with("_total") {
        Box::new(Counter::with_opts(options).inspect(|counter| counter.inc_by(value))?)
    } else {
        Box::new(Gauge::with_opts(options).inspect(|gauge| gauge.set(value))?)
    })
}

fn by_model(
    options: Opts,
    samples: &[Sample],
    part: fn(&Sample) -> u64,
) -> Result<Box<dyn Collector>> {
    let values = samples.iter().map(|sample| ([&sample.name], part(sample) as f64));
    Ok(if options.name.ends_with("_total") {
        let counters = CounterVec::new(options, &["model"])?;
        values.for_each(|(model, value)| counters.with_label_values(&model).inc_by(value));
        Box::new(counters)
    } else {
        let gauges = GaugeVec::new(options, &["model"])?;
        values.for_each(|(model, value)| gauges.with_label_values(&model).set(value));
        Box::new(gauges)
    })
}
