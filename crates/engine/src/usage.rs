//! The counts and scores that a caller is given. Both are public in the `kiln` library.

use crate::Logprobs;
use kiln_program::TokenId;

/// The tokens of one choice.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// All of the prompt.
    pub prompt_tokens: usize,
    /// The part of the prompt that came from the prefix cache.
    pub cached_tokens: usize,
    /// All of the reply, with its thinking and its end token.
    pub output_tokens: usize,
    /// The part of the reply that was thinking.
    pub thinking_tokens: usize,
}

/// A token that occurred, and the likeliest ones in its place.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ScoredToken {
    /// The token's id.
    pub id: u32,
    /// The model's own log-probability, before any sampling setting. A prompt's first token has
    /// none.
    pub logprob: Option<f32>,
    /// Ids and log-probabilities, likeliest first.
    pub top: Vec<(u32, f32)>,
}

impl ScoredToken {
    #[doc(hidden)]
    pub fn new(token: TokenId, logprobs: Option<Logprobs>) -> Self {
        let top = logprobs.iter().flat_map(|logprobs| &logprobs.top);
        let top = top.map(|&(token, logprob)| (token.0, logprob)).collect();
        Self { id: token.0, logprob: logprobs.map(|logprobs| logprobs.logprob), top }
    }
}
