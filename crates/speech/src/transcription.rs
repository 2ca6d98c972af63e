//! The caller's end of a transcription.

use super::session::{Session, Signal};
use super::workers::{Place, Workers};
use super::{Decoder, Segment, Transcript};
use crate::{Error, Result};
use futures_channel::mpsc::{UnboundedReceiver, unbounded};
use futures_util::StreamExt;
use kiln_engine::Engine;
use kiln_media::audio::Recording;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

/// News of a transcription.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum SpeechEvent {
    /// The next stretch of speech. It will not change.
    Segment(Segment),
    /// So many seconds of the recording are done.
    Progress(f64),
    /// The last event, with all the segments again.
    Finished(Transcript),
}

/// A recording that is being transcribed. Dropping it stops the work.
pub struct Transcription {
    events: UnboundedReceiver<Result<SpeechEvent>>,
    signals: mpsc::Sender<Signal>,
    seconds: f64,
    _place: Place,
}

impl Transcription {
    pub(super) fn start(
        engine: &Engine,
        workers: &Arc<Workers>,
        recording: Recording,
        decoder: Box<dyn Decoder>,
        translated: bool,
    ) -> Result<Self> {
        engine.health()?;
        let (sender, events) = unbounded();
        let session = Session::new(engine.clone(), sender.clone());
        let (signals, seconds) = (session.signals(), recording.expected_seconds());
        let job = move || {
            let outcome = catch_unwind(AssertUnwindSafe(|| session.run(recording, decoder)));
            let internal =
                |_| Err(Error::Internal("this transcription hit an internal error".into()));
            let finished = |whole| SpeechEvent::Finished(Transcript { translated, ..whole });
            // Nobody listens to one that was cancelled.
            sender.unbounded_send(outcome.unwrap_or_else(internal).map(finished)).ok();
        };
        Ok(Self { events, signals, seconds, _place: workers.submit(Box::new(job))? })
    }

    /// The length of the recording, as its container gives it.
    pub fn seconds(&self) -> f64 {
        self.seconds
    }

    /// Waits for the next event. It works on any executor, and loses nothing if it is cancelled.
    pub async fn next_event(&mut self) -> Option<Result<SpeechEvent>> {
        self.events.next().await
    }
}

impl Drop for Transcription {
    fn drop(&mut self) {
        // Its worker may have finished.
        self.signals.send(Signal::Cancel).ok();
    }
}
