//! Whisper's speed over whole windows: the features, the encoder, and a set number of tokens.

use super::{Bench, Measurement, Run};
use kiln::{Error, Result};
use kiln_engine::{Event, Prompt, Request};
use kiln_media::audio::{MelBank, seconds};
use kiln_program::TokenId;
use kiln_speech::whisper::{Rules, Tokens, source};
use kiln_speech::window::WINDOW;
use std::sync::{Arc, mpsc};
use std::time::Instant;

/// One for each 20 ms of a window, with both ends.
const TIMESTAMPS: usize = 1501;

impl Bench {
    /// For Whisper only: the real-time factor, which is the seconds of audio that a second takes
    /// in, summed over the streams, and the measurement behind it.
    pub fn transcribe(&mut self) -> Result<Option<(f64, Measurement)>> {
        let Some(model) = self.whisper.clone() else { return Ok(None) };
        let (mel, tokens) = (MelBank::new(model.mel_bands), self.work.decode.max(1));
        let too_small =
            || crate::load_error("this vocabulary is too small for Whisper's timestamps");
        let last_control = self.vocabulary.checked_sub(TIMESTAMPS + 1).filter(|&last| last > 0);
        let no_timestamps = TokenId(last_control.ok_or_else(too_small)? as u32);
        let end = TokenId(no_timestamps.0 - 1);
        let controls = Arc::new(Tokens { end, no_timestamps, ..Tokens::default() });

        let measured = self.measure(tokens, |bench, run| {
            let noise = |_| bench.random.vector(WINDOW, 0.0, 0.1);
            let windows: Vec<_> = (0..bench.work.streams).map(noise).collect();
            let (engine, sampling) = (&bench.engine, &bench.work.sampling);
            let hear = |samples: &[f32]| {
                let rules = Rules {
                    tokens: controls.clone(),
                    opening: Vec::new(),
                    timed: true,
                    no_speech_probability: Arc::default(),
                };
                let source = Some(source(&model, &mel, samples));
                let request = Request {
                    prompt: Prompt { source, ..vec![controls.start].into() },
                    max_tokens: tokens,
                    sampling: sampling.clone(),
                    logprobs: Some(0),
                    processor: Some(Box::new(rules)),
                    ..Request::default()
                };
                let (sender, events) = mpsc::channel();
                let _ticket = engine.submit(request, Box::new(move |e| drop(sender.send(e))))?;
                match events.iter().last() {
                    Some(Event::Failed(failure)) => Err(failure.into()),
                    _ => Ok(()),
                }
            };
            if run == Run::Profiled {
                engine.start_profile();
            }
            let start = Instant::now();
            std::thread::scope(|scope| {
                let streams: Vec<_> = windows.iter().map(|at| scope.spawn(|| hear(at))).collect();
                let panicked = |_| Err(Error::Failed("a stream hit an internal error".into()));
                streams.into_iter().try_for_each(|stream| stream.join().unwrap_or_else(panicked))
            })?;
            Ok((windows.len() * tokens) as f64 / start.elapsed().as_secs_f64())
        })?;
        Ok(measured.map(|m| (m.tokens_per_second / tokens as f64 * seconds(WINDOW), m)))
    }
}
