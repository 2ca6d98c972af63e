//! Text to token ids and back.

mod detokenizer;
mod encoder;
mod framing;
mod load;
mod recent;
mod spelling;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

pub use detokenizer::Detokenizer;
use encoder::{Encoded, Encoder};
use kiln_checkpoint::TokenizerSource;
use load::Loaded;
use recent::Recent;
use spelling::Spelling;

use crate::{Error, Result};

/// Inside the text of an added token, this keeps it from being read as that token; it is then
/// dropped. Unicode sets these two code points aside for a program's internal use.
pub(crate) const GUARD: &str = "\u{fdd0}\u{fdd1}";

/// No vocabulary comes near this; a larger id is a damaged file.
const MAX_TOKEN_ID: u32 = 1 << 24;

/// A model's tokenizer. Clones share it.
#[derive(Clone)]
pub struct Tokenizer(Arc<Shared>);

struct Shared {
    loaded: Loaded,
    spelling: Spelling,
    entries: Vec<Entry>,
    markers: Vec<Marker>,
    recent: Recent,
}

#[derive(Clone, Default)]
struct Entry {
    bytes: Box<[u8]>,
    special: bool,
}

/// An added token that is special or looks like a tag, such as `<think>` or `[INST]`.
#[derive(Clone, Debug)]
pub(crate) struct Marker {
    pub id: u32,
    pub text: String,
}

impl Tokenizer {
    /// Builds the tokenizer that a package describes.
    pub fn new(source: &TokenizerSource) -> Result<Self> {
        let loaded = load::load(source)?;
        let refuse = |reason| Error::file(source.path(), reason);
        let decoder = serde_json::to_value(loaded.pipeline.get_decoder()).unwrap_or_default();
        let spelling = Spelling::of(&decoder).map_err(refuse)?;

        let vocabulary = loaded.pipeline.get_vocab(false);
        let added = loaded.pipeline.get_added_vocabulary().get_added_tokens_decoder();
        let last = vocabulary.values().chain(added.keys()).max().copied().unwrap_or(0);
        if last > MAX_TOKEN_ID {
            return Err(refuse(format!("the token id {last} is too large")));
        }
        let mut entries = vec![Entry::default(); last as usize + 1];
        for (text, id) in vocabulary {
            entries[id as usize].bytes = spelling.bytes(&text).into();
        }
        let mut markers = Vec::new();
        for (&id, token) in added {
            let mut text = token.content.clone();
            let is_tag = text.starts_with(['<', '[']) && text.ends_with(['>', ']']);
            if token.special || is_tag {
                markers.push(Marker { id, text: text.clone() });
            } else {
                text = spelling.text(&text);
            }
            entries[id as usize] = Entry { bytes: text.as_bytes().into(), special: token.special };
        }
        markers.sort_by_key(|marker| (std::cmp::Reverse(marker.text.len()), marker.id));
        Ok(Self(Arc::new(Shared { loaded, spelling, entries, markers, recent: Recent::default() })))
    }

    /// Keeps the tokens of recent texts, at least so many, in 16 bytes for each.
    pub fn remember(&self, tokens: usize) {
        self.0.recent.set_capacity(tokens);
    }

    /// The tokens of `text`, with the first and last tokens that the model wants around it.
    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        let Loaded { first_tokens, last_tokens, .. } = &self.0.loaded;
        Ok([&first_tokens[..], &self.encode_bare(text)?, last_tokens].concat())
    }

    /// The tokens of `text` alone.
    pub fn encode_bare(&self, text: &str) -> Result<Vec<u32>> {
        Ok(Encoder { tokenizer: self, text, guarded: false }.encode()?.tokens)
    }

    /// The tokens of a text that may hold [`GUARD`]s.
    pub(crate) fn encode_guarded(&self, text: &str) -> Result<Encoded> {
        Encoder { tokenizer: self, text, guarded: true }.encode()
    }

    /// The text of `tokens`, without special tokens.
    pub fn decode(&self, tokens: &[u32]) -> String {
        self.decode_with(tokens, Detokenizer::push)
    }

    /// The text of `tokens`, with special tokens spelled out.
    pub fn decode_all(&self, tokens: &[u32]) -> String {
        self.decode_with(tokens, Detokenizer::push_shown)
    }

    fn decode_with(&self, tokens: &[u32], push: fn(&mut Detokenizer, u32) -> String) -> String {
        let mut detokenizer = Detokenizer::new(self);
        let text: String = tokens.iter().map(|&token| push(&mut detokenizer, token)).collect();
        text + &detokenizer.finish()
    }

    /// The bytes of one token; none for an id past the vocabulary, which a model may still have.
    pub fn token_bytes(&self, token: u32) -> &[u8] {
        self.0.entries.get(token as usize).map_or(&[], |entry| &entry.bytes)
    }

    /// One token for display, with a replacement character for a part of a character.
    pub fn token_text(&self, token: u32) -> String {
        String::from_utf8_lossy(self.token_bytes(token)).into_owned()
    }

    /// The id of the vocabulary's entry `text`, such as `<|im_end|>`.
    pub fn token_id(&self, text: &str) -> Option<u32> {
        self.0.loaded.pipeline.token_to_id(text)
    }

    /// Whether decoding hides this token.
    pub fn is_special(&self, token: u32) -> bool {
        self.0.entries.get(token as usize).is_some_and(|entry| entry.special)
    }

    /// One more than the largest id.
    pub fn vocab_size(&self) -> usize {
        self.0.entries.len()
    }

    /// The tokenizer's own `eos_token`.
    pub fn end_token(&self) -> Option<u32> {
        self.token_id(self.named_tokens().get("eos_token")?)
    }

    /// What the model wants before any text, such as a start token.
    pub(crate) fn first_tokens(&self) -> &[u32] {
        &self.0.loaded.first_tokens
    }

    pub(crate) fn named_tokens(&self) -> &BTreeMap<String, String> {
        &self.0.loaded.named_tokens
    }

    /// Longest first.
    pub(crate) fn markers(&self) -> &[Marker] {
        &self.0.markers
    }

    /// The marker that `text` starts with.
    pub(crate) fn leading_marker(&self, text: &str) -> Option<&Marker> {
        self.markers().iter().find(|marker| text.starts_with(&marker.text))
    }
}

impl fmt::Debug for Tokenizer {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "Tokenizer({} tokens)", self.vocab_size())
    }
}
