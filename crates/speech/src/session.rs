//! The worker's end of a transcription, where waiting for the engine blocks.

use super::window::Window;
use super::{Decoder, Segment, SpeechEvent, Transcript};
use crate::{Error, Result};
use futures_channel::mpsc::UnboundedSender;
use kiln_engine::ScoredToken;
use kiln_engine::{Engine, Event, Finish, Generated, Request, Sampling};
use kiln_media::audio::{Recording, seconds};
use kiln_program::ProgramId;
use std::sync::{Arc, mpsc};

pub(super) enum Signal {
    /// With the number of its request, as one that was broken off may still send some.
    Engine(usize, Event),
    Cancel,
}

pub(super) struct Session {
    engine: Engine,
    events: UnboundedSender<Result<SpeechEvent>>,
    signals: (mpsc::Sender<Signal>, mpsc::Receiver<Signal>),
    requests: usize,
    transcript: Transcript,
}

/// All that the engine gave for a request.
#[derive(Default)]
pub(super) struct Reply {
    pub tokens: Vec<ScoredToken>,
    /// The log-probability of the end token, if the model chose to end.
    pub end: Option<f32>,
    pub encoder_values: Option<Arc<[Vec<f32>]>>,
    pub decoder_values: Vec<Vec<f32>>,
}

impl Session {
    pub fn new(engine: Engine, events: UnboundedSender<Result<SpeechEvent>>) -> Self {
        let transcript = Transcript::default();
        Self { engine, events, signals: mpsc::channel(), requests: 0, transcript }
    }

    pub fn signals(&self) -> mpsc::Sender<Signal> {
        self.signals.0.clone()
    }

    pub fn run(
        mut self,
        mut recording: Recording,
        mut decoder: Box<dyn Decoder>,
    ) -> Result<Transcript> {
        while let Some(window) = Window::next(&mut recording)? {
            let done = match window.leading_silence() {
                0 => decoder.decode_window(&window, &mut self)?,
                silence => silence,
            };
            recording.skip(done);
            self.send(SpeechEvent::Progress(seconds(recording.position())))?;
        }
        let (language, seconds) = (decoder.language(), seconds(recording.position()));
        Ok(Transcript { language, seconds, ..self.transcript })
    }

    /// A segment with no text is left out.
    pub fn report(&mut self, mut segment: Segment) -> Result<()> {
        segment.text.truncate(segment.text.trim_end().len());
        if segment.text.is_empty() {
            return Ok(());
        }
        self.transcript.segments.push(segment.clone());
        self.send(SpeechEvent::Segment(segment))
    }

    /// Runs a request to its end, or until `is_hopeless` says so of the tokens so far.
    pub fn ask(
        &mut self,
        request: Request,
        is_hopeless: impl Fn(&[ScoredToken]) -> bool,
    ) -> Result<Reply> {
        self.requests += 1;
        let (number, signals) = (self.requests, self.signals());
        self.transcript.usage.prompt_tokens += request.prompt.tokens.len();
        let sink = move |event| drop(signals.send(Signal::Engine(number, event)));
        let _ticket = self.engine.submit(request, Box::new(sink))?;
        let mut reply = Reply::default();
        loop {
            let event = match self.signals.1.recv() {
                Ok(Signal::Engine(of, event)) if of == number => event,
                Ok(Signal::Engine(..)) => continue,
                Ok(Signal::Cancel) | Err(_) => return Err(cancelled()),
            };
            let usage = &mut self.transcript.usage;
            match event {
                Event::Started { cached_tokens } => usage.cached_tokens += cached_tokens,
                Event::PromptLogprobs(_) => {}
                Event::Kept { program: ProgramId::DECODER, values } => {
                    reply.decoder_values.resize(values.len(), Vec::new());
                    let pairs = reply.decoder_values.iter_mut().zip(&*values);
                    pairs.for_each(|(all, rows)| all.extend(rows));
                }
                Event::Kept { values, .. } => reply.encoder_values = Some(values),
                Event::Token(generated) => {
                    usage.output_tokens += 1;
                    reply.tokens.push(scored(generated));
                    if is_hopeless(&reply.tokens) {
                        return Ok(reply);
                    }
                }
                Event::Finished(Finish::EndToken(generated)) => {
                    usage.output_tokens += 1;
                    return Ok(Reply { end: scored(generated).logprob, ..reply });
                }
                Event::Finished(_) => return Ok(reply),
                Event::Failed(failure) => return Err(failure.into()),
            }
        }
    }

    fn send(&self, event: SpeechEvent) -> Result<()> {
        self.events.unbounded_send(Ok(event)).map_err(|_| cancelled())
    }
}

impl Reply {
    pub fn average_logprob(&self) -> f32 {
        let logprobs = self.tokens.iter().filter_map(|token| token.logprob).chain(self.end);
        logprobs.clone().sum::<f32>() / logprobs.count().max(1) as f32
    }
}

/// A request that reports its log-probabilities, and gives the same tokens each time.
pub(super) fn sampled_at(temperature: f32) -> Request {
    let mut sampling = Sampling::default();
    sampling.temperature = temperature;
    Request {
        sampling,
        seed: temperature.to_bits().into(),
        logprobs: Some(0),
        ..Request::default()
    }
}

fn scored(Generated { token, logprobs }: Generated) -> ScoredToken {
    ScoredToken::new(token, logprobs)
}

fn cancelled() -> Error {
    Error::Internal("the transcription was cancelled".into())
}
