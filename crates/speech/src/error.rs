use kiln_engine::{Failure, Refusal, Stopped};

/// Why speech was not transcribed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The package lacks something that decoding needs.
    #[error("{0}")]
    Load(String),
    #[error("{reason}")]
    Invalid { setting: Setting, reason: String },
    #[error(transparent)]
    Audio(#[from] kiln_media::audio::Error),
    #[error(transparent)]
    Prompt(#[from] kiln_chat::Error),
    #[error("too many recordings are waiting")]
    Busy,
    #[error(transparent)]
    Refused(#[from] Refusal),
    #[error(transparent)]
    Engine(#[from] Failure),
    #[error("{0}")]
    Internal(String),
}

/// A field of [`crate::TranscribeOptions`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Setting {
    Language,
    Translate,
    Timestamps,
    Temperature,
    MaxTokens,
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn invalid(setting: Setting, reason: impl ToString) -> Self {
        Self::Invalid { setting, reason: reason.to_string() }
    }

    pub(crate) fn load(cause: impl ToString) -> Self {
        Self::Load(cause.to_string())
    }
}

impl From<Stopped> for Error {
    fn from(stopped: Stopped) -> Self {
        Self::Engine(stopped.into())
    }
}
