//! Loads the table's models on the host, and keeps their counters from one load to the next.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use axum::http::StatusCode;
use kiln::{DiskStats, Host, LoadError, LoadPlan, Model, Progress, Stats};

use super::Offer;
use crate::error::{ApiError, Result};
use crate::table::Loader;

pub struct HostLoader(pub Host);

pub struct Source {
    pub offer: Offer,
    history: Mutex<History>,
}

#[derive(Clone, Default)]
pub struct History {
    pub loaded: Option<Model>,
    /// How far a load that is under way has come.
    pub loading: Option<Loading>,
    /// The totals of its earlier loads.
    pub earlier: Stats,
    pub earlier_on_disk: DiskStats,
    pub loads: u64,
    pub failed_loads: u64,
}

#[derive(Clone, Copy)]
pub struct Loading {
    pub stage: &'static str,
    pub done: u64,
    pub total: u64,
}

impl Source {
    pub fn new(mut offer: Offer, loaded: Option<Model>) -> Arc<Self> {
        // A model that was removed since it was offered is not fetched again for a request.
        offer.options.local_only = true;
        let history = History { loads: loaded.is_some().into(), loaded, ..History::default() };
        Arc::new(Self { offer, history: Mutex::new(history) })
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn note(&self, progress: Progress) {
        let (stage, done, total) = match progress {
            Progress::Compiling { done, total, .. } => ("compiling kernels", done, total),
            Progress::Reading { done, total, .. } => ("reading weights", done, total),
            _ => return,
        };
        self.history().loading = Some(Loading { stage, done, total });
    }

    /// A failure, or a panic, fails this model's requests alone.
    fn attempt<T>(&self, work: impl FnOnce() -> Result<T, LoadError>) -> Result<T> {
        let outcome = catch_unwind(AssertUnwindSafe(work))
            .unwrap_or_else(|_| Err(LoadError::Unreadable("it hit an internal error".into())));
        outcome.map_err(|cause| {
            self.history().failed_loads += 1;
            let error = cannot_load(&self.offer.name, &cause);
            tracing::warn!("{}", error.message);
            error
        })
    }
}

pub fn cannot_load(name: &str, cause: &LoadError) -> ApiError {
    ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, format!("cannot load {name}: {cause}"))
        .with_code("model_load_failed")
}

impl History {
    pub fn disk_stats(&self) -> DiskStats {
        self.earlier_on_disk + self.loaded.as_ref().map(Model::disk_stats).unwrap_or_default()
    }

    /// The load now, and the totals of all its loads.
    pub fn stats(&self) -> Stats {
        add(self.loaded.as_ref().map(Model::stats).unwrap_or_default(), self.earlier)
    }
}

/// `stats`, with the totals of `more` added.
fn add(mut stats: Stats, more: Stats) -> Stats {
    stats.prompt_tokens += more.prompt_tokens;
    stats.cached_tokens += more.cached_tokens;
    stats.generated_tokens += more.generated_tokens;
    stats.drafted_tokens += more.drafted_tokens;
    stats.accepted_tokens += more.accepted_tokens;
    stats.preemptions += more.preemptions;
    stats.steps += more.steps;
    stats.encoder_steps += more.encoder_steps;
    stats
}

impl Loader for HostLoader {
    type Source = Arc<Source>;
    type Plan = LoadPlan;
    type Model = Model;

    fn plan(&self, source: &Arc<Source>, pinned: &[Model]) -> Result<LoadPlan> {
        source.attempt(|| self.0.plan(&source.offer.source, &source.offer.options, pinned))
    }

    fn has_room(&self, plan: &LoadPlan, without: &[Model]) -> bool {
        self.0.has_room(plan, without)
    }

    fn load(&self, source: &Arc<Source>, plan: LoadPlan) -> Result<Model> {
        let (name, started) = (&source.offer.name, Instant::now());
        let model = source.attempt(|| self.0.load_planned(plan, &|at| source.note(at)));
        source.history().loading = None;
        let model = model?;
        let (plan, seconds) = (model.memory_plan(), started.elapsed().as_secs_f64());
        tracing::info!("loaded {name} on {} in {seconds:.1} s\n{plan}", model.info().device);
        if let Some(shortfall) = plan.shortfall() {
            tracing::warn!("{name}: {shortfall}");
        }
        let mut history = source.history();
        (history.loaded, history.loads) = (Some(model.clone()), history.loads + 1);
        Ok(model)
    }

    fn unload(&self, source: &Arc<Source>, model: Model) {
        model.shut_down();
        let mut history = source.history();
        history.earlier = add(Stats::default(), history.stats());
        history.earlier_on_disk = history.disk_stats();
        history.loaded = None;
        tracing::info!("unloaded {}", source.offer.name);
    }

    fn is_broken(&self, model: &Model) -> bool {
        model.health().is_err()
    }
}
