//! Guesses at the next tokens, which a step checks as a short span.
//!
//! A check picks a token at every row, just as it would have one step at a time, and keeps going
//! while the pick equals the guess. The reply is therefore the same as with no drafter, at any
//! temperature, and a drafter can only change how fast it comes.

mod model;
mod ngram;
mod policy;
mod prices;

pub use model::ModelDrafter;
pub use ngram::NgramDrafter;
pub(crate) use policy::Speculation;

use crate::{GumbelMax, Prompt, RequestId};
use kiln_program::{Backend, Result, TokenId};
use std::time::Instant;

/// A source of guesses. A request's history only ever grows.
pub trait Drafter: Send {
    /// The chance that a token drafted after `history` is right, given that those before it were.
    /// It is asked at every step, at times one token behind, so it must be cheap.
    fn confidence(&mut self, request: RequestId, history: &[TokenId]) -> f32;

    /// The time that drafting one token takes, as a share of one step of the model.
    fn token_cost(&self) -> f32 {
        0.0
    }

    /// A length to draft whatever its chances are, for benchmarks.
    fn fixed_length(&self) -> Option<usize> {
        None
    }

    /// Fills in the drafts. `target` is idle, so that a head which is one of its programs can read
    /// the latest step's kept values and run there.
    fn draft(&mut self, target: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()>;

    /// The request has ended.
    fn forget(&mut self, request: RequestId);

    /// Moves on any work that it does between steps.
    fn tend(&mut self, _is_busy: bool) -> Result<()> {
        Ok(())
    }

    /// When an idle engine should next call [`Drafter::tend`].
    fn next_turn(&self) -> Option<Instant> {
        None
    }

    /// The engine stops.
    fn flush(&mut self) -> Result<()> {
        Ok(())
    }
}

pub struct Draft<'a> {
    pub request: RequestId,
    /// The prompt, and the reply so far.
    pub history: &'a [TokenId],
    /// The same with its salt and snapshot points, for a drafter that has a cache.
    pub content: &'a Prompt,
    pub prompt_length: usize,
    /// A drafter that adds the same Gumbel noise on similar logits finds the same winner.
    pub gumbel_max: GumbelMax,
    /// The most tokens that are worth checking; at least 1.
    pub wanted: usize,
    pub tokens: Vec<TokenId>,
}
