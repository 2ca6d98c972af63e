//! Speech to text. Each recording is read a window at a time on a worker thread, which asks the
//! engine for that window's tokens, so the decoder's steps are shared among recordings.

mod language;
mod options;
mod qwen3_asr;
mod repetition;
mod session;
#[cfg(test)]
mod tests;
mod transcript;
mod transcription;
pub(crate) mod whisper;
pub(crate) mod window;
mod workers;

pub use language::Language;
pub use options::{Timestamps, TranscribeOptions};
pub use transcript::{Segment, Transcript, Word};
pub use transcription::{SpeechEvent, Transcription};

use crate::{Error, MemoryPlan, Model, Progress, Result};
use kiln_chat::Tokenizer;
use kiln_checkpoint::{Package, TokenizerSource};
use kiln_media::audio::{self, Recording};
use kiln_models::Model as Built;
use kiln_models::speech::Speech;
use kiln_program::TokenId;
use session::Session;
use std::io::{Read, Seek};
use std::sync::Arc;
use window::Window;
use workers::Workers;

/// What a running transcription holds at most: its codec, a window's samples and features, and
/// the tables that time its words.
pub(crate) const HOST_BYTES: u64 = 12 << 20;

/// A model's speech side.
pub(crate) struct Transcriber {
    family: Family,
    workers: Arc<Workers>,
}

enum Family {
    Whisper(Arc<whisper::Recognizer>),
    Qwen3Asr(Arc<qwen3_asr::Recognizer>),
}

/// A family's way through one recording.
trait Listener: Send {
    /// Reports the window's segments. Returns how many of its samples are dealt with, never 0.
    fn hear(&mut self, window: &Window, session: &mut Session) -> Result<usize>;

    fn language(&self) -> Option<Language>;
}

impl Transcriber {
    pub fn new(
        built: &Built,
        package: &Package,
        tokenizer: &Tokenizer,
        plan: &MemoryPlan,
    ) -> Result<Option<Self>> {
        let (vocabulary, context) = (built.network.vocabulary(), plan.context_length);
        let family = match built.speech.clone() {
            None => return Ok(None),
            Some(Speech::Whisper(model)) => {
                let tokens = whisper::Tokens::read(package, tokenizer, vocabulary)?;
                Family::Whisper(whisper::Recognizer::new(model, tokens, tokenizer, context).into())
            }
            Some(Speech::Qwen3Asr(model)) => Family::Qwen3Asr(
                qwen3_asr::Recognizer::new(model, package, tokenizer, context).into(),
            ),
        };
        Ok(Some(Self { family, workers: Workers::new(plan.sequences) }))
    }

    /// The recordings that are being worked on, and those that wait.
    pub fn load(&self) -> (usize, usize) {
        self.workers.load()
    }
}

/// MLX's copies of Whisper have no tokenizer, and use that of the original.
pub(crate) fn tokenizer_source(
    package: &Package,
    progress: &dyn Fn(Progress),
) -> Result<TokenizerSource> {
    let vocabulary = package.config().size("n_vocab").ok().filter(|_| !package.has_tokenizer());
    let original = vocabulary.and_then(whisper::original);
    let Some(original) = original else { return package.tokenizer().map_err(Error::load) };
    let report = |at| progress(Progress::downloading(at));
    let fetched = kiln_models::hub().resolve_tokenizer(original, &report);
    fetched.and_then(|folder| TokenizerSource::read(&folder)).map_err(|cause| {
        let folder = package.path().display();
        Error::Load(format!("{folder} has no tokenizer.json; copy in that of {original}: {cause}"))
    })
}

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
        let Some(Transcriber { family, workers }) = &self.0.transcriber else {
            let family = &self.info().family;
            let reason = format!("{family} is a text model; audio needs Whisper or Qwen3-ASR");
            return Err(Error::invalid("model", reason));
        };
        options.check()?;
        let listener: Box<dyn Listener> = match family {
            Family::Whisper(recognizer) => Box::new(recognizer.listen(options)?),
            Family::Qwen3Asr(recognizer) => Box::new(recognizer.listen(options)?),
        };
        let recording = Recording::open(Box::new(audio) as Box<dyn audio::Readable>)?;
        Transcription::start(&self.0.engine, workers, recording, listener, options.translate)
    }
}

/// The last `most` tokens of a caller's prompt, with no control token among them.
fn prompt_tokens(tokenizer: &Tokenizer, prompt: &str, most: usize) -> Result<Vec<TokenId>> {
    /// Hardly any token is longer, so what lies further back need not be tokenized.
    const TOKEN_BYTES: usize = 32;
    let start = prompt.floor_char_boundary(prompt.len().saturating_sub(most * TOKEN_BYTES));
    let mut tokens = tokenizer.encode_bare(&prompt[start..])?;
    tokens.retain(|&token| !tokenizer.is_special(token));
    Ok(tokens[tokens.len().saturating_sub(most)..].iter().copied().map(TokenId).collect())
}
