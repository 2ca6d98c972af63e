//! Spreads the jobs of loading over a few threads.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

pub fn threads(most: usize) -> usize {
    thread::available_parallelism().map_or(1, usize::from).min(most)
}

/// Nothing here is left half-changed by a panic, so a poisoned lock is still good.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Runs `work` on each job, with state that `start` makes for each thread. Stops at an error.
pub fn each<Job: Sync, State, Error: Send>(
    jobs: &[Job],
    most_threads: usize,
    start: impl Fn() -> Result<State, Error> + Sync,
    work: impl Fn(&mut State, &Job) -> Result<(), Error> + Sync,
) -> Result<(), Error> {
    let next = AtomicUsize::new(0);
    let run = || {
        let mut state = start()?;
        while let Some(job) = jobs.get(next.fetch_add(1, Ordering::Relaxed)) {
            work(&mut state, job).inspect_err(|_| next.store(jobs.len(), Ordering::Relaxed))?;
        }
        Ok(())
    };
    thread::scope(|scope| {
        let count = threads(most_threads).min(jobs.len());
        let workers: Vec<_> = (0..count).map(|_| scope.spawn(run)).collect();
        workers.into_iter().try_for_each(|worker| {
            worker.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        })
    })
}
