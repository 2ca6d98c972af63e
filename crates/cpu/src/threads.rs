//! The thread pool.
//!
//! A job is a number of items. Each thread starts on its own run of them, so that it streams
//! through consecutive weights, and then takes what is left of the others' runs. A job ends when
//! its items are done, not when every thread has shown up: one that the system does not schedule
//! holds nothing up, unless it is in the middle of an item.

use crate::memory::{Divided, Region};
use kiln_program::{Error, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

/// The stack of a worker.
pub const STACK_BYTES: usize = 512 << 10;

/// How long a thread spins before it lets others have its core between looks.
const SPIN: Duration = Duration::from_micros(50);
/// How long a thread waits awake. It covers the engine's work between two steps.
const PATIENCE: Duration = Duration::from_millis(1);

/// Handing over fewer floats than this costs more than it saves.
pub const FLOATS_WORTH_A_THREAD: usize = 8192;

/// Takes an item's index and the thread's scratch.
type Job<'a> = &'a (dyn Fn(usize, &mut [f32]) + Sync);

/// Takes a row's index, the row, and the thread's scratch.
type RowJob<'a> = &'a (dyn Fn(usize, &mut [f32], &mut [f32]) + Sync);

/// Takes an item's index and the thread's.
type PoolJob<'a> = &'a (dyn Fn(usize, usize) + Sync);

/// Workers that any number of networks share. They run one job at a time.
pub struct Pool {
    shared: Arc<Shared>,
    workers: Vec<JoinHandle<()>>,
    running: Mutex<()>,
}

/// One network's use of a pool, with the scratch that its kernels need.
pub struct Threads {
    pool: Arc<Pool>,
    /// For each thread. The calling thread is one of the pool's, and the first.
    scratch: Vec<Region<f32>>,
}

/// Keeps what different threads write out of each other's cache lines.
#[derive(Default)]
#[repr(align(128))]
struct Apart<T>(T);

#[derive(Default)]
struct Shared {
    /// For each thread, its run: the next item in the high half, and the end in the low one.
    runs: Vec<Apart<AtomicU64>>,
    /// Points to a [`PoolJob`], which is alive while any of its items is unfinished.
    job: AtomicPtr<()>,
    jobs_posted: Apart<AtomicUsize>,
    unfinished: Apart<AtomicUsize>,
    posted: Signal,
    finished: Signal,
    resting: AtomicBool,
    stopping: AtomicBool,
    panicked: AtomicBool,
}

impl Pool {
    pub fn new(count: usize) -> Result<Arc<Self>> {
        let runs = (0..count).map(|_| Apart::default()).collect();
        let shared = Arc::new(Shared { runs, resting: true.into(), ..Shared::default() });
        let mut pool = Self { shared, workers: Vec::new(), running: Mutex::default() };
        for index in 1..count {
            let shared = pool.shared.clone();
            let worker = std::thread::Builder::new()
                .name(format!("kiln-cpu-{index}"))
                .stack_size(STACK_BYTES)
                .spawn(move || shared.serve(index))
                .map_err(|cause| Error::Device(format!("cannot start {count} threads: {cause}")))?;
            pool.workers.push(worker);
        }
        Ok(Arc::new(pool))
    }

    pub fn count(&self) -> usize {
        self.shared.runs.len()
    }

    fn run(&self, items: usize, job: PoolJob) {
        assert!(items <= i32::MAX as usize, "too many items for half a word");
        let _running = self.running.lock().unwrap_or_else(PoisonError::into_inner);
        let (shared, count) = (&*self.shared, self.count());
        shared.resting.store(false, Relaxed);
        shared.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.unfinished.0.store(items, Relaxed);
        for (index, run) in shared.runs.iter().enumerate() {
            let border = |index: usize| (index * items).div_ceil(count) as u64;
            run.0.store(border(index) << 32 | border(index + 1), Release);
        }
        shared.post();
        shared.work(0);
        shared.finished.wait(&shared.resting, || shared.unfinished.0.load(SeqCst) == 0);
        assert!(!shared.panicked.swap(false, Relaxed), "a CPU kernel panicked");
    }
}

impl Threads {
    /// On a pool of their own. Each of the `count` threads gets that many floats of scratch.
    pub fn new(count: usize, scratch: usize) -> Result<Self> {
        let scratch = (0..count).map(|_| Region::new(scratch)).collect::<Result<_>>()?;
        Ok(Self { pool: Pool::new(count)?, scratch })
    }

    /// Runs later jobs on another pool of the same size.
    pub fn move_to(&mut self, pool: Arc<Pool>) {
        assert_eq!(pool.count(), self.count());
        self.pool = pool;
    }

    pub fn count(&self) -> usize {
        self.pool.count()
    }

    /// Calls `job` once for each item, with a thread's scratch, and returns when all are done.
    pub fn run(&mut self, items: usize, job: Job) {
        if items <= 1 || self.count() == 1 {
            return (0..items).for_each(|item| job(item, &mut self.scratch[0]));
        }
        let scratch = Divided::new(&mut self.scratch);
        self.pool.run(items, &|item, thread| {
            // SAFETY: a thread runs one item at a time, and no other has its index.
            job(item, &mut unsafe { scratch.part(thread, 1) }[0]);
        });
    }

    /// Calls `job` once for each row of `output`.
    pub fn for_rows(&mut self, output: &mut [f32], width: usize, job: RowJob) {
        let (rows, together) = (output.len() / width, FLOATS_WORTH_A_THREAD.div_ceil(width));
        let output = Divided::new(output);
        self.run(rows.div_ceil(together), &|item, scratch| {
            for row in item * together..rows.min((item + 1) * together) {
                // SAFETY: each row belongs to one item.
                job(row, unsafe { output.part(row * width, width) }, scratch);
            }
        });
    }

    /// Puts the workers to sleep until the next job.
    pub fn rest(&self) {
        self.pool.shared.resting.store(true, Relaxed);
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.stopping.store(true, SeqCst);
        self.shared.post();
        for worker in self.workers.drain(..) {
            // A job's panic was caught, and has been raised again by `run`.
            let _ = worker.join();
        }
    }
}

impl Shared {
    fn post(&self) {
        self.jobs_posted.0.fetch_add(1, SeqCst);
        self.posted.raise();
    }

    fn serve(&self, index: usize) {
        crate::cores::prefer_performance_core();
        loop {
            let seen = self.jobs_posted.0.load(SeqCst);
            if self.stopping.load(SeqCst) {
                return;
            }
            self.work(index);
            self.posted.wait(&self.resting, || self.jobs_posted.0.load(SeqCst) != seen);
        }
    }

    fn work(&self, index: usize) {
        let open = |run: u64| (run >> 32 < run & 0xffff_ffff).then_some((run >> 32) as usize);
        let mut done = 0;
        for run in self.runs[index..].iter().chain(&self.runs[..index]) {
            while open(run.0.load(Relaxed)).is_some()
                && let Some(item) = open(run.0.fetch_add(1 << 32, Acquire))
            {
                // SAFETY: the item is unfinished until it is counted below, so `run` has not
                // returned, and the job that it stored before it opened the runs is alive.
                let job = unsafe { *self.job.load(Relaxed).cast::<PoolJob>() };
                if catch_unwind(AssertUnwindSafe(|| job(item, index))).is_err() {
                    self.panicked.store(true, Relaxed);
                }
                done += 1;
            }
        }
        if done > 0 && self.unfinished.0.fetch_sub(done, SeqCst) == done {
            self.finished.raise();
        }
    }
}

/// Lets threads wait for a change to an atomic: first spinning, then yielding, then asleep.
#[derive(Default)]
struct Signal {
    has_sleepers: AtomicBool,
    lock: Mutex<()>,
    wake: Condvar,
}

impl Signal {
    fn wait(&self, resting: &AtomicBool, ready: impl Fn() -> bool) {
        let mut started = None;
        while !resting.load(Relaxed) {
            for _ in 0..32 {
                if ready() {
                    return;
                }
                std::hint::spin_loop();
            }
            match started.get_or_insert_with(Instant::now).elapsed() {
                waited if waited > PATIENCE => break,
                waited if waited > SPIN => std::thread::yield_now(),
                _ => {}
            }
        }
        let mut guard = self.lock.lock().unwrap_or_else(PoisonError::into_inner);
        loop {
            self.has_sleepers.store(true, SeqCst);
            if ready() {
                return;
            }
            guard = self.wake.wait(guard).unwrap_or_else(PoisonError::into_inner);
        }
    }

    /// Call this after the change.
    fn raise(&self) {
        if self.has_sleepers.load(SeqCst) && self.has_sleepers.swap(false, AcqRel) {
            drop(self.lock.lock());
            self.wake.notify_all();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_item_runs_once_whether_workers_spin_or_sleep() {
        let mut threads = Threads::new(5, 1).unwrap();
        for items in 0..300 {
            let calls: Vec<_> = (0..items).map(|_| AtomicUsize::new(0)).collect();
            threads.run(items, &|item, _| _ = calls[item].fetch_add(1, Relaxed));
            assert!(calls.iter().all(|calls| calls.load(Relaxed) == 1), "{items} items");
            if items % 7 == 0 {
                threads.rest();
            }
        }
    }

    #[test]
    fn networks_that_share_a_pool_keep_their_own_scratch() {
        let pool = Pool::new(3).unwrap();
        std::thread::scope(|scope| {
            for floats in [1, 2] {
                let mut threads = Threads::new(3, floats).unwrap();
                threads.move_to(pool.clone());
                scope.spawn(move || {
                    for _ in 0..200 {
                        threads.run(10, &|_, scratch| scratch[floats - 1] += 1.0);
                    }
                    let counts = threads.scratch.iter().map(|scratch| scratch[floats - 1]);
                    assert_eq!(counts.sum::<f32>(), 2000.0);
                });
            }
        });
    }

    #[test]
    fn a_stalled_thread_loses_the_rest_of_its_run() {
        let done = AtomicUsize::new(0);
        Threads::new(2, 0).unwrap().run(10, &|item, _| {
            while item == 0 && done.load(SeqCst) < 9 {
                std::thread::yield_now();
            }
            done.fetch_add(1, SeqCst);
        });
        assert_eq!(done.into_inner(), 10);
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let mut threads = Threads::new(3, 0).unwrap();
        let failing = AssertUnwindSafe(|| threads.run(9, &|item, _| assert_ne!(item, 7)));
        assert!(catch_unwind(failing).is_err());
        let done = AtomicUsize::new(0);
        threads.run(9, &|_, _| _ = done.fetch_add(1, Relaxed));
        assert_eq!(done.into_inner(), 9);
    }
}
