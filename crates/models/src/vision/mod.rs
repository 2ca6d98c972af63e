//! Vision towers: programs that turn the patches of an image into rows for the decoder.
//!
//! Each kind has one file, which holds its program and the sizes that its processor chooses.

mod gemma4;
mod layers;
mod processor;
mod qwen;
mod smolvlm;
mod tower;

pub use processor::{Pixels, Resampling};
pub use tower::{Encoder, Layout, Piece, Reading, Size, Tower, Unfit, View, cells};

pub(crate) use {gemma4::GEMMA4, qwen::QWEN, smolvlm::SMOLVLM};

use crate::source::{Media, Source};
use kiln_checkpoint::{Config, Package, Result, Weights};
use kiln_program::{NetworkBuilder, TokenId};

/// Why a model takes no images.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NoTower {
    #[error("it has no vision tower that Kiln can run")]
    Family,
    #[error("it was loaded with --text-only, without its vision tower")]
    TextOnly,
    #[error("its checkpoint lacks the vision tower, which mlx-lm drops and mlx-vlm keeps")]
    Weights,
    #[error("its vision tower has a tensor that Kiln does not know, which the log names")]
    Unreadable,
    #[error("its vision tower needs a preprocessor_config.json, which the checkpoint lacks")]
    Processor,
    #[error("its tokenizer and chat template do not write the image token of its config.json")]
    Placeholder,
}

/// What the families with the same tower have in common.
pub(crate) struct TowerKind {
    /// The tower's module in MLX's layout, and then its other names.
    modules: (&'static str, &'static [&'static str]),
    /// How the decoder takes its rows.
    media: fn(&Source) -> Result<Media>,
    build: fn(&Parts, &mut NetworkBuilder) -> Result<Tower>,
}

/// A tower that a checkpoint has all the parts of.
pub(crate) struct Found<'a> {
    kind: &'static TowerKind,
    module: Weights<'a>,
    processor: Config,
}

/// What a tower is built from.
struct Parts<'a> {
    /// The whole checkpoint's, with the media that the decoder was built for.
    source: &'a Source<'a>,
    module: Weights<'a>,
    processor: Config,
    /// No image can have more tokens, so no buffer needs room for more.
    context_length: usize,
}

impl TowerKind {
    /// The outer error is a fault in the checkpoint. The inner one leaves a text model.
    pub fn find<'a>(
        &'static self,
        source: &Source<'a>,
        package: &Package,
    ) -> Result<Result<Found<'a>, NoTower>> {
        let module = source.root.at_any(self.modules.0, self.modules.1);
        if source.options.text_only {
            return Ok(Err(NoTower::TextOnly));
        }
        if !module.has("") || !source.config.has("vision_config") {
            return Ok(Err(NoTower::Weights));
        }
        let processor = package.processor()?.ok_or(NoTower::Processor);
        Ok(processor.map(|processor| Found { kind: self, module, processor }))
    }
}

impl Found<'_> {
    pub fn media(&self, source: &Source) -> Result<Media> {
        (self.kind.media)(source)
    }

    pub fn build(
        self,
        source: &Source,
        context_length: usize,
        network: &mut NetworkBuilder,
    ) -> Result<Tower> {
        let Self { kind, module, processor } = self;
        let parts = Parts { source, module, processor, context_length };
        (kind.build)(&parts, network)
    }
}

impl Parts<'_> {
    fn config(&self, defaults: serde_json::Value) -> Result<Config> {
        Ok(self.source.config.section("vision_config")?.with_defaults(defaults))
    }

    fn text_config(&self) -> Result<Config> {
        self.source.config.section("text_config")
    }

    fn token(&self, key: &str, default: usize) -> Result<TokenId> {
        token(&self.source.config, key, default)
    }
}

fn token(config: &Config, key: &str, default: usize) -> Result<TokenId> {
    let id = u32::try_from(config.optional(key)?.unwrap_or(default));
    id.map(TokenId).map_err(|_| config.error(key, "is not a token"))
}
