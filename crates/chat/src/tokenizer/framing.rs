//! Puts an encoder's special tokens around a text or a pair of texts.

use tokenizers::{Encoding, Token};

use super::Tokenizer;
use crate::{Error, Result};

impl Tokenizer {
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
