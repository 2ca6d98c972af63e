//! The families that turn speech into text, and how features are laid out for their encoders.

mod convolution;
mod layer;
pub(crate) mod qwen3_asr;
pub(crate) mod whisper;

pub use qwen3_asr::Qwen3Asr;
pub use whisper::Whisper;

use std::sync::Arc;

/// The spectrogram frames in 30 seconds, the most that is read at once.
pub const WINDOW_FRAMES: usize = 3000;

#[derive(Clone, Debug)]
pub enum Speech {
    Whisper(Arc<Whisper>),
    Qwen3Asr(Arc<Qwen3Asr>),
}

impl Speech {
    /// The most tokens that a window of audio takes in the decoder's prompt.
    pub fn span_rows(&self) -> usize {
        match self {
            Self::Whisper(_) => 0,
            Self::Qwen3Asr(model) => model.tokens(WINDOW_FRAMES),
        }
    }
}
