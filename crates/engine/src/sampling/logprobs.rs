//! Logprobs from a row of raw logits.

use crate::Logprobs;
use kiln_program::TokenId;

impl Logprobs {
    /// Among tied tokens, the lower id is listed first.
    pub(crate) fn new(logits: &[f32], token: TokenId, top: usize) -> Self {
        let highest = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from((logit - highest).exp())).sum();
        let log_total = total.ln() as f32;
        let logprob = |logit: f32| logit - highest - log_total;

        let top = top.min(logits.len());
        let mut best: Vec<(TokenId, f32)> = Vec::with_capacity(top + 1);
        if top > 0 {
            for (id, &logit) in (0..).zip(logits) {
                if best.len() < top || logit > best[top - 1].1 {
                    let place = best.partition_point(|&(_, other)| other >= logit);
                    best.insert(place, (TokenId(id), logit));
                    best.truncate(top);
                }
            }
        }
        best.iter_mut().for_each(|(_, logit)| *logit = logprob(*logit));
        Self { logprob: logprob(logits[token.index()]), top: best }
    }
}
