//! Seeded prompts, pictures and recordings.

use super::networks::{ENCODER_ROWS, SOURCE_TOKENS, VOCABULARY, WIDTH};
use kiln_engine::{ContentHash, EncoderJob, MediaSpan, Prompt, Request, Sampling, Source};
use kiln_program::{ProgramId, Random, Sequence, Step, TokenId};
use std::ops::Range;
use std::sync::Arc;

pub const ENCODER: ProgramId = ProgramId(1);

pub fn tokens(seed: u64, count: usize) -> Vec<TokenId> {
    let mut random = Random::new(seed);
    (0..count).map(|_| TokenId(random.below(VOCABULARY) as u32)).collect()
}

/// A greedy request with logprobs, which show any change in the logits.
pub fn greedy(prompt: impl Into<Prompt>, max_tokens: usize) -> Request {
    let (prompt, sampling) = (prompt.into(), Sampling::greedy());
    Request { prompt, max_tokens, sampling, logprobs: Some(0), ..Request::default() }
}

pub fn picture(seed: u8, tokens: Range<usize>, two_way: bool) -> MediaSpan {
    let rows = tokens.len();
    let starts = (0..rows).step_by(ENCODER_ROWS);
    let jobs = starts.map(|start| job(seed, start..rows.min(start + ENCODER_ROWS))).collect();
    MediaSpan { tokens, hash: ContentHash([seed; 32]), two_way, jobs }
}

pub fn recording(seed: u8, keep: bool) -> Source {
    Source { hash: ContentHash([seed; 32]), job: job(seed, 0..SOURCE_TOKENS), keep }
}

fn job(seed: u8, rows: Range<usize>) -> EncoderJob {
    let step = move || {
        let mut random = Random::new(u64::from(seed) << 32 | rows.start as u64);
        Step {
            positions: vec![[0; 3]; rows.len()],
            sequences: vec![Sequence { rows: 0..rows.len(), ..Sequence::default() }],
            inputs: vec![random.vector(rows.len() * WIDTH, 0.0, 1.0).to_vec()],
            tables: vec![rows.clone().map(|row| row as u32).collect()],
            ..Step::default()
        }
    };
    EncoderJob { program: ENCODER, step: Arc::new(step) }
}
