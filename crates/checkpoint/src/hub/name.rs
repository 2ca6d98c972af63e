use crate::gguf::names;
use crate::{Error, Result};
use std::fmt;

pub(super) const MAIN: &str = "main";

/// `owner/name[:TAG][@revision]`. Every part is safe to put in a path and in a URL.
#[derive(Clone, Debug)]
pub(super) struct ModelName {
    pub repository: String,
    /// One of several quantizations.
    pub tag: Option<String>,
    pub revision: String,
}

impl ModelName {
    /// Also takes the address of a repository's page, or of a folder or a GGUF file in it.
    pub fn parse(text: &str) -> Result<Self> {
        let address = text.strip_prefix("https://").unwrap_or(text);
        let page = ["huggingface.co/", "hf.co/"].iter().find_map(|host| address.strip_prefix(host));
        let spelled = page.map_or(text.into(), name_of_page);
        let (model, revision) = spelled.split_once('@').unwrap_or((&spelled, MAIN));
        let (repository, tag) =
            model.split_once(':').map_or((model, None), |(name, tag)| (name, Some(tag)));
        let parts = repository.split('/');
        if parts.clone().count() == 2 && parts.chain(tag).chain(revision.split('/')).all(is_plain) {
            return Ok(Self {
                repository: repository.into(),
                tag: tag.map(String::from),
                revision: revision.into(),
            });
        }
        let problem = "there is no such folder or file, and it is not a hub name like owner/name[:TAG][@revision]";
        Err(Error::Hub { model: text.into(), problem: problem.into() })
    }

    pub fn is_main(&self) -> bool {
        self.revision == MAIN
    }

    pub fn error(&self, problem: impl Into<String>) -> Error {
        Error::Hub { model: self.to_string(), problem: problem.into() }
    }
}

impl fmt::Display for ModelName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.repository)?;
        self.tag.iter().try_for_each(|tag| write!(f, ":{tag}"))?;
        if self.is_main() { Ok(()) } else { write!(f, "@{}", self.revision) }
    }
}

fn name_of_page(page: &str) -> String {
    let steps: Vec<_> =
        page.split(['?', '#']).next().unwrap_or(page).trim_end_matches('/').split('/').collect();
    let [owner, name, "tree" | "blob" | "resolve", revision, place @ ..] = &steps[..] else {
        return steps.join("/");
    };
    let tag = match place {
        [.., file] if names::is_gguf(file) => format!(":{}", names::stem(file)),
        [folder] if steps[2] == "tree" => format!(":{folder}"),
        _ => String::new(),
    };
    format!("{owner}/{name}{tag}@{revision}")
}

/// Whether a name can be one step of a path or of a URL as it is.
pub(super) fn is_plain(name: &str) -> bool {
    let allowed = |character: char| character.is_ascii_alphanumeric() || "-_.".contains(character);
    !name.is_empty() && !name.starts_with('.') && name.chars().all(allowed)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pasted_address_is_a_name() {
        for (address, name) in [
            ("https://huggingface.co/a/b/", "a/b"),
            ("hf.co/a/b:Q8_0", "a/b:Q8_0"),
            ("https://huggingface.co/a/b/tree/v2/4bit", "a/b:4bit@v2"),
            ("https://huggingface.co/a/b/resolve/main/b-Q6_K.gguf?download=true", "a/b:b-Q6_K"),
        ] {
            assert_eq!(ModelName::parse(address).unwrap().to_string(), name);
        }
    }
}
