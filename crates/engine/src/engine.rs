//! The handle through which other threads reach the engine's.

use crate::mailbox::{Command, Control, Mailbox};
use crate::needs::covers;
use crate::rules::Rules;
use crate::runner::Runner;
use crate::{
    Backlog, DiskModel, Drafter, Encoded, EncoderJob, Needs, Options, Refusal, Request, RequestId,
    Sink, Stats, Stopped,
};
use kiln_program::{Backend, Capacity, Limits, Network, OpProfile};
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

/// A running engine. Clones share it, and dropping the last one shuts it down.
#[derive(Clone)]
pub struct Engine(Arc<Handle>);

struct Handle {
    rules: Rules,
    mailbox: Arc<Mailbox>,
    thread: Mutex<Option<JoinHandle<()>>>,
}

/// A submitted request. Dropping it cancels the request; what it computed stays cached.
#[must_use = "dropping a ticket cancels its request"]
pub struct Ticket {
    id: RequestId,
    mailbox: Arc<Mailbox>,
}

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("a cache of {found:?} is too small for one request, which needs {least:?}")]
    Capacity { found: Capacity, least: Capacity },
    #[error("{0:?} leaves no room for a step")]
    Limits(Limits),
    #[error("speculation on a recurrent model needs a backend that was loaded for drafts")]
    NoRoomForDrafts,
    #[error("the draft model has a vocabulary of {draft} tokens, and the model one of {target}")]
    DraftVocabulary { draft: usize, target: usize },
    #[error("an encoder-decoder model cannot draft")]
    DraftSource,
    #[error("cannot set up the disk cache: {0}")]
    Transfers(kiln_program::Error),
    #[error("cannot start the engine's thread: {0}")]
    Thread(#[from] std::io::Error),
}

impl StartError {
    /// Passes if a backend that was loaded with these can finish any one request.
    pub(crate) fn check(
        network: &Network,
        limits: &Limits,
        capacity: &Capacity,
        drafts: bool,
    ) -> Result<(), Self> {
        if [limits.step_rows, limits.output_rows, limits.sequences, limits.context].contains(&0) {
            return Err(Self::Limits(*limits));
        }
        if drafts && !limits.drafts && !network.states.is_empty() {
            return Err(Self::NoRoomForDrafts);
        }
        let least = Needs::new(network, limits, &Options::default(), 0).least;
        if !covers(capacity, &least) {
            return Err(Self::Capacity { found: capacity.clone(), least });
        }
        Ok(())
    }
}

impl Engine {
    /// Takes over a backend that was loaded with this network, these limits and this capacity.
    pub fn start(
        backend: Box<dyn Backend>,
        network: &Network,
        limits: Limits,
        capacity: Capacity,
        options: Options,
        drafters: Vec<Box<dyn Drafter>>,
        disk: Option<DiskModel>,
    ) -> Result<Self, StartError> {
        StartError::check(network, &limits, &capacity, !drafters.is_empty())?;
        let rules = Rules::new(network, &limits, &capacity);
        let mailbox = Arc::new(Mailbox::new(limits.sequences.saturating_add(options.queue_limit)));
        let mut runner =
            Runner::new(backend, network, limits, &capacity, options, drafters, mailbox.clone());
        disk.map_or(Ok(()), |disk| runner.keep_on_disk(disk, &limits))?;
        let thread = thread::Builder::new().name("kiln-engine".into()).spawn(|| runner.run())?;
        Ok(Self(Arc::new(Handle { rules, mailbox, thread: Mutex::new(Some(thread)) })))
    }

    pub fn submit(&self, request: Request, sink: Sink) -> Result<Ticket, Refusal> {
        Ok(self.submit_all(vec![(request, sink)])?.remove(0))
    }

    /// Whether [`crate::Prompt::snapshot_points`] are worth finding.
    pub fn uses_snapshots(&self) -> bool {
        self.0.rules.uses_snapshots
    }

    /// For requests whose unread events may take about so many bytes.
    pub fn backlog(&self, bytes: usize) -> Backlog {
        Backlog::new(bytes, &self.0.mailbox)
    }

    /// Queues all of the requests or none. An idle engine takes any number. Together they get the
    /// share of the seats that one request would.
    pub fn submit_all(&self, requests: Vec<(Request, Sink)>) -> Result<Vec<Ticket>, Refusal> {
        let Handle { rules, mailbox, .. } = &*self.0;
        requests.iter().try_for_each(|(request, _)| rules.check(request))?;
        let ids = mailbox.submit(requests)?;
        Ok(ids.into_iter().map(|id| Ticket { id, mailbox: mailbox.clone() }).collect())
    }

    /// Runs one step of an encoder that needs no cache but scratch pages, in the order of the calls.
    pub fn encode(&self, job: EncoderJob, encoded: Encoded) {
        self.0.mailbox.send(Command::Control(Control::Encode(job, encoded)));
    }

    /// Includes the effect of every event that has been delivered.
    pub fn stats(&self) -> Stats {
        self.0.mailbox.stats()
    }

    pub fn health(&self) -> Result<(), Stopped> {
        self.0.mailbox.health()
    }

    /// Times each op of the requests that are submitted from now on.
    pub fn start_profile(&self) {
        self.0.mailbox.send(Command::Control(Control::StartProfile));
    }

    /// Blocks until the step under way is done.
    pub fn finish_profile(&self) -> Result<Vec<OpProfile>, Stopped> {
        let (sender, receiver) = mpsc::channel();
        self.0.mailbox.send(Command::Control(Control::FinishProfile(sender)));
        receiver.recv().map_err(|_| self.health().err().unwrap_or(Stopped::Shutdown))
    }

    /// Fails the unfinished requests, and returns once the disk cache is written and the backend
    /// dropped.
    pub fn shutdown(&self) {
        self.0.shutdown();
    }
}

impl Handle {
    fn shutdown(&self) {
        self.mailbox.send(Command::Control(Control::Shutdown));
        let thread = self.thread.lock().unwrap_or_else(PoisonError::into_inner).take();
        // A sink may hold the last handle, and a thread cannot wait for itself.
        if let Some(thread) = thread.filter(|t| t.thread().id() != thread::current().id())
            && thread.join().is_err()
        {
            tracing::error!("the engine's thread panicked as it stopped");
        }
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.shutdown();
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        self.mailbox.send(Command::Cancel(self.id));
    }
}
