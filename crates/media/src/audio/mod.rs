//! From the bytes of a recording to 16 kHz mono, and from there to what speech models read.

mod align;
mod codec;
mod container;
mod edits;
mod loudness;
mod matroska;
mod mel;
mod mp4;
mod recording;
mod resample;
mod source;
#[cfg(test)]
mod tests;

pub use align::{HeadAttention, align};
pub use loudness::Loudness;
pub use mel::MelBank;
pub use recording::Recording;
pub use source::Readable;

/// Samples in a second, after decoding.
pub const RATE: usize = 16_000;

/// Samples from one frame of a spectrogram to the next.
pub const FRAME: usize = 160;

/// The longest recording.
pub const MAX_HOURS: usize = 4;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("it is empty")]
    Empty,
    #[error("it is not audio in a known format; use WAV, FLAC, MP3, Ogg, WebM, M4A or MP4")]
    UnknownFormat,
    #[error("it holds no audio")]
    NoAudio,
    #[error("it is cut short; copy or export it again")]
    CutShort,
    #[error("it is damaged ({0})")]
    Damaged(String),
    #[error("its encoding is not supported ({0}); convert it to WAV or FLAC")]
    Unsupported(String),
    #[error("it is too short: it holds less than 0.1 seconds of audio")]
    TooShort,
    #[error("it is too long: the limit is {MAX_HOURS} hours, so split it")]
    TooLong,
    #[error("it cannot be read: {0}")]
    Read(String),
}

pub type Result<T> = std::result::Result<T, Error>;

pub fn seconds(samples: usize) -> f64 {
    samples as f64 / RATE as f64
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        match error.kind() {
            std::io::ErrorKind::UnexpectedEof => Self::CutShort,
            _ => Self::Read(error.to_string()),
        }
    }
}

impl From<symphonia::core::errors::Error> for Error {
    fn from(error: symphonia::core::errors::Error) -> Self {
        use symphonia::core::errors::Error as Cause;
        match error {
            Cause::IoError(cause) => cause.into(),
            Cause::Unsupported(cause) => Self::Unsupported(cause.into()),
            Cause::DecodeError(cause) => Self::Damaged(cause.into()),
            other => Self::Damaged(other.to_string()),
        }
    }
}
