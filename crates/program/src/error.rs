/// Why a network cannot be built, loaded or run.
#[derive(Clone, Debug, thiserror::Error)]
pub enum Error {
    /// The operands of an op do not fit together.
    #[error("{0}")]
    Shape(String),
    /// A weight could not be read.
    #[error("cannot read {name}: {cause}")]
    Weight { name: String, cause: String },
    /// The backend lacks an op, a format or a size.
    #[error("{0}")]
    Unsupported(String),
    /// A step was refused before anything ran. The backend is still usable.
    #[error("invalid step: {0}")]
    InvalidStep(String),
    /// The device failed or ran out of memory. The backend is no longer usable.
    #[error("{0}")]
    Device(String),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Returns the given kind of error, with a formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $kind:ident, $($message:tt)+) => {{
        let holds: bool = $condition;
        if !holds {
            return Err($crate::Error::$kind(format!($($message)+)));
        }
    }};
}
pub(crate) use require;
