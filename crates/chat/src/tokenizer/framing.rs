//! Puts an encoder's special tokens around a text or a pair of texts.

use tokenizers::{Encoding, Token};

use super::Tokenizer;
use crate::template::Escaper;
use crate::{Error, Result};

impl Tokenizer {
    /// The tokens that the model wants before a text, and those after it.
    pub fn framing(&self) -> [&[u32]; 2] {
        [&self.0.loaded.first_tokens, &self.0.loaded.last_tokens]
    }

    /// The tokens of a text that goes inside a frame, where control tokens must stay text.
    pub fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        let controls = self.markers().iter().filter(|marker| self.is_special(marker.id));
        let escaper = Escaper::new(controls.map(|marker| marker.text.clone()));
        Ok(self.encode_guarded(&escaper.text(text))?.tokens)
    }

    /// Each token with its type, which tells the second text of a pair from the first.
    pub fn frame(&self, first: &[u32], second: Option<&[u32]>) -> Result<Vec<(u32, u32)>> {
        let encoding = |ids: &[u32], kind| {
            let tokens = ids.iter().map(|&id| Token::new(id, String::new(), (0, 0)));
            Encoding::from_tokens(tokens.collect(), kind)
        };
        let (first, second) = (encoding(first, 0), second.map(|ids| encoding(ids, 1)));
        let framed = (self.0.loaded.pipeline.post_process(first, second, true))
            .map_err(|cause| Error::Request { field: "input", reason: cause.to_string() })?;
        Ok(framed.get_ids().iter().copied().zip(framed.get_type_ids().iter().copied()).collect())
    }
}
