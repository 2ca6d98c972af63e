//! Gives the device to engines in turn, by time and not by steps.
//!
//! An engine keeps the device from one step to the next until another waits, and it has had as long
//! as that one's last step took. So a newcomer starts after the step under way, two engines that
//! decode alternate, and between two chunks of a long prompt a short request runs many steps.

use kiln_program::pick::{Pick, Picked};
use kiln_program::transfer::Transfers;
use kiln_program::{Backend, Device, Error, OpProfile, ProgramId, Result, Step, Value};
use std::collections::VecDeque;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

/// An engine that stays away from the device for longer than this loses its turn.
const GRACE: Duration = Duration::from_millis(10);

#[derive(Default)]
pub struct Turns {
    line: Mutex<Line>,
    changed: Condvar,
    engines: AtomicUsize,
    /// The first failure of the device, after which no engine can use it.
    pub failure: OnceLock<String>,
}

#[derive(Default)]
struct Line {
    holder: Option<Holder>,
    /// Each engine, and how long its last step took.
    waiting: VecDeque<(usize, Duration)>,
    /// The engine that rested last, when it did, and how long its last step took.
    rested: Option<(usize, Instant, Duration)>,
}

struct Holder {
    engine: usize,
    since: Instant,
    step_began: Instant,
    /// Set between its calls of the backend.
    away_since: Option<Instant>,
}

/// One engine's place at the device.
#[derive(Clone)]
pub struct Seat {
    turns: Arc<Turns>,
    device: Arc<dyn Device>,
    engine: usize,
}

impl Seat {
    pub fn new(turns: &Arc<Turns>, device: &Arc<dyn Device>) -> Self {
        let engine = turns.engines.fetch_add(1, Ordering::Relaxed);
        Self { turns: turns.clone(), device: device.clone(), engine }
    }

    fn line(&self) -> MutexGuard<'_, Line> {
        self.turns.line.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn own<'a>(&self, line: &'a mut Line) -> Option<&'a mut Holder> {
        line.holder.as_mut().filter(|holder| holder.engine == self.engine)
    }

    /// Blocks until this engine may submit a step. It must count as at the device meanwhile.
    fn begin_step(&self) -> Result<()> {
        let mut line = self.line();
        if self.own(&mut line).is_some() && !line.waiting.is_empty() {
            // A GPU is still running what was submitted, which belongs to this turn.
            drop(line);
            self.device.synchronize()?;
            line = self.line();
        }
        let due = line.waiting.iter().map(|&(_, last_step)| last_step).max();
        // One that is given its work a step at a time rests between them, and is no newcomer.
        let rested = line
            .rested
            .take_if(|&mut (engine, at, _)| engine == self.engine && at.elapsed() < 5 * GRACE);
        let mut last_step = rested.map_or(Duration::ZERO, |(_, _, step)| step);
        if let Some(holder) = self.own(&mut line) {
            let now = Instant::now();
            last_step = now - std::mem::replace(&mut holder.step_began, now);
            if due.is_none_or(|due| now - holder.since < due) {
                return Ok(());
            }
            line.holder = None;
            self.turns.changed.notify_all();
        }
        line.waiting.push_back((self.engine, last_step));
        while !line.is_next(self.engine) {
            let woken = self.turns.changed.wait_timeout(line, GRACE);
            line = woken.unwrap_or_else(PoisonError::into_inner).0;
        }
        line.waiting.pop_front();
        let (engine, now) = (self.engine, Instant::now());
        line.holder = Some(Holder { engine, since: now, step_began: now, away_since: None });
        Ok(())
    }

    fn at_device<T>(&self, call: impl FnOnce() -> Result<T>) -> Result<T> {
        let set_away = |since| self.own(&mut self.line()).map(|holder| holder.away_since = since);
        set_away(None);
        let outcome = call();
        set_away(Some(Instant::now()));
        if let Err(Error::Device(cause)) = &outcome {
            self.turns.failure.get_or_init(|| cause.clone());
        }
        outcome
    }

    fn leave(&self) {
        let mut line = self.line();
        if let Some(holder) = line.holder.take_if(|holder| holder.engine == self.engine) {
            line.rested = Some((self.engine, Instant::now(), holder.step_began.elapsed()));
            self.turns.changed.notify_all();
        }
    }
}

