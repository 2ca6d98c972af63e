//! Runs as many recordings at once as the memory plan allows. The rest wait in line.

use crate::{Error, Result};
use std::collections::BTreeMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

const QUEUE_LIMIT: usize = 64;

/// It must not panic.
pub(super) type Job = Box<dyn FnOnce() + Send>;

pub(super) struct Workers {
    most: usize,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    running: usize,
    /// By their turn.
    waiting: BTreeMap<u64, Job>,
    turns: u64,
}

/// Dropping it takes the job out of the line, if it has not started.
pub(super) struct Place {
    workers: Arc<Workers>,
    turn: u64,
}

impl Workers {
    pub fn new(most: usize) -> Arc<Self> {
        Arc::new(Self { most, state: Mutex::default() })
    }

    pub fn submit(self: &Arc<Self>, job: Job) -> Result<Place> {
        let mut state = self.lock();
        state.turns += 1;
        let turn = state.turns;
        if state.running < self.most {
            let workers = self.clone();
            std::thread::Builder::new()
                .name("kiln-speech".into())
                .spawn(move || workers.work(job))
                .map_err(|cause| Error::Internal(format!("cannot start a thread: {cause}")))?;
            state.running += 1;
        } else if state.waiting.len() < QUEUE_LIMIT {
            state.waiting.insert(turn, job);
        } else {
            return Err(Error::Busy);
        }
        Ok(Place { workers: self.clone(), turn })
    }

    /// How many jobs run, and how many wait.
    pub fn load(&self) -> (usize, usize) {
        let state = self.lock();
        (state.running, state.waiting.len())
    }

    fn work(&self, mut job: Job) {
        loop {
            job();
            let mut state = self.lock();
            match state.waiting.pop_first() {
                Some((_, next)) => job = next,
                None => return state.running -= 1,
            }
        }
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        // Bound to a name, so that it is freed after the lock is released.
        let _job = self.workers.lock().waiting.remove(&self.turn);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::sync::mpsc::channel;

    #[test]
    fn jobs_wait_their_turn_and_may_leave_the_line() {
        let workers = Workers::new(1);
        let ((release, held), (report, reports)) = (channel::<()>(), channel());
        let _first = workers.submit(Box::new(move || held.recv().unwrap_or(()))).unwrap();
        let submit = |number: usize| {
            let report = report.clone();
            workers.submit(Box::new(move || report.send(number).unwrap()))
        };
        let mut places: Vec<_> = (0..QUEUE_LIMIT).map(|number| submit(number).unwrap()).collect();
        assert!(matches!(submit(0), Err(Error::Busy)));
        places.drain(1..QUEUE_LIMIT - 1);
        assert_eq!(workers.load(), (1, 2));
        drop((release, report));
        assert_eq!(reports.iter().collect::<Vec<_>>(), [0, QUEUE_LIMIT - 1]);
    }
}
