//! What a caller can ask of a transcription.

use crate::{Error, Result, Setting};

/// How to transcribe. Start from the default, and set fields.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TranscribeOptions {
    /// What is spoken, as a code such as `de` or a name such as `German`. By default it is detected.
    pub language: Option<String>,
    /// Whether to write English, whatever is spoken. Whisper only.
    pub translate: bool,
    /// Text that sets the style and spells rare words. Only the end of a long one counts.
    pub prompt: Option<String>,
    /// How finely the text is timed.
    pub timestamps: Timestamps,
    /// From 0, which takes the most likely tokens, to 1. Whisper raises it to escape a loop.
    pub temperature: f32,
    /// The most tokens for each 30 seconds. By default there is room for any speech.
    pub max_tokens: Option<usize>,
}

/// How finely a transcript is timed. Whisper may punctuate differently when it is asked for times.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Timestamps {
    /// Times do not matter, so a segment may be 30 seconds long.
    Coarse,
    /// Whisper times each phrase. Qwen3-ASR has nothing finer than [`Timestamps::Coarse`].
    #[default]
    Segments,
    /// Each word too. Whisper only.
    Words,
}

impl TranscribeOptions {
    pub(super) fn check(&self) -> Result<()> {
        if !(0.0..=1.0).contains(&self.temperature) {
            return Err(Error::invalid(Setting::Temperature, "must be from 0 to 1"));
        }
        if self.max_tokens == Some(0) {
            return Err(Error::invalid(Setting::MaxTokens, "must be at least 1"));
        }
        Ok(())
    }
}
