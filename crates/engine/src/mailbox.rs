//! All that the engine's thread shares with others, behind one briefly held lock.

use crate::options::QUEUE_TOKENS;
use crate::{Encoded, EncoderJob, Refusal, Request, RequestId, Sink, Stats, Stopped};
use kiln_program::OpProfile;
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::{Duration, Instant};

/// A caller leaves as much room free as its further choices take, up to one part in so many. Two
/// with 128 choices would otherwise get everyone else refused.
const KEPT_FOR_FEW_CHOICES: usize = 9;

pub(crate) enum Command {
    /// The requests of one caller.
    Submit(Vec<(RequestId, Request, Sink)>),
    Cancel(RequestId),
    Control(Control),
    /// Something that a request waits for may have happened.
    Wake,
}

/// Takes effect between steps.
pub(crate) enum Control {
    /// One step of an encoder, outside any request.
    Encode(EncoderJob, Encoded),
    StartProfile,
    FinishProfile(mpsc::Sender<Vec<OpProfile>>),
    Shutdown,
}

pub(crate) struct Mailbox {
    state: Mutex<State>,
    arrival: Condvar,
    /// The most requests that may run or wait.
    places: usize,
}

#[derive(Default)]
struct State {
    commands: Vec<Command>,
    /// The requests among `commands`, and those that wait in the scheduler.
    unread: Queue,
    waiting: Queue,
    stats: Stats,
    next_id: u64,
    stopped: Option<Stopped>,
}

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Queue {
    pub requests: usize,
    pub tokens: usize,
}

impl Queue {
    fn plus(self, other: Self) -> Self {
        Self { requests: self.requests + other.requests, tokens: self.tokens + other.tokens }
    }
}

impl Mailbox {
    pub fn new(places: usize) -> Self {
        Self { state: Mutex::default(), arrival: Condvar::new(), places }
    }

    pub fn submit(&self, requests: Vec<(Request, Sink)>) -> Result<Vec<RequestId>, Refusal> {
        let tokens: usize = requests.iter().map(|(request, _)| request.prompt.tokens.len()).sum();
        let new = Queue { requests: requests.len(), tokens };
        let mut state = self.lock();
        state.stopped.clone().map_or(Ok(()), Err)?;
        let (queued, running) = (state.waiting.plus(state.unread), state.stats.running);
        let further = new.requests.saturating_sub(1);
        let left_free = Queue {
            requests: further.min(self.places / KEPT_FOR_FEW_CHOICES),
            tokens: (further * tokens / new.requests.max(1))
                .min(QUEUE_TOKENS / KEPT_FOR_FEW_CHOICES),
        };
        let then = queued.plus(new).plus(left_free);
        let full = running + then.requests > self.places || then.tokens > QUEUE_TOKENS;
        if full && running + queued.requests > 0 {
            return Err(Refusal::QueueFull { waiting: queued.requests });
        }
        let ids: Vec<_> = (state.next_id..).take(new.requests).map(RequestId).collect();
        state.next_id += new.requests as u64;
        state.unread = state.unread.plus(new);
        let group = ids.iter().zip(requests).map(|(&id, (request, sink))| (id, request, sink));
        state.commands.push(Command::Submit(group.collect()));
        self.arrival.notify_one();
        Ok(ids)
    }

    /// A stopped engine drops the command.
    pub fn send(&self, command: Command) {
        let mut state = self.lock();
        if state.stopped.is_none() {
            state.commands.push(command);
            self.arrival.notify_one();
        }
    }

    pub fn stats(&self) -> Stats {
        let state = self.lock();
        Stats { waiting: state.waiting.plus(state.unread).requests, ..state.stats }
    }

    pub fn health(&self) -> Result<(), Stopped> {
        self.lock().stopped.clone().map_or(Ok(()), Err)
    }

    /// Blocks until there is a command, or until that time.
    pub fn wait(&self, until: Option<Instant>) {
        let time = until.map_or(Duration::MAX, |it| it.saturating_duration_since(Instant::now()));
        drop(self.arrival.wait_timeout_while(self.lock(), time, |state| state.commands.is_empty()));
    }

    pub fn take(&self) -> Vec<Command> {
        let mut state = self.lock();
        let unread = std::mem::take(&mut state.unread);
        state.waiting = state.waiting.plus(unread);
        std::mem::take(&mut state.commands)
    }

    pub fn report(&self, stats: Stats, waiting: Queue) {
        let mut state = self.lock();
        state.stats = stats;
        state.waiting = waiting;
    }

    /// Refuses everything from now on, and returns the commands that were never read.
    pub fn close(&self, cause: Stopped) -> Vec<Command> {
        let mut state = self.lock();
        state.stopped = Some(cause);
        (state.unread, state.waiting, state.stats.running) = Default::default();
        std::mem::take(&mut state.commands)
    }

    fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
