//! A drafter for timing what speculation costs when it gains nothing.

use kiln_engine::{Draft, Drafter, NgramDrafter, RequestId};
use kiln_program::{Backend, Result, TokenId};

/// Does the n-gram lookup, and then drafts `length` tokens that have nothing to do with it.
pub struct WrongDrafter {
    lookup: NgramDrafter,
    length: usize,
}

impl WrongDrafter {
    pub fn new(length: usize) -> Self {
        Self { lookup: NgramDrafter::default(), length }
    }
}

impl Drafter for WrongDrafter {
    fn confidence(&mut self, request: RequestId, history: &[TokenId]) -> f32 {
        self.lookup.confidence(request, history)
    }

    fn fixed_length(&self) -> Option<usize> {
        Some(self.length)
    }

    fn draft(&mut self, _: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()> {
        for draft in drafts {
            // The prompt is random, so its tokens are right only by chance.
            draft.tokens.extend(draft.history.iter().cycle().take(draft.wanted));
        }
        Ok(())
    }

    fn forget(&mut self, request: RequestId) {
        self.lookup.forget(request);
    }
}
