//! Speech to text.

use crate::{Error, Model, Result, SpeechEvent, TranscribeOptions, Transcript};
use std::fmt;
use std::io::{Read, Seek};

impl Model {
    /// Starts turning speech into text. `audio` is a file or a [`std::io::Cursor`] over one: WAV,
    /// FLAC, MP3, Ogg, WebM, M4A or MP4, of up to four hours, at any rate and with any channels.
    ///
    /// This blocks while it looks through the file. Wrong options fail here, as does a file that is
    /// not audio, is cut short or is too long.
    ///
    /// ```no_run
    /// use kiln::{LoadOptions, Model, TranscribeOptions};
    ///
    /// let model = Model::load("openai/whisper-base", &LoadOptions::default())?;
    /// let audio = std::fs::File::open("talk.m4a")?;
    /// let transcript = model.transcribe(audio, &TranscribeOptions::default())?.finish()?;
    /// print!("{}", transcript.to_srt());
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn transcribe(
        &self,
        audio: impl Read + Seek + Send + Sync + 'static,
        options: &TranscribeOptions,
    ) -> Result<Transcription> {
        let Some(transcriber) = &self.0.transcriber else {
            let family = &self.info().family;
            let reason = format!("{family} is a text model; audio needs Whisper or Qwen3-ASR");
            return Err(Error::invalid("model", reason));
        };
        Ok(Transcription(transcriber.start(&self.0.engine, Box::new(audio), options)?))
    }
}

/// A recording that is being transcribed. Dropping it stops the work.
///
/// Iterating blocks; async code calls [`Transcription::next_event`]. Either ends after
/// [`SpeechEvent::Finished`], or after one error.
#[must_use = "dropping a transcription stops it"]
pub struct Transcription(kiln_speech::Transcription);

impl Transcription {
    /// The length of the recording, as its container gives it.
    pub fn seconds(&self) -> f64 {
        self.0.seconds()
    }

    /// Waits for the next event. It works on any executor, and loses nothing if it is cancelled.
    pub async fn next_event(&mut self) -> Option<Result<SpeechEvent>> {
        Some(self.0.next_event().await?.map_err(Error::from))
    }

    /// Blocks until the whole transcript is there.
    pub fn finish(self) -> Result<Transcript> {
        for event in self {
            if let SpeechEvent::Finished(transcript) = event? {
                return Ok(transcript);
            }
        }
        Err(Error::Failed("this transcription has already ended".into()))
    }
}

impl fmt::Debug for Transcription {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transcription").field("seconds", &self.seconds()).finish_non_exhaustive()
    }
}

impl Iterator for Transcription {
    type Item = Result<SpeechEvent>;

    fn next(&mut self) -> Option<Self::Item> {
        pollster::block_on(self.next_event())
    }
}

#[cfg(test)]
mod tests;