impl Line {
    fn is_next(&self, engine: usize) -> bool {
        let is_gone = |holder: &Holder| holder.away_since.is_some_and(|at| at.elapsed() > GRACE);
        self.waiting.front().is_some_and(|&(first, _)| first == engine)
            && self.holder.as_ref().is_none_or(is_gone)
    }
}

/// A backend whose steps wait for their turn. `K` is dropped after it.
pub struct InTurn<K> {
    pub backend: Box<dyn Backend>,
    pub seat: Seat,
    /// A draft model rests in the middle of its engine's step.
    pub rest_ends_turn: bool,
    pub _kept: K,
}

impl<K: Send> Backend for InTurn<K> {
    fn runs_ahead(&self) -> bool {
        self.backend.runs_ahead()
    }

    fn forward(&mut self, program: ProgramId, step: &Step) -> Result<()> {
        self.seat.at_device(|| {
            self.seat.begin_step()?;
            self.backend.forward(program, step)
        })
    }

    fn pick(&mut self, picks: &[Pick]) -> Result<()> {
        self.seat.at_device(|| self.backend.pick(picks))
    }

    fn wait(&mut self) -> Result<Picked<'_>> {
        let backend = &mut self.backend;
        self.seat.at_device(move || { backend }.wait())
    }

    fn read(&mut self, program: ProgramId, value: Value) -> Result<Vec<f32>> {
        self.seat.at_device(|| self.backend.read(program, value))
    }

    fn transfers(&mut self) -> Option<&mut dyn Transfers> {
        self.backend.transfers()
    }

    fn rest(&mut self) {
        self.backend.rest();
        if self.rest_ends_turn {
            self.seat.leave();
        }
    }

    fn start_profile(&mut self) {
        self.backend.start_profile();
    }

    fn finish_profile(&mut self) -> Vec<OpProfile> {
        self.backend.finish_profile()
    }
}

impl<K> Drop for InTurn<K> {
    fn drop(&mut self) {
        // An engine that panicked in a step still counts as at the device.
        self.seat.leave();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use kiln_program::reference::ReferenceDevice;
    use std::sync::atomic::AtomicBool;
    use std::thread;

    fn seats() -> [Seat; 2] {
        let (turns, device): (_, Arc<dyn Device>) = (Arc::default(), Arc::new(ReferenceDevice));
        [(); 2].map(|()| Seat::new(&turns, &device))
    }

    fn step(seat: &Seat, work: impl FnOnce()) {
        seat.at_device(|| seat.begin_step().map(|()| work())).unwrap();
    }

    #[test]
    fn a_short_request_runs_between_the_chunks_of_a_long_prompt() {
        let ([long, short], chunks, done) = (seats(), AtomicUsize::new(0), AtomicBool::new(false));
        thread::scope(|scope| {
            scope.spawn(|| {
                while !done.load(Ordering::SeqCst) {
                    step(&long, || {
                        chunks.fetch_add(1, Ordering::SeqCst);
                        thread::sleep(Duration::from_millis(300));
                    });
                }
            });
            while chunks.load(Ordering::SeqCst) == 0 {
                thread::yield_now();
            }
            let before = chunks.load(Ordering::SeqCst);
            (0..50).for_each(|_| step(&short, || {}));
            let waited_for = chunks.load(Ordering::SeqCst) - before + 1;
            done.store(true, Ordering::SeqCst);
            short.leave();
            assert!(waited_for <= 2, "{waited_for}");
        });
    }

    #[test]
    fn steps_never_overlap_and_each_engine_finishes() {
        let busy = AtomicBool::new(false);
        thread::scope(|scope| {
            for seat in seats() {
                let work = || {
                    assert!(!busy.swap(true, Ordering::SeqCst));
                    thread::yield_now();
                    busy.store(false, Ordering::SeqCst);
                };
                // Neither leaves at its end, so the other must take the turn from it.
                scope.spawn(move || (0..200).for_each(|_| step(&seat, work)));
            }
        });
    }
}
