//! Time limits that count only the time in which the process runs.
//!
//! When a laptop wakes, or a stopped process goes on, every deadline has passed at once, through no
//! fault of the clients.

use std::pin::pin;
use std::time::Duration;

use tokio::time::sleep;

/// However long a tick takes, it counts as this.
const TICK: Duration = Duration::from_secs(1);

pub async fn run_out(time: Duration) {
    for _ in 0..time.div_duration_f32(TICK).ceil() as u32 {
        sleep(TICK).await;
    }
    // What arrived during a pause is read first.
    sleep(TICK / 10).await;
}

/// `None` if the time runs out first.
pub async fn within<T>(time: Duration, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        outcome = pin!(work) => Some(outcome),
        () = run_out(time) => None,
    }
}
