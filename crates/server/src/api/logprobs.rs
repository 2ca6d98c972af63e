//! Log-probabilities as chat and Responses report them.

use kiln::{Model, ScoredToken};
use serde::{Serialize, Serializer};

/// JSON has no infinity. This is what OpenAI reports instead.
const IMPOSSIBLE: f32 = -9999.0;

pub fn finite(logprob: f32) -> f32 {
    logprob.max(IMPOSSIBLE)
}

/// Tokens that are spelled out only as they are written, because a long reply has very many.
pub struct Logprobs<'a> {
    pub model: &'a Model,
    pub tokens: &'a [ScoredToken],
}

#[derive(Serialize)]
struct Entry<'a> {
    token: String,
    logprob: f32,
    bytes: &'a [u8],
    #[serde(skip_serializing_if = "Option::is_none")]
    top_logprobs: Option<Vec<Entry<'a>>>,
}

impl Serialize for Logprobs<'_> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let entry = |id, logprob, top_logprobs| Entry {
            token: self.model.token_text(id),
            logprob: finite(logprob),
            bytes: self.model.token_bytes(id),
            top_logprobs,
        };
        serializer.collect_seq(self.tokens.iter().map(|token| {
            let top = token.top.iter().map(|&(id, logprob)| entry(id, logprob, None)).collect();
            entry(token.id, token.logprob.unwrap_or(IMPOSSIBLE), Some(top))
        }))
    }
}
