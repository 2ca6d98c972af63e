//! Runs each request's constraint on a thread of its own, because a client decides what it costs.
//!
//! A step waits a moment for a mask. A later one holds up only its own request, whose logits wait
//! on the host.

use super::requests::Requests;
use crate::guard::guarded;
use crate::mailbox::{Command, Mailbox};
use crate::{Constraint, Event, Finish, Progress, RequestId};
use kiln_program::TokenId;
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::sleep;
use std::time::{Duration, Instant};

/// What the threads of one engine share.
#[derive(Clone)]
pub(super) struct MaskThreads {
    mailbox: Arc<Mailbox>,
    wait: Duration,
    /// Slow constraints take turns, so that together they use about one core.
    slow_lane: Arc<Mutex<()>>,
}

/// The engine's end of one constraint.
pub(super) struct Masks {
    /// Each token of the reply, and whether it is the last.
    tokens: Sender<(TokenId, bool)>,
    answers: Receiver<Answer>,
    is_pending: bool,
    /// Whether the latest mask was late, so that the next is not waited for.
    is_slow: bool,
    /// The row that the pending mask is for, once its step is done.
    pub parked: Option<Vec<f32>>,
}

struct Answer {
    next: Result<Next, String>,
    was_slow: bool,
}

enum Next {
    Mask(Option<Arc<[u32]>>),
    End(Finish),
}

impl MaskThreads {
    pub fn new(mailbox: Arc<Mailbox>, wait: Duration) -> Self {
        Self { mailbox, wait, slow_lane: Arc::default() }
    }

    /// When a step that starts to wait now stops waiting.
    pub fn deadline(&self) -> Instant {
        Instant::now() + self.wait
    }

    /// Starts on the first mask. The thread ends when the [`Masks`] are dropped.
    pub fn start(&self, mut constraint: Box<dyn Constraint>) -> Result<Masks, String> {
        let ((tokens, accepted), (answer, answers)) = (channel(), channel());
        let Self { mailbox, wait, slow_lane } = self.clone();
        let work = move || {
            let mut was_slow = false;
            for token in [None].into_iter().chain(accepted.iter().map(Some)) {
                let _turn = was_slow.then(|| await_turn(&slow_lane));
                let started = Instant::now();
                let next = guarded(|| advance(&mut *constraint, token)).flatten();
                was_slow = started.elapsed() > wait;
                if answer.send(Answer { next, was_slow }).is_err() {
                    return;
                }
                mailbox.send(Command::Wake);
            }
        };
        let thread = std::thread::Builder::new().name("kiln-masks".into()).spawn(work);
        thread.map_err(|cause| format!("cannot start a thread for the grammar: {cause}"))?;
        Ok(Masks { tokens, answers, is_pending: true, is_slow: false, parked: None })
    }
}

/// Gives up after a while, because the constraint that has the lane may be waiting for this one.
fn await_turn(lane: &Mutex<()>) -> Option<MutexGuard<'_, ()>> {
    const TRIES: usize = 100;
    (0..TRIES).find_map(|_| lane.try_lock().inspect_err(|_| sleep(Duration::from_millis(2))).ok())
}

fn advance(
    constraint: &mut dyn Constraint,
    token: Option<(TokenId, bool)>,
) -> Result<Next, String> {
    if let Some((token, is_last)) = token {
        match constraint.accept(token)? {
            Progress::Complete => return Ok(Next::End(Finish::Complete)),
            Progress::Open if !is_last => {}
            Progress::Open | Progress::Exhausted => return Ok(Next::End(Finish::Length)),
        }
    }
    constraint.mask().map(Next::Mask)
}

impl Masks {
    /// Tells the constraint of a token that joins the reply.
    pub fn accept(&mut self, token: TokenId, is_last: bool) {
        // A thread that has gone shows when its answer is awaited.
        self.tokens.send((token, is_last)).ok();
        self.is_pending = true;
    }
}

impl Requests {
    /// Takes in the answers that come by the deadline, and chooses the tokens that waited for them.
    pub fn collect_masks(&mut self, deadline: Instant) {
        let pending = self.replies.iter().filter_map(|(&id, reply)| {
            reply.masks.as_ref().is_some_and(|masks| masks.is_pending).then_some(id)
        });
        for id in pending.collect::<Vec<_>>() {
            if let Err(cause) = self.collect_mask(id, deadline) {
                self.fail(id, cause);
            }
        }
    }

    /// Whether the request goes on, and its sampler has the mask for its next token.
    pub fn await_mask(&mut self, id: RequestId, deadline: Instant) -> Result<bool, String> {
        let Some(reply) = self.replies.get_mut(&id) else { return Ok(false) };
        let Some(masks) = reply.masks.as_mut().filter(|masks| masks.is_pending) else {
            return Ok(true);
        };
        let patience = deadline.saturating_duration_since(Instant::now());
        let patience = if masks.is_slow { Duration::ZERO } else { patience };
        let Answer { next, was_slow } = match masks.answers.recv_timeout(patience) {
            Ok(answer) => answer,
            Err(RecvTimeoutError::Timeout) => {
                masks.is_slow |= !patience.is_zero();
                return Ok(false);
            }
            Err(RecvTimeoutError::Disconnected) => return Err("the grammar's thread ended".into()),
        };
        (masks.is_pending, masks.is_slow) = (false, was_slow);
        match next? {
            Next::Mask(mask) => reply.sampler.set_mask(mask).map(|()| true),
            Next::End(finish) => {
                self.emit(id, Event::Finished(finish));
                Ok(false)
            }
        }
    }

    /// Takes the request out of the steps until its mask comes.
    pub fn park(&mut self, id: RequestId, logits: &[f32]) {
        if let Some(masks) = self.replies.get_mut(&id).and_then(|reply| reply.masks.as_mut()) {
            masks.parked = Some(logits.to_vec());
            self.scheduler.hold(id, true);
        }
    }

    fn collect_mask(&mut self, id: RequestId, deadline: Instant) -> Result<(), String> {
        if self.await_mask(id, deadline)?
            && let Some(reply) = self.replies.get_mut(&id)
            && let Some(logits) = reply.masks.as_mut().and_then(|masks| masks.parked.take())
        {
            self.scheduler.hold(id, false);
            self.extend(id, None, &logits)?;
        }
        Ok(())
    }
}
