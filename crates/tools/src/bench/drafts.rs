//! Drafters for timing what speculation costs.

use crate::load_error;
use kiln::LoadOptions;
use kiln_checkpoint::Package;
use kiln_engine::{Draft, Drafter, NgramDrafter, RequestId};
use kiln_models::drafters::MtpHead;
use kiln_models::{Model, Options, build_with_drafter};
use kiln_program::{Backend, Result, TokenId};

/// A bare shape gets a head with random weights.
pub fn with_mtp_head(
    package: &Package,
    options: &LoadOptions,
    text_only: bool,
) -> kiln::Result<Model> {
    let head = MtpHead::of(package).map_err(load_error)?;
    let holder = if let MtpHead::Beside(side_file) = &head { side_file } else { package };
    let options = Options { max_context: options.max_context, text_only };
    build_with_drafter(package, &options, holder).map_err(load_error)
}

/// Does the n-gram lookup, and then drafts tokens that have nothing to do with it.
#[derive(Default)]
pub struct WrongDrafter {
    lookup: NgramDrafter,
}

impl Drafter for WrongDrafter {
    fn confidence(&mut self, request: RequestId, history: &[TokenId]) -> f32 {
        self.lookup.confidence(request, history).max(0.5)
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
