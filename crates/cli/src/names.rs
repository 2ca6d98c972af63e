//! From what a user types for MODEL to a hub name or a path.

use crate::config::Config;
use crate::values::short;
use anyhow::anyhow;
use kiln::LoadError;
use std::path::Path;

/// How alike two names must be for one to be suggested for the other, from 0 to 1.
const NEAR: f64 = 0.7;

/// A path comes first, then an alias, and then the short name of a model on disk.
pub fn resolve(text: &str, config: &Config) -> anyhow::Result<String> {
    if Path::new(text).exists() {
        return Ok(text.into());
    }
    let text = config.aliased(text).unwrap_or(text);
    if text.contains('/') || Path::new(text).exists() {
        return Ok(text.into());
    }
    let hub = kiln_tools::hub();
    let path = hub.find(text)?;
    let listed = hub.list()?.into_iter().find(|model| Some(&model.path) == path.as_ref());
    Ok(listed.map_or(text.into(), |model| model.name))
}

/// Adds the name that may have been meant to a failure to find a model.
pub fn explain(name: &str, error: LoadError) -> anyhow::Error {
    match (&error, nearest(name, &on_disk())) {
        (LoadError::Unavailable(_), Some(near)) if near != name && name.contains('/') => {
            anyhow!("{error}; did you mean {near}?")
        }
        _ => error.into(),
    }
}

/// A cache that cannot be read has no short names.
fn on_disk() -> Vec<String> {
    kiln_tools::hub().list().into_iter().flatten().map(|model| model.name).collect()
}

pub fn nearest<'a>(text: &str, names: &'a [String]) -> Option<&'a str> {
    let typed = short(text).to_lowercase();
    let likeness = |name: &'a String| {
        let known = short(name).to_lowercase();
        let spelling = strsim::normalized_damerau_levenshtein(&typed, &known);
        let is_part = typed.len() > 2 && known.contains(&typed);
        (if is_part { NEAR + spelling * (1.0 - NEAR) } else { spelling }, name.as_str())
    };
    let best = names.iter().map(likeness).max_by(|a, b| a.0.total_cmp(&b.0));
    best.filter(|&(likeness, _)| likeness >= NEAR).map(|(_, name)| name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slip_or_a_part_of_a_name_suggests_the_whole() {
        let names = ["openai/whisper-tiny", "c/SmolLM2-135M-Instruct"].map(String::from);
        assert_eq!(nearest("openai/wisper-tiny", &names), Some("openai/whisper-tiny"));
        assert_eq!(nearest("c/smollm2", &names), Some("c/SmolLM2-135M-Instruct"));
        assert_eq!(nearest("meta/llama", &names), None);
    }
}
