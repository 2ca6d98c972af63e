//! Which models are loaded, who uses them, and who waits.
//!
//! A request for a loaded model gets a [`Lease`] at once. Any other joins one line, which a
//! [`Steward`] serves in the order of arrival, one load at a time.

mod steward;
#[cfg(test)]
mod tests;

pub use steward::Steward;

use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use crate::error::Result;

/// The most requests that wait for models.
const LINE_LIMIT: usize = 256;

/// The memory and the models, as the table sees them.
pub trait Loader: Send + Sync + 'static {
    type Source: Clone + Send;
    type Plan;
    type Model: Clone + Send;

    /// Sizes a model as if only `pinned` were loaded. It may block.
    fn plan(&self, source: &Self::Source, pinned: &[Self::Model]) -> Result<Self::Plan>;

    /// Whether the plan would fit once the models `without` are unloaded.
    fn has_room(&self, plan: &Self::Plan, without: &[Self::Model]) -> bool;

    /// Blocks. It fails if there is no room.
    fn load(&self, source: &Self::Source, plan: Self::Plan) -> Result<Self::Model>;

    /// Returns once the model's memory is free.
    fn unload(&self, source: &Self::Source, model: Self::Model);

    /// Whether it can no longer answer.
    fn is_broken(&self, model: &Self::Model) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ModelId(usize);

/// How long a model stays loaded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Retention {
    /// Until it is stopped.
    Pinned,
    /// Until its memory is needed.
    UntilNeeded,
    /// The same, but no longer than this after its last request.
    For(Duration),
}

pub struct Table<L: Loader> {
    pub loader: L,
    state: Mutex<State<L>>,
    changed: Condvar,
}

struct State<L: Loader> {
    slots: Vec<Slot<L>>,
    arrivals: u64,
    /// Whether the steward has something new to look at.
    has_news: bool,
    closed: bool,
}

struct Slot<L: Loader> {
    source: L::Source,
    retention: Retention,
    model: Option<L::Model>,
    leases: usize,
    last_used: Instant,
    /// Its memory is promised to the first in line, so it takes no new request.
    draining: bool,
    /// By their arrival.
    waiting: Vec<(u64, oneshot::Sender<Result<Lease<L>>>)>,
    /// Those who asked for it to be unloaded. They hear of it when their sender is dropped.
    stopping: Vec<oneshot::Sender<()>>,
}

/// Keeps a model loaded.
pub struct Lease<L: Loader> {
    pub model: L::Model,
    table: Arc<Table<L>>,
    id: ModelId,
}

/// A model's place in the table at one moment.
pub struct Status<M> {
    pub model: Option<M>,
    pub leases: usize,
    pub waiting: usize,
    pub last_used: Instant,
    pub expires: Option<Instant>,
}

impl<L: Loader> Table<L> {
    pub fn new(loader: L) -> Arc<Self> {
        let state = State { slots: Vec::new(), arrivals: 0, has_news: false, closed: false };
        Arc::new(Self { loader, state: Mutex::new(state), changed: Condvar::new() })
    }

    pub fn add(
        &self,
        source: L::Source,
        retention: Retention,
        loaded: Option<L::Model>,
    ) -> ModelId {
        self.change(|state| {
            state.slots.push(Slot {
                source,
                retention,
                model: loaded,
                leases: 0,
                last_used: Instant::now(),
                draining: false,
                waiting: Vec::new(),
                stopping: Vec::new(),
            });
            ModelId(state.slots.len() - 1)
        })
    }

    /// Waits until the model is loaded. Dropping the future leaves the line.
    pub async fn lease(self: Arc<Self>, id: ModelId) -> Result<Lease<L>> {
        let (sender, receiver) = oneshot::channel();
        {
            let mut state = self.lock();
            if let Some(lease) = self.try_lease(&mut state.slots[id.0], id) {
                return Ok(lease);
            }
            if state.slots.iter().map(|slot| slot.waiting.len()).sum::<usize>() >= LINE_LIMIT {
                return Err(kiln::Error::Busy.into());
            }
            state.arrivals += 1;
            let arrival = state.arrivals;
            state.slots[id.0].waiting.push((arrival, sender));
        }
        let mut place = Place { receiver, table: &self };
        self.change(|_| ());
        let stopped = |_| Err(kiln::Error::Stopped("the server is stopping".into()).into());
        (&mut place.receiver).await.unwrap_or_else(stopped)
    }

