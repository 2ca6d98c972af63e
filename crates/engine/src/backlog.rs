//! Counts the events that a caller has yet to read, so that a slow reader pauses its requests.

use crate::mailbox::{Command, Mailbox};
use crate::{Event, Finish, Logprobs};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};

/// Comes from [`crate::Engine::backlog`]. The requests that share it pause when it is full, and go
/// on once half of it has been read. Meanwhile they hold no seat, and their pages stay cached.
#[derive(Clone)]
pub struct Backlog(Arc<Shared>);

struct Shared {
    limit: usize,
    unread: Mutex<Unread>,
    mailbox: Weak<Mailbox>,
}

#[derive(Default)]
struct Unread {
    bytes: usize,
    is_full: bool,
}

impl Backlog {
    pub(crate) fn new(limit: usize, mailbox: &Arc<Mailbox>) -> Self {
        Self(Arc::new(Shared { limit, unread: Mutex::default(), mailbox: Arc::downgrade(mailbox) }))
    }

    /// The caller says this of each event that it takes from its queue.
    pub fn read(&self, event: &Event) {
        let mut unread = self.lock();
        unread.bytes = unread.bytes.saturating_sub(bytes(event));
        if unread.is_full && unread.bytes <= self.0.limit / 2 {
            unread.is_full = false;
            drop(unread);
            self.0.mailbox.upgrade().inspect(|mailbox| mailbox.send(Command::Wake));
        }
    }

    pub(crate) fn add(&self, event: &Event) {
        let mut unread = self.lock();
        unread.bytes += bytes(event);
        unread.is_full |= unread.bytes > self.0.limit;
    }

    pub(crate) fn is_full(&self) -> bool {
        self.lock().is_full
    }

    fn lock(&self) -> MutexGuard<'_, Unread> {
        self.0.unread.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

fn bytes(event: &Event) -> usize {
    /// A queue's link, and the allocator's header.
    const OVERHEAD: usize = 32;
    let scores = |scores: &Logprobs| size_of_val(scores) + size_of_val(&*scores.top) + OVERHEAD;
    let held: usize = match event {
        Event::PromptLogprobs(rows) => rows.iter().map(scores).sum(),
        Event::Kept { values, .. } => values.iter().map(|value| size_of_val(&**value)).sum(),
        Event::Token(token) | Event::Finished(Finish::EndToken(token)) => {
            token.logprobs.iter().map(scores).sum()
        }
        Event::Started { .. } | Event::Finished(_) | Event::Failed(_) => 0,
    };
    size_of_val(event) + OVERHEAD + held
}
