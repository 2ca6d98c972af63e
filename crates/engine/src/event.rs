//! What the engine tells a caller.

use kiln_program::{ProgramId, TokenId};
use std::sync::Arc;

/// Receives one request's events on the engine's thread, so it must not block. It is dropped
/// after the last event, or without one when the request is cancelled.
pub type Sink = Box<dyn FnMut(Event) + Send>;

/// Receives the rows of each kept value of one encoder step, on the engine's thread. It is dropped
/// uncalled if the engine stops.
pub type Encoded = Box<dyn FnOnce(Result<Vec<Vec<f32>>, Failure>) + Send>;

/// `Started` comes first, and `Finished` or `Failed` last. `Failed` may be the only one.
#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    Started {
        /// Tokens of the prompt that came from the prefix cache.
        cached_tokens: usize,
    },
    /// The next few tokens of the prompt, starting with its second.
    PromptLogprobs(Vec<Logprobs>),
    /// The next rows of each of that program's kept values, in the order of
    /// [`kiln_program::Program::kept`].
    Kept {
        program: ProgramId,
        values: Arc<[Vec<f32>]>,
    },
    /// Never an end token.
    Token(Generated),
    Finished(Finish),
    Failed(Failure),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Generated {
    pub token: TokenId,
    pub logprobs: Option<Logprobs>,
}

/// Natural logarithms of the model's own probabilities, before any penalty, mask or sampler.
#[derive(Clone, Debug, PartialEq)]
pub struct Logprobs {
    pub logprob: f32,
    /// The most likely tokens, best first.
    pub top: Vec<(TokenId, f32)>,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Finish {
    /// The model chose this end token, which counts as generated.
    EndToken(Generated),
    /// The reply reached `max_tokens` or the end of the context.
    Length,
    /// The constraint is complete.
    Complete,
}

/// Why a request ended early.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Failure {
    /// Its constraint, logits processor or encoder job failed. Other requests carry on.
    #[error("{0}")]
    Request(String),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

/// Why an engine can no longer generate.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Stopped {
    #[error("the engine was shut down")]
    Shutdown,
    #[error("the device failed: {0}")]
    Device(String),
    #[error("the engine hit an internal error: {0}")]
    Panic(String),
}

/// Why requests were not queued.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Refusal {
    #[error("the queue is full, with {waiting} requests waiting")]
    QueueFull { waiting: usize },
    /// Also when the prompt fills the context and a reply is wanted.
    #[error("the prompt has {tokens} tokens, and the context holds {context} with the reply")]
    TooLong { tokens: usize, context: usize },
    #[error("token {token} in {field} is outside the vocabulary of {vocabulary}")]
    BadToken { field: &'static str, token: u32, vocabulary: usize },
    #[error(transparent)]
    Sampling(#[from] crate::InvalidSampling),
    /// The prompt is empty, or its media, positions or source do not fit it or the model.
    #[error("{0}")]
    BadPrompt(String),
    #[error(transparent)]
    Stopped(#[from] Stopped),
}

/// The engine's load now, and its totals since it started.
// Frozen: released without `non_exhaustive`, so new counters go into a new type.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stats {
    pub running: usize,
    pub waiting: usize,
    /// Summed over the pools.
    pub pages: Occupancy,
    pub slots: Occupancy,
    pub prompt_tokens: u64,
    /// The part of `prompt_tokens` that came from the prefix cache.
    pub cached_tokens: u64,
    pub generated_tokens: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub preemptions: u64,
    /// Steps of the decoder.
    pub steps: u64,
    pub encoder_steps: u64,
}

/// What is neither used nor cached is free.
// Frozen, as `Stats` is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Occupancy {
    /// By running requests.
    pub used: usize,
    /// Kept for later requests, and given up on demand.
    pub cached: usize,
    pub total: usize,
}
