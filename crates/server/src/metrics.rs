//! `/metrics`, in Prometheus's text format.

use std::collections::BTreeMap;
use std::fmt::{self, Display, Formatter};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::extract::State;
use axum::http::header;
use axum::response::IntoResponse;

use crate::record::Record;
use crate::state::App;

/// In seconds.
const BUCKETS: [f64; 15] =
    [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 30.0, 60.0, 120.0, 300.0];

/// What only the server knows. The rest is read from the engine at each scrape.
#[derive(Default)]
pub struct Metrics(Mutex<Requests>);

#[derive(Default)]
struct Requests {
    by_status: BTreeMap<u16, u64>,
    queued: Histogram,
    first_token: Histogram,
    per_token: Histogram,
    total: Histogram,
}

impl Metrics {
    pub fn count(&self, status: u16, record: &Record, total: Duration) {
        let mut requests = self.requests();
        *requests.by_status.entry(status).or_default() += 1;
        requests.queued.observe(record.admitted);
        requests.first_token.observe(record.first_token);
        requests.per_token.observe(record.time_per_token(total));
        requests.total.observe(record.admitted.and(Some(total)));
    }

    fn requests(&self) -> MutexGuard<'_, Requests> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub async fn report(app: State<App>) -> impl IntoResponse {
    let text = fmt::from_fn(|out| {
        write_load(&app, out)?;
        write_totals(&app, out)?;
        app.metrics.requests().fmt(out)
    });
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text.to_string())
}

fn write_load(app: &App, out: &mut Formatter) -> fmt::Result {
    let (stats, plan) = (app.model.stats(), app.model.memory_plan());
    let (pages, slots) = (stats.pages, stats.slots);
    let usage = pages.used as f64 / pages.total.max(1) as f64;
    let mut gauge = |name, value: &dyn Display, help| write_value(out, "gauge", name, value, help);
    gauge("requests_running", &stats.running, "Sequences in the batch.")?;
    gauge("requests_waiting", &stats.waiting, "Sequences in the queue.")?;
    gauge("cache_usage_ratio", &usage, "The share of the pages that running requests hold.")?;
    gauge("cache_pages", &pages.total, "All pages.")?;
    gauge("cache_pages_used", &pages.used, "Pages that running requests hold.")?;
    gauge("cache_pages_cached", &pages.cached, "Pages kept for later requests.")?;
    gauge("cache_slots", &slots.total, "All slots for recurrent state.")?;
    gauge("cache_slots_used", &slots.used, "Slots that running requests hold.")?;
    gauge("cache_slots_cached", &slots.cached, "Slots kept for later requests.")?;
    gauge("memory_planned_bytes", &plan.total_bytes, "The whole memory plan.")?;
    gauge("memory_weights_bytes", &plan.weight_bytes, "The weights' part of the plan.")?;
    gauge("memory_cache_bytes", &plan.cache_bytes, "The cache's part of the plan.")
}

fn write_totals(app: &App, out: &mut Formatter) -> fmt::Result {
    let stats = app.model.stats();
    let mut counter = |name, value: u64, help| write_value(out, "counter", name, &value, help);
    counter("prompt_tokens_total", stats.prompt_tokens, "Prompt tokens, cached or not.")?;
    counter("prefix_cache_hit_tokens_total", stats.cached_tokens, "Prompt tokens from the cache.")?;
    counter("generated_tokens_total", stats.generated_tokens, "Tokens of replies.")?;
    counter("draft_tokens_total", stats.drafted_tokens, "Tokens that speculation proposed.")?;
    counter("draft_tokens_accepted_total", stats.accepted_tokens, "Proposals that were kept.")?;
    counter("preemptions_total", stats.preemptions, "Sequences set aside for lack of cache.")?;
    counter("steps_total", stats.steps, "Steps of the decoder.")?;
    counter("encoder_steps_total", stats.encoder_steps, "Steps of the image or audio encoder.")
}

fn write_value(
    out: &mut Formatter,
    kind: &str,
    name: &str,
    value: &dyn Display,
    help: &str,
) -> fmt::Result {
    write_head(out, kind, name, help)?;
    writeln!(out, "kiln_{name} {value}")
}

fn write_head(out: &mut Formatter, kind: &str, name: &str, help: &str) -> fmt::Result {
    writeln!(out, "# HELP kiln_{name} {help}\n# TYPE kiln_{name} {kind}")
}

impl Display for Requests {
    fn fmt(&self, out: &mut Formatter) -> fmt::Result {
        write_head(out, "counter", "requests_total", "Requests, apart from successful reads.")?;
        for (status, count) in &self.by_status {
            writeln!(out, "kiln_requests_total{{status=\"{status}\"}} {count}")?;
        }
        self.queued.write(out, "queue_time_seconds", "From arrival until the engine begins.")?;
        self.first_token.write(out, "time_to_first_token_seconds", "From arrival until output.")?;
        self.per_token.write(out, "time_per_output_token_seconds", "A request's mean pace.")?;
        self.total.write(out, "request_duration_seconds", "From arrival until the end.")
    }
}

#[derive(Default)]
struct Histogram {
    /// Cumulative, as the format has them.
    at_most: [u64; BUCKETS.len()],
    count: u64,
    sum: f64,
}

impl Histogram {
    fn observe(&mut self, time: Option<Duration>) {
        let Some(seconds) = time.map(|time| time.as_secs_f64()) else { return };
        for (count, bound) in self.at_most.iter_mut().zip(BUCKETS) {
            *count += u64::from(seconds <= bound);
        }
        self.count += 1;
        self.sum += seconds;
    }

    fn write(&self, out: &mut Formatter, name: &str, help: &str) -> fmt::Result {
        write_head(out, "histogram", name, help)?;
        for (count, bound) in self.at_most.iter().zip(BUCKETS) {
            writeln!(out, "kiln_{name}_bucket{{le=\"{bound}\"}} {count}")?;
        }
        writeln!(out, "kiln_{name}_bucket{{le=\"+Inf\"}} {}", self.count)?;
        writeln!(out, "kiln_{name}_sum {}\nkiln_{name}_count {}", self.sum, self.count)
    }
}
