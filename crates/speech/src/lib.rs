//! Speech to text. Internal to Kiln, apart from the types that the `kiln` library exports.
//!
//! Each recording is read a window at a time on a worker thread, which asks the
//! engine for that window's tokens, so the decoder's steps are shared among recordings.

mod error;
mod language;
mod options;
mod qwen3_asr;
mod repetition;
mod session;
mod transcript;
mod transcription;
pub mod whisper;
pub mod window;
mod workers;

pub use error::{Error, Result, Setting};
pub use language::Language;
pub use options::{Timestamps, TranscribeOptions};
pub use transcript::{Segment, Transcript, Word};
pub use transcription::{SpeechEvent, Transcription};

use kiln_chat::Tokenizer;
use kiln_checkpoint::Package;
use kiln_engine::Engine;
use kiln_media::audio::{self, Recording};
use kiln_models::Model as Built;
use kiln_models::speech::Speech;
use kiln_program::TokenId;
use session::Session;
use std::sync::Arc;
use window::Window;
use workers::Workers;

/// What a running transcription holds at most: its codec, a window's samples and features, and
/// the tables that time its words.
pub const HOST_BYTES: u64 = 12 << 20;

/// A model's speech side.
pub struct Transcriber {
    family: Family,
    workers: Arc<Workers>,
}

enum Family {
    Whisper(Arc<whisper::Recognizer>),
    Qwen3Asr(Arc<qwen3_asr::Recognizer>),
}

/// A family's way through one recording.
trait Decoder: Send {
    /// Reports the window's segments. Returns how many of its samples are dealt with, never 0.
    fn decode_window(&mut self, window: &Window, session: &mut Session) -> Result<usize>;

    fn language(&self) -> Option<Language>;
}

impl Transcriber {
    pub fn new(
        built: &Built,
        package: &Package,
        tokenizer: &Tokenizer,
        context: usize,
        sequences: usize,
    ) -> Result<Option<Self>> {
        let vocabulary = built.network.vocabulary();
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
        Ok(Some(Self { family, workers: Workers::new(sequences) }))
    }

    /// Blocks while it looks through the file.
    pub fn start(
        &self,
        engine: &Engine,
        audio: Box<dyn audio::Readable>,
        options: &TranscribeOptions,
    ) -> Result<Transcription> {
        options.check()?;
        let decoder: Box<dyn Decoder> = match &self.family {
            Family::Whisper(recognizer) => Box::new(recognizer.decoder(options)?),
            Family::Qwen3Asr(recognizer) => Box::new(recognizer.decoder(options)?),
        };
        let recording = Recording::open(audio)?;
        Transcription::start(engine, &self.workers, recording, decoder, options.translate)
    }

    /// The recordings that are being worked on, and those that wait.
    pub fn load(&self) -> (usize, usize) {
        self.workers.load()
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
