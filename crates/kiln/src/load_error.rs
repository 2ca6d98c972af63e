//! Why a model was not loaded.

use crate::Error;

/// Why a [`Host`](crate::Host) did not describe, plan or load a model. The message names the
/// cause, in words that may change.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// An option is out of range, or does not suit this model.
    #[error("{0}")]
    InvalidOption(String),
    /// There is no such model on disk, and the hub did not give it.
    #[error("{0}")]
    Unavailable(String),
    /// Its config names an architecture or a setting that Kiln does not run, or lacks one that
    /// Kiln needs, or the device cannot run it.
    #[error("{0}")]
    Unsupported(String),
    /// A file is missing, damaged or not what its name says.
    #[error("{0}")]
    Unreadable(String),
    /// Even its smallest plan needs more memory than there is. No weight was read.
    #[error("{message}")]
    #[non_exhaustive]
    DoesNotFit {
        /// A ceiling, in bytes, that would be enough.
        needed: u64,
        /// The one that there is.
        available: u64,
        /// The sizes, and what would help.
        message: String,
    },
    /// The device could not be opened, or failed.
    #[error("{0}")]
    Device(String),
}

impl From<LoadError> for Error {
    fn from(error: LoadError) -> Self {
        Self::Load(error.to_string())
    }
}

#[doc(hidden)]
impl From<kiln_checkpoint::Error> for LoadError {
    fn from(error: kiln_checkpoint::Error) -> Self {
        use kiln_checkpoint::Error as Cause;
        let kind = match error {
            Cause::Hub { .. } => Self::Unavailable,
            Cause::Config { .. } => Self::Unsupported,
            Cause::Option(_) => Self::InvalidOption,
            _ => Self::Unreadable,
        };
        kind(error.to_string())
    }
}

#[doc(hidden)]
impl From<kiln_program::Error> for LoadError {
    fn from(error: kiln_program::Error) -> Self {
        let kind = match error {
            kiln_program::Error::Device(_) => Self::Device,
            kiln_program::Error::Unsupported(_) => Self::Unsupported,
            _ => Self::Unreadable,
        };
        kind(error.to_string())
    }
}

impl LoadError {
    pub(crate) fn unreadable(cause: impl ToString) -> Self {
        Self::Unreadable(cause.to_string())
    }
}
