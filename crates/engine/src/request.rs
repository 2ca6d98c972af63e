//! What a caller asks of the engine.

use crate::{Backlog, Sampling};
use kiln_program::{ProgramId, Step, TokenId};
use std::ops::Range;
use std::sync::Arc;

/// Names a request for as long as its engine lives. Later requests have higher ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub u64);

/// One sequence to score or continue. Set the fields with struct update syntax.
#[derive(Default)]
pub struct Request {
    pub prompt: Prompt,
    /// Clamped to the context. With 0, the prompt is only read.
    pub max_tokens: usize,
    /// End tokens are banned until the reply has this many tokens.
    pub min_tokens: usize,
    pub end_tokens: Vec<TokenId>,
    pub sampling: Sampling,
    pub seed: u64,
    /// Reports each new token's logprob, and so many of the most likely tokens.
    pub logprobs: Option<usize>,
    /// The same for the prompt's tokens after the first. The whole prompt is computed.
    pub prompt_logprobs: Option<usize>,
    /// Reports the decoder's kept values for the prompt. The whole prompt is computed.
    pub keep_prompt: bool,
    pub constraint: Option<Box<dyn Constraint>>,
    pub processor: Option<Box<dyn LogitsProcessor>>,
    /// Pauses the request while its caller is behind with its events.
    pub backlog: Option<Backlog>,
}

/// Everything that the model reads before it replies.
#[derive(Clone, Default)]
pub struct Prompt {
    pub tokens: Vec<TokenId>,
    /// Token counts at which later prompts are likely to part from this one, such as the end of
    /// the system prompt and of the last message.
    pub snapshot_points: Vec<usize>,
    /// In order, and not overlapping.
    pub media: Vec<MediaSpan>,
    /// They must follow from the tokens and the media hashes. By default a token's position is
    /// its index.
    pub positions: Option<Positions>,
    /// Prompts share cached pages only if their salts are equal.
    pub salt: Option<ContentHash>,
    /// Required exactly when the network has a [`kiln_program::Pool::Source`].
    pub source: Option<Source>,
}

impl From<Vec<TokenId>> for Prompt {
    fn from(tokens: Vec<TokenId>) -> Self {
        Self { tokens, ..Self::default() }
    }
}

#[derive(Clone, Debug)]
pub struct Positions {
    /// One for each token of the prompt.
    pub prompt: Arc<[[u32; 3]]>,
    /// The position of the first generated token. The rest count on from it.
    pub next: u32,
}

/// A collision-resistant hash of all that decides an encoder's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ContentHash(pub [u8; 32]);

/// Tokens that each take one row of an encoder's output.
#[derive(Clone)]
pub struct MediaSpan {
    /// At most [`kiln_program::Capacity::media_rows`] long, and if two-way at most
    /// [`kiln_program::Limits::step_rows`].
    pub tokens: Range<usize>,
    pub hash: ContentHash,
    pub two_way: bool,
    /// Together they store every row. In the tables that their `StoreMedia` ops name, rows count
    /// from the span's start; the engine puts rows of the media store in their place.
    pub jobs: Vec<EncoderJob>,
}

/// What an encoder-decoder model attends to.
#[derive(Clone)]
pub struct Source {
    pub hash: ContentHash,
    /// The engine fills in the source pool's page table in the step's sequences.
    pub job: EncoderJob,
    /// Reports the encoder's kept values. They stay cached with the pages, so set this on every
    /// pass if any needs them: a source that was cached without them is encoded again.
    pub keep: bool,
}

/// One step of an encoder. It runs only if no cache holds its result, and may run more than once.
#[derive(Clone)]
pub struct EncoderJob {
    pub program: ProgramId,
    /// Called on the engine's thread just before the step runs, so it should only lay out numbers.
    pub step: Arc<dyn Fn() -> Step + Send + Sync>,
}

/// Limits which tokens may come next: a grammar, or a thinking budget.
///
/// The calls alternate, and see only tokens that are part of the reply, so a rejected draft needs
/// no rollback. They run on a thread of their own, and may be slow. An error or a panic fails this
/// request alone.
pub trait Constraint: Send {
    /// Bit `t % 32` of word `t / 32` allows token `t`, and missing words allow nothing. `None`
    /// allows all.
    fn mask(&mut self) -> Result<Option<Arc<[u32]>>, String>;

    /// Takes the next token of the reply, unless it is one of the request's end tokens.
    fn accept(&mut self, token: TokenId) -> Result<Progress, String>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Progress {
    Open,
    /// Nothing can follow, so the reply ends here.
    Complete,
    /// It cannot follow a longer reply, which ends here as if at `max_tokens`.
    Exhausted,
}

/// Changes a row of logits on the host, after penalties and masks and before the temperature.
pub trait LogitsProcessor: Send {
    /// Called once for each token of the reply. Minus infinity bans a token.
    fn process(&mut self, generated: &[TokenId], logits: &mut [f32]);
}
