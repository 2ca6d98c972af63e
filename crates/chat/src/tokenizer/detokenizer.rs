//! Turns tokens into text as they arrive.

use super::Tokenizer;

/// Decodes one token at a time, and never splits a character.
#[derive(Clone, Debug)]
pub struct Detokenizer {
    tokenizer: Tokenizer,
    /// The first bytes of a character.
    unfinished: Vec<u8>,
    drops_space: bool,
}

impl Detokenizer {
    /// Decodes a text from its start.
    pub fn new(tokenizer: &Tokenizer) -> Self {
        let drops_space = tokenizer.0.spelling.drops_first_space;
        Self { tokenizer: tokenizer.clone(), unfinished: Vec::new(), drops_space }
    }

    /// Decodes what follows `prompt`, so that a leading space is kept and a character that the
    /// prompt began is finished.
    pub fn after(tokenizer: &Tokenizer, prompt: &[u32]) -> Self {
        const LONGEST_CHARACTER: usize = 4;
        let mut detokenizer = Self::new(tokenizer);
        let shown = prompt.iter().rev().filter(|&&token| !tokenizer.is_special(token));
        let last: Vec<u32> = shown.take(LONGEST_CHARACTER).copied().collect();
        for &token in last.iter().rev() {
            detokenizer.push(token);
        }
        detokenizer
    }

    pub(crate) fn keeping_first_space(self) -> Self {
        Self { drops_space: false, ..self }
    }

    pub(crate) fn unfinished(&self) -> &[u8] {
        &self.unfinished
    }

    /// The text that `token` completes. Special tokens have none.
    pub fn push(&mut self, token: u32) -> String {
        if self.tokenizer.is_special(token) { String::new() } else { self.push_shown(token) }
    }

    /// Like [`Self::push`], but spells out a special token too.
    pub(crate) fn push_shown(&mut self, token: u32) -> String {
        let mut bytes = self.tokenizer.token_bytes(token);
        if !bytes.is_empty() && std::mem::take(&mut self.drops_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.unfinished.extend_from_slice(bytes);

        let last = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_finish = std::str::from_utf8(last).is_err_and(|error| error.error_len().is_none());
        let ready = self.unfinished.len() - if may_finish { last.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.unfinished[..ready]).into_owned();
        self.unfinished.drain(..ready);
        text
    }

    /// A replacement character if the text ends inside a character, else nothing.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.unfinished)).into_owned()
    }
}
