//! What can go wrong between text and tokens.

use std::path::PathBuf;

/// A failure to load a tokenizer or template, or a request that cannot be served.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file of the model is missing or damaged.
    #[error("cannot use {}: {reason}", path.display())]
    File {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        reason: String,
    },
    /// The model's package cannot give its tokenizer or templates.
    #[error("{0}")]
    Package(String),
    /// The model has no chat template.
    #[error(
        "this model has no chat template, so it can only complete text; \
         choose an instruction-tuned model, or add chat_template.jinja to its folder"
    )]
    NoTemplate,
    /// A field of the request cannot be served.
    #[error("{field}: {reason}")]
    Request {
        /// The field, under its name in OpenAI's chat API.
        field: &'static str,
        /// Why not.
        reason: String,
    },
}

impl From<kiln_checkpoint::Error> for Error {
    fn from(error: kiln_checkpoint::Error) -> Self {
        Self::Package(error.to_string())
    }
}

impl Error {
    pub(crate) fn file(path: impl Into<PathBuf>, reason: impl ToString) -> Self {
        Self::File { path: path.into(), reason: reason.to_string() }
    }

    pub(crate) fn request(field: &'static str, reason: impl ToString) -> Self {
        Self::Request { field, reason: reason.to_string() }
    }
}

/// The result of this crate's operations.
pub type Result<T> = std::result::Result<T, Error>;
