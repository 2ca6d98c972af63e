//! Encodes text of any length in bounded memory.
//!
//! The `tokenizers` pipeline takes about a hundred bytes for each byte of its input, so long text
//! goes through it in pieces, cut where a trial shows that the cut changes no token.

use std::ops::Range;

use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

use super::{GUARD, Tokenizer};
use crate::{Error, Result};

const PIECE_BYTES: usize = 16 << 10;
/// The text on each side of a cut that a trial covers: more than any token's length.
const TRIAL_BYTES: usize = 256;
const TRIALS_PER_PIECE: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Encoded {
    pub tokens: Vec<u32>,
    /// The byte at which each token ends.
    pub ends: Vec<usize>,
}

pub(super) struct Encoder<'a> {
    pub tokenizer: &'a Tokenizer,
    pub text: &'a str,
    /// Whether [`GUARD`]s have their meaning in the text.
    pub guarded: bool,
}

impl Encoder<'_> {
    pub fn encode(&self) -> Result<Encoded> {
        let (mut encoded, mut start) = (Encoded::default(), 0);
        while start < self.text.len() {
            let mut targets = (start..self.text.len()).step_by(PIECE_BYTES).skip(1);
            let cut = targets.find_map(|target| self.cut_near(target));
            let cut = cut.unwrap_or(self.text.len()..self.text.len());
            let piece = self.piece(start..cut.start).map_err(|error| {
                Error::request("prompt", format!("the tokenizer cannot encode it: {error}"))
            })?;
            encoded.tokens.extend(piece.get_ids());
            encoded.ends.extend(piece.get_offsets().iter().map(|(_, end)| start + end));
            start = cut.end;
        }
        Ok(encoded)
    }

    /// The end of a word soon after `target` where the text can be cut. The cut takes in the next
    /// space if the tokenizer puts one before every piece.
    fn cut_near(&self, target: usize) -> Option<Range<usize>> {
        let from = self.text.ceil_char_boundary(target);
        let nearby = &self.text[from..self.text.floor_char_boundary(target + PIECE_BYTES)];
        let pairs = nearby.chars().zip(nearby.char_indices().skip(1));
        let word_ends =
            pairs.filter(|(last, (_, next))| last.is_alphanumeric() && !next.is_alphanumeric());
        word_ends.take(TRIALS_PER_PIECE).find_map(|(_, (offset, next))| {
            let end = from + offset;
            let cuts = [Some(end..end), (next == ' ').then_some(end..end + 1)];
            cuts.into_iter().flatten().find(|cut| self.changes_nothing(cut).unwrap_or(false))
        })
    }

    fn changes_nothing(&self, cut: &Range<usize>) -> tokenizers::Result<bool> {
        let start = self.text.floor_char_boundary(cut.start.saturating_sub(TRIAL_BYTES));
        let end = self.text.floor_char_boundary(cut.end + TRIAL_BYTES);
        let (before, after) = (self.piece(start..cut.start)?, self.piece(cut.end..end)?);
        Ok(self.piece(start..end)?.get_ids() == [before.get_ids(), after.get_ids()].concat())
    }

    fn piece(&self, range: Range<usize>) -> tokenizers::Result<Encoding> {
        let (pipeline, text) = (&self.tokenizer.0.loaded.pipeline, &self.text[range]);
        if !self.guarded || !text.contains(GUARD) {
            return pipeline.encode(text, false);
        }
        let added = pipeline.get_added_vocabulary();
        let mut words = added.extract_and_normalize(pipeline.get_normalizer(), text);
        words.normalize(|word| word.replace(GUARD, ""))?;
        if let Some(splitter) = pipeline.get_pre_tokenizer() {
            splitter.pre_tokenize(&mut words)?;
        }
        words.tokenize(|word| self.plain_tokens(word.get()))?;
        words.into_encoding(None, 0, OffsetType::Byte)
    }

    /// Some vocabularies can merge their way up to a special token; this spells it out instead.
    fn plain_tokens(&self, word: &str) -> tokenizers::Result<Vec<Token>> {
        let model = self.tokenizer.0.loaded.pipeline.get_model();
        let mut tokens = Vec::new();
        for token in model.tokenize(word)? {
            if self.tokenizer.is_special(token.id) && word.contains(&token.value) {
                for character in token.value.chars() {
                    let letters = model.tokenize(&character.to_string())?.into_iter();
                    tokens.extend(letters.map(|letter| Token { offsets: token.offsets, ..letter }));
                }
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }
}
