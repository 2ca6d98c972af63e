//! Fill-in-the-middle: the prompt from which a code model writes what goes between two texts.

use kiln_checkpoint::{TokenizerSource, Vocabulary};

use crate::template::Escaper;
use crate::{Error, Result, Tokenizer};

/// Each family's tokens before the prefix, the suffix and the middle.
const FAMILIES: [[&str; 3]; 6] = [
    ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"],
    ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"],
    ["<fim-prefix>", "<fim-suffix>", "<fim-middle>"],
    ["<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"],
    ["<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"],
    ["▁<PRE>", "▁<SUF>", "▁<MID>"],
];
const REPOSITORY: [&str; 3] = ["<|repo_name|>", "<repo_name>", "<reponame>"];
const FILE: [&str; 3] = ["<|file_sep|>", "<file_sep>", "<|file_separator|>"];
const OTHER_ENDS: [&str; 5] = ["<|fim_pad|>", "<fim_pad>", "<fim-pad>", "▁<EOT>", "<|endoftext|>"];

/// The text around a gap. Control tokens in it stay text.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Infill {
    /// What comes before the gap.
    pub prefix: String,
    /// What comes after it.
    pub suffix: String,
    /// The names and texts of other files, which the model reads first.
    pub files: Vec<(String, String)>,
}

/// What to continue in order to fill a gap.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct InfillPrompt {
    /// The prompt.
    pub tokens: Vec<u32>,
    /// The tokens that end the gap's text, beside the model's own end tokens.
    pub stop_tokens: Vec<u32>,
}

/// Whether a vocabulary has the tokens, judged without building its tokenizer.
pub fn can_infill(source: &TokenizerSource) -> bool {
    let (Vocabulary::Pipeline(file) | Vocabulary::Merges { entries: file, .. }) =
        &source.vocabulary;
    let has = |token: &&str| source.added_tokens.contains_key(*token) || file.text.contains(token);
    FAMILIES.iter().any(|tokens| tokens.iter().all(has))
}

pub fn infill_prompt(tokenizer: &Tokenizer, infill: &Infill) -> Result<InfillPrompt> {
    let id = |text: &&str| tokenizer.token_id(text);
    let marks = FAMILIES
        .iter()
        .find_map(|[prefix, suffix, middle]| Some([id(prefix)?, id(suffix)?, id(middle)?]));
    let [prefix, suffix, middle] = marks.ok_or_else(|| {
        Error::request("suffix", "this model has no fill-in-the-middle tokens; use a code model")
    })?;
    let (repository, file) = (REPOSITORY.iter().find_map(id), FILE.iter().find_map(id));
    let ends = OTHER_ENDS.iter().filter_map(id).chain(repository).chain(file);
    let stop_tokens: Vec<u32> = ends.chain([prefix, suffix, middle]).collect();

    let is_control = |token: u32| tokenizer.is_special(token) || stop_tokens.contains(&token);
    let controls = tokenizer.markers().iter().filter(|marker| is_control(marker.id));
    let escaper = Escaper::new(controls.map(|marker| marker.text.clone()));
    let mut tokens = tokenizer.first_tokens().to_vec();
    let mut add = |mark: Option<u32>, text: &str| -> Result<()> {
        tokens.extend(mark);
        tokens.extend(tokenizer.encode_guarded(&escaper.text(text))?.tokens);
        Ok(())
    };
    if !infill.files.is_empty() {
        add(repository, if repository.is_some() { "project\n" } else { "" })?;
        for (name, text) in &infill.files {
            add(file, &format!("{name}\n{text}{}", if file.is_some() { "" } else { "\n\n" }))?;
        }
        add(file, if file.is_some() { "current\n" } else { "" })?;
    }
    add(Some(prefix), &infill.prefix)?;
    add(Some(suffix), &infill.suffix)?;
    add(Some(middle), "")?;
    Ok(InfillPrompt { tokens, stop_tokens })
}
