//! Whisper's control tokens. They follow the end token, and the timestamps come last.

use crate::Language;
use crate::{Error, Result};
use kiln_chat::Tokenizer;
use kiln_checkpoint::Package;
use kiln_program::TokenId;

/// The repositories that hold the three published tokenizers, by their size.
const ORIGINALS: [(usize, &str); 3] = [
    (ENGLISH_VOCABULARY, "openai/whisper-tiny.en"),
    (51_865, "openai/whisper-tiny"),
    (51_866, "openai/whisper-large-v3"),
];
const ENGLISH_VOCABULARY: usize = 51_864;

/// What starts a note such as `[laughter]` or `♪♪`, which Whisper learnt from subtitles.
const MARKS: &str = "\"#()*+/:;<=>@[\\]^_`{|}~「」『』";
const MARK_RUNS: &str = "<< >> <<< >>> -- --- -( -[ (' (\" (( )) ((( ))) [[ ]] {{ }} ♪♪ ♪♪♪";
const MUSIC: &str = "♩♪♫♬♭♮♯";

#[derive(Debug, Default)]
pub struct Tokens {
    pub end: TokenId,
    pub start: TokenId,
    /// Empty in a model of English alone, which takes neither a language nor a task.
    pub languages: Vec<(Language, TokenId)>,
    pub translate: TokenId,
    pub transcribe: TokenId,
    /// Opens the caller's prompt.
    pub previous: TokenId,
    pub no_timestamps: TokenId,
    /// Never chosen.
    pub suppressed: Vec<usize>,
    /// Not chosen first.
    pub suppressed_first: Vec<usize>,
}

pub fn original(vocabulary: usize) -> Option<&'static str> {
    ORIGINALS.iter().find(|(size, _)| *size == vocabulary).map(|(_, name)| *name)
}

impl Tokens {
    pub fn read(package: &Package, tokenizer: &Tokenizer, vocabulary: usize) -> Result<Self> {
        let find = |name: &str| {
            let id = tokenizer.token_id(&format!("<|{name}|>"));
            id.filter(|&id| (id as usize) < vocabulary).map(TokenId)
        };
        let named = |name| {
            let lacking =
                || Error::Load(format!("tokenizer.json lacks Whisper's token <|{name}|>"));
            find(name).ok_or_else(lacking)
        };
        let (generation, config) = (package.generation_config(), package.config());
        let listed = |key, otherwise: Vec<usize>| -> Result<Vec<usize>> {
            let holder = if generation.has(key) { generation } else { config };
            let tokens = holder.optional(key).map_err(Error::load)?.unwrap_or(otherwise);
            Ok(tokens.into_iter().filter(|&token| token < vocabulary).collect())
        };
        let multilingual = generation.optional("is_multilingual").map_err(Error::load)?;
        let multilingual = multilingual.unwrap_or(vocabulary != ENGLISH_VOCABULARY);
        let languages =
            Language::all().filter_map(|language| Some((language, find(language.code)?)));
        let end = named("endoftext")?;
        let blank = tokenizer.encode_bare(" ")?.into_iter().chain([end.0]);
        let tokens = Self {
            end,
            start: named("startoftranscript")?,
            languages: languages.filter(|_| multilingual).collect(),
            translate: named("translate")?,
            transcribe: named("transcribe")?,
            previous: named("startofprev")?,
            no_timestamps: named("notimestamps")?,
            suppressed: listed("suppress_tokens", note_tokens(tokenizer)?)?,
            suppressed_first: listed("begin_suppress_tokens", blank.map(|t| t as usize).collect())?,
        };
        if tokens.no_timestamps <= end || tokens.first_timestamp() >= vocabulary {
            return Err(Error::load("tokenizer.json does not fit this Whisper's vocabulary"));
        }
        Ok(tokens)
    }

    /// It goes by two names, but has one place.
    pub fn no_speech(&self) -> usize {
        self.no_timestamps.index() - 1
    }

    pub fn first_timestamp(&self) -> usize {
        self.no_timestamps.index() + 1
    }

    pub fn is_text(&self, token: u32) -> bool {
        token < self.end.0
    }
}

/// The tokens to suppress in a checkpoint that does not list them.
fn note_tokens(tokenizer: &Tokenizer) -> Result<Vec<usize>> {
    let singles = MARKS.chars().chain(MUSIC.chars()).map(String::from);
    let marks = singles.chain(MARK_RUNS.split(' ').map(String::from));
    let spellings = marks.flat_map(|mark| [format!(" {mark}"), mark]);
    let mut tokens = Vec::new();
    for text in spellings.chain([" -".into(), " '".into()]) {
        let ids = tokenizer.encode_bare(&text)?;
        // The musical signs start with the same bytes, and no word does.
        if ids.len() == 1 || MUSIC.contains(text.trim_start()) {
            tokens.extend(ids.first().map(|&id| id as usize));
        }
    }
    Ok(tokens)
}
