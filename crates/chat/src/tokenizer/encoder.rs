//! Encodes text of any length in bounded memory.
//!
//! The `tokenizers` pipeline takes hundreds of bytes for each byte of its input, so long text
//! goes through it in pieces, cut where a trial shows that the cut changes no token.

use std::ops::Range;

use tokenizers::{Encoding, Model, OffsetType, PreTokenizer, Token};

use super::recent::Piece;
use super::{GUARD, Tokenizer};
use crate::watch::{self, Holding};
use crate::{Error, Result};

pub(super) const PIECE_BYTES: usize = 6 << 10;
/// How far past that length a word's end is looked for.
const SEARCH_BYTES: usize = 256;
/// How far before its first token a piece may start, to fall into step with the one before.
const JOIN_BYTES: usize = 64;
/// The pipeline's need, for text in which every byte is a word.
const SCRATCH_PER_BYTE: usize = 320;
/// The text on each side of a cut that a trial covers: more than any token's length.
const TRIAL_BYTES: usize = 256;
const TRIALS_PER_PIECE: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Encoded {
    pub tokens: Vec<u32>,
    /// The byte at which each token ends.
    pub ends: Vec<u32>,
}

pub(super) struct Encoder<'a> {
    pub tokenizer: &'a Tokenizer,
    pub text: &'a str,
    /// Whether [`GUARD`]s have their meaning in the text.
    pub guarded: bool,
}

/// Where the next piece's tokens start, and the text that is encoded for them.
#[derive(Clone, Copy, Default)]
struct Cursor {
    from: usize,
    start: usize,
}

impl Encoder<'_> {
    pub fn encode(&self) -> Result<Encoded> {
        let (mut encoded, mut at) = (Encoded::default(), Cursor::default());
        let recent = &self.tokenizer.0.recent;
        while at.start < self.text.len() {
            let (rest, context) =
                (&self.text.as_bytes()[at.from..], (self.guarded, at.start - at.from));
            let held = 2 * size_of_val(&*encoded.tokens);
            watch::ask(Holding::Tokens(held + SCRATCH_PER_BYTE * rest.len().min(PIECE_BYTES)))?;
            let piece = match recent.find(rest, context) {
                Some(piece) => piece,
                None => recent.keep(rest, context, self.next_piece(at, held)?),
            };
            encoded.tokens.extend(&piece.tokens);
            encoded.ends.extend(piece.ends.iter().map(|end| end.saturating_add(at.from as u32)));
            at = Cursor { from: at.from + piece.next.0, start: at.from + piece.next.1 };
        }
        Ok(encoded)
    }

    fn next_piece(&self, at: Cursor, held: usize) -> Result<Piece> {
        let (mut length, text_end) = (PIECE_BYTES, self.text.len());
        loop {
            let target = at.start + length;
            let end = self.text.floor_char_boundary(target + SEARCH_BYTES + 2 * TRIAL_BYTES);
            watch::ask(Holding::Tokens(held + SCRATCH_PER_BYTE * (end - at.from)))?;
            let cut = if end == text_end { Some(end..end) } else { self.cut_near(target) };
            let (mut tokens, mut ends) =
                self.tokens_past(at, cut.as_ref().map_or(end, |it| it.start))?;
            let next = match cut {
                Some(cut) => Some(Cursor { from: cut.end, start: cut.end }),
                None => self
                    .join_before(target, end, &tokens, &ends)
                    .filter(|it| it.start > at.start && it.from > at.from),
            };
            if let Some(next) = next {
                ends.retain(|&end| end <= next.start);
                tokens.truncate(ends.len());
                return Ok(Piece {
                    tokens,
                    ends: ends.iter().map(|end| (end - at.from) as u32).collect(),
                    next: (next.from - at.from, next.start - at.from),
                    depends_on: (end < text_end).then_some(end - at.from),
                });
            }
            length *= 2;
        }
    }

    /// The tokens of the text up to `end` that end after the cursor's start, and those ends.
    fn tokens_past(&self, at: Cursor, end: usize) -> Result<(Vec<u32>, Vec<usize>)> {
        let piece = self.piece(at.from..end).map_err(|error| {
            Error::request("prompt", format!("the tokenizer cannot encode it: {error}"))
        })?;
        let ends = piece.get_offsets().iter().map(|(_, end)| at.from + end);
        let is_overlap = |&(_, end): &(u32, usize)| at.from < at.start && end <= at.start;
        Ok(piece.get_ids().iter().copied().zip(ends).skip_while(is_overlap).unzip())
    }

    /// In a run with no word's end: a token's end, after which a piece that starts there or a little
    /// earlier has the same tokens as this one.
    fn join_before(
        &self,
        target: usize,
        end: usize,
        tokens: &[u32],
        ends: &[usize],
    ) -> Option<Cursor> {
        let kept = ends.partition_point(|&end| end <= target);
        let start = *ends[..kept].last().filter(|&&it| self.text.is_char_boundary(it))?;
        let starts = (start.saturating_sub(JOIN_BYTES)..=start).rev();
        let mut joins = starts
            .filter(|&from| self.text.is_char_boundary(from))
            .map(|from| Cursor { from, start });
        joins.find(|&join| {
            self.tokens_past(join, end).is_ok_and(|(after, _)| after == tokens[kept..])
        })
    }

    /// The end of a word soon after `target` where the text can be cut. The cut takes in the next
    /// space if the tokenizer puts one before every piece.
    fn cut_near(&self, target: usize) -> Option<Range<usize>> {
        let from = self.text.ceil_char_boundary(target);
        let nearby = &self.text[from..self.text.floor_char_boundary(target + SEARCH_BYTES)];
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
