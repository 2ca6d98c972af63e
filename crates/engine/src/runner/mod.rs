//! The loop on the engine's thread, which owns the scheduler and the backend.

mod disk;
mod encode;
mod flight;
mod masks;
mod requests;

use crate::disk::DiskTier;
use crate::guard::guarded;
use crate::mailbox::{Command, Control, Mailbox};
use crate::scheduler::Scheduler;
use crate::speculation::Speculation;
use crate::{DiskModel, Drafter, Options, StartError, Stopped};
use flight::Flight;
use kiln_program::{Backend, Capacity, Limits, Network, ProgramId, Result, Step};
use masks::MaskThreads;
use requests::Requests;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

pub(crate) struct Runner {
    backend: Box<dyn Backend>,
    network: Network,
    mailbox: Arc<Mailbox>,
    requests: Requests,
    /// Kept from one round to the next for its allocations.
    step: Step,
    flight: Option<Flight>,
    /// From submitting the latest settled step to having its tokens.
    step_time: Duration,
    disk: Option<DiskTier>,
}

impl Runner {
    pub fn new(
        backend: Box<dyn Backend>,
        network: &Network,
        limits: Limits,
        capacity: &Capacity,
        options: Options,
        drafters: Vec<Box<dyn Drafter>>,
        mailbox: Arc<Mailbox>,
    ) -> Self {
        let vocabulary = network.vocabulary();
        let speculation = Speculation::new(drafters, network, options, backend.runs_ahead());
        let scheduler = Scheduler::new(network, limits, capacity, options);
        let masks = MaskThreads::new(mailbox.clone(), options.mask_wait);
        let mut requests = Requests::new(scheduler, speculation, masks, vocabulary, limits.context);
        requests.deliver(&mailbox);
        let (network, step) = (network.clone(), Step::default());
        Self {
            backend,
            network,
            mailbox,
            requests,
            step,
            flight: None,
            step_time: Duration::ZERO,
            disk: None,
        }
    }

    /// Puts a tier on disk under the prefix cache.
    pub fn keep_on_disk(&mut self, model: DiskModel, limits: &Limits) -> Result<(), StartError> {
        let cache = self.requests.scheduler.cache();
        self.disk = DiskTier::open(model, &mut *self.backend, &self.network, limits, cache)?;
        Ok(())
    }

    /// Serves until it is shut down or broken, and then fails whatever is unfinished.
    pub fn run(mut self) {
        let cause = match guarded(|| self.serve()) {
            Ok(Ok(())) => Stopped::Shutdown,
            Ok(Err(error)) => Stopped::Device(error.to_string()),
            Err(message) => Stopped::Panic(message),
        };
        if cause != Stopped::Shutdown {
            tracing::error!("{cause}");
        }
        let unread = self.mailbox.close(cause.clone()).into_iter().flat_map(|c| match c {
            Command::Submit(group) => group,
            _ => Vec::new(),
        });
        self.requests.abandon(unread.map(|(id, _, sink)| (id, sink)), &cause);
        if cause == Stopped::Shutdown
            && let Ok(Err(error)) = guarded(|| self.flush_disk())
        {
            tracing::warn!("cannot write the last conversations to the disk cache: {error}");
        }
    }

    fn serve(&mut self) -> Result<()> {
        loop {
            if self.read_commands()?.is_break() {
                return Ok(());
            }
            let (had_flight, changes) = (self.flight.is_some(), self.requests.scheduler.changes());
            self.round()?;
            // The requests that are left may all wait for a mask or a reader.
            let stalled = !had_flight && changes == self.requests.scheduler.changes();
            if (stalled || self.requests.replies.is_empty()) && self.flight.is_none() {
                self.backend.rest();
                self.step_time = Duration::ZERO;
                self.requests.speculation.iter_mut().for_each(Speculation::rest);
                let until = self.next_turn_of_disk();
                self.mailbox.wait(until);
            }
        }
    }