    /// Unloads the model when its running requests have finished. Returns whether it was loaded.
    pub async fn stop(&self, id: ModelId) -> bool {
        let (sender, unloaded) = oneshot::channel();
        let was_loaded = self.change(|state| {
            let slot = &mut state.slots[id.0];
            slot.stopping.extend(slot.model.as_ref().map(|_| sender));
            slot.model.is_some()
        });
        unloaded.await.ok();
        was_loaded
    }

    /// Changes how long a model stays loaded, unless it is pinned.
    pub fn retain(&self, id: ModelId, retention: Retention) {
        self.change(|state| {
            let slot = &mut state.slots[id.0];
            if slot.retention != Retention::Pinned {
                slot.retention = retention;
            }
        });
    }

    pub fn status(&self, id: ModelId) -> Status<L::Model> {
        let slot = &self.lock().slots[id.0];
        Status {
            model: slot.model.clone(),
            leases: slot.leases,
            waiting: slot.waiting.len(),
            last_used: slot.last_used,
            expires: slot.expires(),
        }
    }

    /// Whether the model could be loaded with no other unloaded. It blocks.
    pub fn fits_now(&self, id: ModelId) -> bool {
        self.plan(id).is_ok_and(|plan| self.loader.has_room(&plan, &[]))
    }

    /// Ends the steward's thread.
    pub fn close(&self) {
        self.change(|state| state.closed = true);
    }

    fn plan(&self, id: ModelId) -> Result<L::Plan> {
        let state = self.lock();
        let pinned = state.slots.iter().filter(|slot| slot.retention == Retention::Pinned);
        let pinned: Vec<_> = pinned.filter_map(|slot| slot.model.clone()).collect();
        let source = state.slots[id.0].source.clone();
        drop(state);
        self.loader.plan(&source, &pinned)
    }

    fn try_lease(self: &Arc<Self>, slot: &mut Slot<L>, id: ModelId) -> Option<Lease<L>> {
        let model = slot.model.clone().filter(|_| !slot.draining && !self.must_go(slot))?;
        Some(self.lease_of(slot, id, model))
    }

    fn lease_of(self: &Arc<Self>, slot: &mut Slot<L>, id: ModelId, model: L::Model) -> Lease<L> {
        (slot.leases, slot.last_used) = (slot.leases + 1, Instant::now());
        Lease { model, table: self.clone(), id }
    }

    /// A pinned model that breaks stays, so that the server's health says so.
    fn must_go(&self, slot: &Slot<L>) -> bool {
        let is_broken = slot.model.as_ref().is_some_and(|model| self.loader.is_broken(model));
        !slot.stopping.is_empty() || is_broken && slot.retention != Retention::Pinned
    }

    fn change<T>(&self, change: impl FnOnce(&mut State<L>) -> T) -> T {
        let mut state = self.lock();
        state.has_news = true;
        self.changed.notify_one();
        change(&mut state)
    }

    /// No lease may be dropped while this is held.
    fn lock(&self) -> MutexGuard<'_, State<L>> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<L: Loader> Slot<L> {
    fn expires(&self) -> Option<Instant> {
        let is_idle = self.model.is_some() && self.leases == 0 && self.waiting.is_empty();
        match self.retention {
            Retention::For(time) if is_idle => self.last_used.checked_add(time),
            _ => None,
        }
    }
}

impl<L: Loader> Drop for Lease<L> {
    fn drop(&mut self) {
        self.table.change(|state| {
            let slot = &mut state.slots[self.id.0];
            (slot.leases, slot.last_used) = (slot.leases - 1, Instant::now());
        });
    }
}

/// A place in the line. Giving it up may let a draining model take requests again.
struct Place<'a, L: Loader> {
    receiver: oneshot::Receiver<Result<Lease<L>>>,
    table: &'a Table<L>,
}

impl<L: Loader> Drop for Place<'_, L> {
    fn drop(&mut self) {
        self.receiver.close();
        self.table.change(|_| ());
    }
}
