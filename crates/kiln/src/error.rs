//! The library's errors, sorted by what a caller can do about them.

use kiln_engine::{Failure, Refusal, Stopped};

/// Why a model did not load or a request did not finish. The message names the cause, in
/// words that may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// An option for loading is wrong, or the model could not be fetched, read or fitted on the
    /// device.
    #[error("{0}")]
    Load(String),
    /// The request is wrong, or asks for something that this model cannot do.
    #[error("{field}: {reason}")]
    #[non_exhaustive]
    InvalidRequest {
        /// The option or input at fault, by its name in OpenAI's API where it has one.
        field: &'static str,
        /// What is wrong with it.
        reason: String,
    },
    /// The prompt leaves no room in the context.
    #[error("prompt is too long: {tokens} tokens > {limit} maximum")]
    #[non_exhaustive]
    PromptTooLong {
        /// The length of the prompt.
        tokens: usize,
        /// The longest prompt that this request could have had.
        limit: usize,
    },
    /// Too many requests are waiting. A later one may succeed.
    #[error("too many requests are waiting; try again shortly")]
    Busy,
    /// The request needs more memory than one may have.
    #[error("the request needs at least {needed} bytes of memory, and the limit is {limit}")]
    #[non_exhaustive]
    TooLarge {
        /// The bytes that it had asked for when it was refused.
        needed: u64,
        /// The most that a request may hold.
        limit: u64,
    },
    /// This request failed while it ran. Others are not affected.
    #[error("{0}")]
    Failed(String),
    /// The engine cannot generate any more, for example because its device was lost.
    #[error("{0}")]
    Stopped(String),
}

/// The result of the library's calls.
pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    pub(crate) fn invalid(field: &'static str, reason: impl ToString) -> Self {
        Self::InvalidRequest { field, reason: reason.to_string() }
    }
}

// These name internal types, so they are no part of the public API.
#[doc(hidden)]
impl From<kiln_chat::Error> for Error {
    fn from(error: kiln_chat::Error) -> Self {
        match error {
            kiln_chat::Error::Request { field, reason } => Self::InvalidRequest { field, reason },
            other => Self::invalid("messages", other),
        }
    }
}

#[doc(hidden)]
impl From<Stopped> for Error {
    fn from(stopped: Stopped) -> Self {
        Self::Stopped(stopped.to_string())
    }
}

#[doc(hidden)]
impl From<Failure> for Error {
    fn from(failure: Failure) -> Self {
        match failure {
            Failure::Request(cause) => Self::Failed(cause),
            Failure::Stopped(stopped) => stopped.into(),
        }
    }
}

#[doc(hidden)]
impl From<kiln_speech::Error> for Error {
    fn from(error: kiln_speech::Error) -> Self {
        use kiln_speech::{Error as Speech, Setting};
        match error {
            Speech::Load(cause) => Self::Load(cause),
            Speech::Invalid { setting, reason } => {
                let field = match setting {
                    Setting::Language => "language",
                    Setting::Translate => "model",
                    Setting::Timestamps => "timestamp_granularities",
                    Setting::Temperature => "temperature",
                    Setting::MaxTokens => "max_tokens",
                };
                Self::InvalidRequest { field, reason }
            }
            Speech::Audio(error) => Self::invalid("file", error),
            Speech::Prompt(error) => error.into(),
            Speech::Busy => Self::Busy,
            Speech::Refused(refusal) => refusal.into(),
            Speech::Engine(failure) => failure.into(),
            Speech::Internal(cause) => Self::Failed(cause),
        }
    }
}

#[doc(hidden)]
impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::QueueFull { .. } => Self::Busy,
            Refusal::TooLong { tokens, context } => {
                // A prompt that just fills the context is refused for leaving no room to reply.
                Self::PromptTooLong { tokens, limit: context.min(tokens - 1) }
            }
            Refusal::BadToken { field, token, vocabulary } => Self::invalid(
                field,
                format!("token {token} is outside the vocabulary of {vocabulary}"),
            ),
            Refusal::Sampling(invalid) => {
                Self::invalid(invalid.field, format!("must be {}", invalid.expected))
            }
            Refusal::BadPrompt(reason) => Self::invalid("prompt", reason),
            Refusal::Stopped(stopped) => stopped.into(),
        }
    }
}