    fn read_commands(&mut self) -> Result<ControlFlow<()>> {
        // Requests come first, so that each of them hears of it if the engine stops.
        let mut controls = Vec::new();
        for command in self.mailbox.take() {
            match command {
                Command::Submit(group) => {
                    let ids: Vec<_> = group.iter().map(|&(id, ..)| id).collect();
                    for (id, request, sink) in group {
                        self.requests.add(id, ids[0], request, sink);
                    }
                    self.look_up(&ids);
                }
                Command::Wake => {}
                Command::Cancel(id) => self.requests.cancel(id),
                Command::Control(control) => controls.push(control),
            }
        }
        for control in controls {
            self.settle()?;
            match control {
                Control::Encode(job, encoded) => encoded(self.encode_alone(&job)?),
                Control::StartProfile => self.backend.start_profile(),
                // The caller may have given up.
                Control::FinishProfile(sender) => drop(sender.send(self.backend.finish_profile())),
                Control::Shutdown => return Ok(ControlFlow::Break(())),
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// Submits one step. While it runs, the one before is settled and its own picks are prepared.
    fn round(&mut self) -> Result<()> {
        let follows = self.flight.as_ref().is_some_and(Flight::can_be_followed);
        if !follows || self.requests.would_draft() {
            self.settle()?;
        }
        // With a step in flight, the wait for masks comes after the next one is submitted.
        let is_idle = self.flight.is_none();
        let deadline = if is_idle { self.requests.mask_threads.deadline() } else { Instant::now() };
        self.requests.collect_masks(deadline);
        self.requests.pace();
        self.tend_disk()?;
        self.prepare()?;
        let is_drafting = self.flight.is_none() && self.requests.draft(&mut *self.backend)?;
        let mut spans = self.requests.scheduler.plan(&mut self.step);
        self.requests.deliver(&self.mailbox);
        let submitted = Instant::now();
        if !spans.is_empty() {
            self.backend.forward(ProgramId::DECODER, &self.step)?;
            self.requests.totals.steps += 1;
        }
        if is_drafting {
            let drafted = self.backend.wait()?.tokens;
            spans.iter_mut().for_each(|span| span.complete_draft(drafted));
        }
        self.settle()?;
        if spans.is_empty() {
            return Ok(());
        }
        let (picks, flight) = self.requests.picks(spans, self.step.tokens.len(), submitted);
        self.backend.pick(&picks)?;
        self.report_kept(flight.spans())?;
        self.flight = Some(flight);
        if self.backend.runs_ahead() { Ok(()) } else { self.settle() }
    }

    /// Admits requests, and runs the encoders that the next step needs.
    fn prepare(&mut self) -> Result<()> {
        let prepared = self.requests.scheduler.prepare();
        if let Some(disk) = &mut self.disk {
            prepared.restores.into_iter().for_each(|(id, it)| disk.restorer.restore(id, it));
        }
        let mut started = prepared.admitted;
        started.retain(|&(id, cached_tokens)| self.requests.start(id, cached_tokens));
        for encoding in prepared.encodings {
            // Encoders are slow, so nothing that is ready waits for them.
            self.settle()?;
            self.requests.deliver(&self.mailbox);
            if self.requests.replies.contains_key(&encoding.request) {
                self.encode(&encoding, started.iter().any(|&(id, _)| id == encoding.request))?;
            }
        }
        Ok(())
    }

    /// Waits for the step in flight, if there is one, and hands out its tokens.
    fn settle(&mut self) -> Result<()> {
        if let Some(flight) = self.flight.take() {
            self.requests.settle(&flight, self.backend.wait()?);
            self.step_time = flight.submitted.elapsed();
            if let Some(disk) = self.disk.as_mut().filter(|_| flight.is_mostly_prefill()) {
                disk.restorer.record_prefill(self.step_time, flight.rows);
            }
            self.requests.deliver(&self.mailbox);
        }
        Ok(())
    }
}
