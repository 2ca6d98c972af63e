//! Guesses at the next tokens, which a step checks as a short span.
//!
//! A check picks a token at every row, just as it would have one step at a time, and keeps going
//! while the pick equals the guess. The reply is therefore the same as with no drafter, at any
//! temperature, and a drafter can only change how fast it comes.

mod calibration;
mod chances;
mod head;
mod model;
mod ngram;
mod policy;
mod prices;

pub use head::HeadDrafter;
pub use model::ModelDrafter;
pub use ngram::NgramDrafter;
pub(crate) use policy::Speculation;

use crate::{GumbelMax, Prompt, RequestId};
use kiln_program::{Backend, MAX_TENTATIVE, PageId, Result, Token, TokenId};
use std::time::Instant;

/// A source of guesses. A request's history only ever grows.
pub trait Drafter: Send {
    /// The chance that a token drafted after `history` is right, given that those before it were.
    /// It is asked at every step, at times one token behind, so it must be cheap.
    fn confidence(&mut self, request: RequestId, history: &[TokenId]) -> f32;

    /// A first guess at the time of one of its passes, as a share of one step of the model.
    fn pass_cost(&self) -> f32 {
        0.0
    }

    /// The passes that a draft of that length takes.
    fn passes(&self, length: usize) -> usize {
        length
    }

    /// Whether it can tell how likely each of its tokens is, and ends a draft by its [`BreakEven`].
    fn stops_itself(&self) -> bool {
        false
    }

    /// Whether its drafts need a [`Site`].
    fn runs_on_target(&self) -> bool {
        false
    }

    /// Fills in the drafts. `target` is idle, so that a head which is one of its programs can run
    /// there.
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
    /// The most tokens that are worth checking; at least 1. A drafter that stops itself lowers it.
    pub wanted: usize,
    /// For a drafter that stops itself, unless the length is fixed.
    pub break_even: Option<BreakEven>,
    /// Missing if the latest step did not include the request, or the cache is full.
    pub site: Option<Site>,
    pub tokens: Vec<TokenId>,
    /// One more token: that result of the target's latest pick. If any draft has one, the engine
    /// waits for that pick, but only once it has submitted the step that checks it.
    pub last_pick: Option<u32>,
}

/// The tokens that the engine would otherwise make in the time of each.
#[derive(Clone, Copy, Debug)]
pub struct BreakEven {
    /// Checking the token at each position, once those before it are checked.
    pub rows: [f32; MAX_TENTATIVE],
    /// Drafting a token.
    pub pass: f32,
}

/// A request on the target's backend, where all but its newest token are computed.
pub struct Site {
    /// For each pool. They reach as far as the draft.
    pub pages: Vec<Vec<PageId>>,
    /// The newest token's.
    pub position: u32,
    /// The row of the media store that has the state before that token. A head may overwrite it.
    pub hidden_row: u32,
}

/// Takes in a drafter's picks one pass late, so that its device never waits for the host.
#[derive(Default)]
struct Pending {
    /// For each of the latest picks, the index of the draft that it extends.
    drafts: Option<Vec<usize>>,
}

impl Pending {
    /// The draft's next token, if that is among the latest picks.
    fn token_of(&self, draft: usize) -> Option<Token> {
        let pick = self.drafts.as_ref()?.iter().position(|&index| index == draft)?;
        Some(Token::Picked(pick as u32))
    }

    /// Waits for the picks that were the latest, once the `next`, if any, have been started.
    fn advance(
        &mut self,
        next: Option<Vec<usize>>,
        backend: &mut dyn Backend,
        drafts: &mut [Draft],
    ) -> Result<()> {
        if let Some(extended) = std::mem::replace(&mut self.drafts, next) {
            for (index, &token) in extended.into_iter().zip(backend.wait()?.tokens) {
                drafts[index].tokens.push(token);
            }
        }
        Ok(())
    }

    /// Leaves the latest picks, which must be the target's, for the engine to wait for.
    fn hand_over(self, drafts: &mut [Draft]) {
        for (pick, index) in (0..).zip(self.drafts.into_iter().flatten()) {
            drafts[index].last_pick = Some(pick);
        }
    }
}
