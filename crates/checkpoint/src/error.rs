use std::io;
use std::path::{Path, PathBuf};

/// Why a model cannot be fetched, loaded or converted.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("{}: {cause}", path.display())]
    Io { path: PathBuf, cause: io::Error },
    /// A file or folder is there, but is not what it should be.
    #[error("{} {problem}", path.display())]
    File { path: PathBuf, problem: String },
    /// A field of a config is missing, malformed or unsupported.
    #[error("{}: `{field}` {problem}", file.display())]
    Config { file: PathBuf, field: String, problem: String },
    #[error("the tensor `{name}` {problem}")]
    Tensor { name: String, problem: String },
    #[error(
        "{} has tensors of the type {types}, which Kiln does not run; it runs Q4_0, Q4_1, Q5_0, \
         Q5_1, Q8_0, Q2_K to Q6_K, IQ4_NL, IQ4_XS, IQ3_S, MXFP4 and floats, which is all that a \
         Q4_K_M file holds",
        path.display()
    )]
    Types { path: PathBuf, types: String },
    /// Every reason why a model is refused.
    #[error("{}", Vec::from_iter(.0.iter().map(Error::to_string)).join("\nand "))]
    Several(Vec<Error>),
    #[error("cannot get {model}: {problem}")]
    Hub { model: String, problem: String },
    /// The caller asked for something that cannot be done.
    #[error("{0}")]
    Option(String),
    #[error("interrupted")]
    Interrupted,
    #[error(transparent)]
    Program(#[from] kiln_program::Error),
}

pub type Result<T, E = Error> = std::result::Result<T, E>;

impl Error {
    /// Those of the `errors` that there are, which is at least one.
    pub fn all(errors: impl IntoIterator<Item = Option<Self>>) -> Self {
        let mut errors = Vec::from_iter(errors.into_iter().flatten());
        if errors.len() == 1 { errors.remove(0) } else { Self::Several(errors) }
    }

    pub(crate) fn file(path: &Path, problem: impl Into<String>) -> Self {
        Self::File { path: path.into(), problem: problem.into() }
    }

    pub fn tensor(name: &str, problem: impl Into<String>) -> Self {
        Self::Tensor { name: name.into(), problem: problem.into() }
    }
}

pub(crate) trait AtPath<T> {
    /// Names the file that an I/O error is about.
    fn at(self, path: &Path) -> Result<T>;
}

impl<T> AtPath<T> for io::Result<T> {
    fn at(self, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::Io { path: path.into(), cause })
    }
}
