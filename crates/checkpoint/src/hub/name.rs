use crate::{Error, Result};
use std::fmt;

pub(super) const MAIN: &str = "main";

/// `owner/name[@revision]`. Every part is safe to put in a path and in a URL.
#[derive(Clone, Debug)]
pub(super) struct ModelName {
    pub repository: String,
    pub revision: String,
}

impl ModelName {
    pub fn parse(text: &str) -> Result<Self> {
        let (repository, revision) = text.split_once('@').unwrap_or((text, MAIN));
        let parts = repository.split('/');
        if parts.clone().count() == 2 && parts.chain(revision.split('/')).all(is_plain) {
            return Ok(Self { repository: repository.into(), revision: revision.into() });
        }
        let problem =
            "there is no such folder, and it is not a hub name like owner/name[@revision]";
        Err(Error::Hub { model: text.into(), problem: problem.into() })
    }

    pub fn error(&self, problem: impl Into<String>) -> Error {
        Error::Hub { model: self.to_string(), problem: problem.into() }
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        if self.revision == MAIN { Ok(()) } else { write!(f, "@{}", self.revision) }
    }
}

/// Whether a name can be one step of a path or of a URL as it is.
pub(super) fn is_plain(name: &str) -> bool {
    let allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}
