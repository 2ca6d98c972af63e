//! Progress on standard error: a bar on a terminal, and an occasional line in a log.

use indicatif::{ProgressBar, ProgressStyle};
use kiln::Progress;
use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

const LOG_INTERVAL: Duration = Duration::from_secs(5);

#[derive(Clone, Copy)]
pub enum Unit {
    Bytes,
    Count,
    Seconds,
}

/// Shows one stage at a time, and clears it when dropped.
#[derive(Default)]
pub struct Reporter(Mutex<Option<Stage>>);

struct Stage {
    name: &'static str,
    bar: ProgressBar,
    logged: Instant,
}

impl Reporter {
    pub fn loading(&self, progress: Progress) {
        match progress {
            Progress::Downloading { done, total, .. } => {
                self.show("downloading", Unit::Bytes, done, total)
            }
            Progress::Compiling { done, total, .. } => {
                self.show("compiling kernels", Unit::Count, done, total)
            }
            Progress::Reading { done, total, .. } => {
                self.show("reading weights", Unit::Bytes, done, total)
            }
            Progress::Planned(plan) => {
                *self.0.lock().unwrap_or_else(PoisonError::into_inner) = None;
                tracing::info!("{plan}");
                if let Some(shortfall) = plan.shortfall() {
                    tracing::warn!("{shortfall}");
                }
            }
            _ => {}
        }
    }

    pub fn show(&self, name: &'static str, unit: Unit, done: u64, total: u64) {
        let mut current = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        current.take_if(|stage| stage.name != name);
        let stage = current.get_or_insert_with(|| Stage::new(name, unit));
        stage.bar.set_length(total);
        stage.bar.set_position(done);
        if stage.bar.is_hidden() && stage.logged.elapsed() >= LOG_INTERVAL {
            stage.logged = Instant::now();
            tracing::info!("{name}: {}%", 100 * done / total.max(1));
        }
    }
}

impl Stage {
    fn new(name: &'static str, unit: Unit) -> Self {
        let amount = match unit {
            Unit::Bytes => "{decimal_bytes}/{decimal_total_bytes}, {decimal_bytes_per_sec}",
            Unit::Seconds => "{pos}/{len} s",
            Unit::Count => "{pos}/{len}",
        };
        let style =
            ProgressStyle::with_template(&format!("{name} {{wide_bar}} {amount}, {{eta}} left"));
        let bar = ProgressBar::no_length().with_style(style.expect("the template is fixed"));
        Self { name, bar, logged: Instant::now() }
    }
}

impl Drop for Stage {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
