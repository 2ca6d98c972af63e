//! What a family is built from, and what it reports back.

use crate::Options;
use crate::drafters::{Drafter, Kind};
use crate::speech::Speech;
use kiln_checkpoint::{Config, Package, Result, Weights};
use kiln_program::op::Visibility;

/// A decoder's config and weights, wherever in the checkpoint they are.
#[derive(Clone)]
pub struct Source<'a> {
    pub config: Config,
    /// generation_config.json.
    pub generation: Config,
    /// The top of the tensor names.
    pub root: Weights<'a>,
    /// The embeddings, the layers and the last norm.
    pub body: Weights<'a>,
    /// The output head's module, which a tied model lacks.
    pub head: Weights<'a>,
    /// Whether the config of a wrapper ties the head to the embeddings.
    pub tied_by_wrapper: bool,
    pub options: Options,
    pub media: Media,
    pub drafter: Option<Drafter<'a>>,
}

/// How a tower's rows enter the decoder. By default there are none.
#[derive(Clone, Copy, Debug, Default)]
pub struct Media {
    /// Whether the first columns of a media row replace the token's embedding, after its scale.
    pub spliced: bool,
    /// After each of the first so many layers, a media row's next run of columns is added.
    pub deep_stack_layers: usize,
    /// Whether an image's rows see each other both ways, on the layers where the family has that.
    pub two_way: bool,
}

/// What a family knows beyond its network.
#[derive(Clone, Debug)]
pub struct Outline {
    pub context_length: usize,
    pub speech: Option<Speech>,
    /// The config of its language model, with the family's defaults. Whisper has none.
    pub decoder: Option<Config>,
}

impl<'a> Source<'a> {
    pub fn new(package: &Package, root: &Weights<'a>, options: &Options) -> Self {
        Self {
            config: package.config().clone(),
            generation: package.generation_config().clone(),
            root: root.clone(),
            body: root.at("model"),
            head: root.at("lm_head"),
            tied_by_wrapper: false,
            options: *options,
            media: Media::default(),
            drafter: None,
        }
    }

    /// The text model within a multimodal checkpoint, or within one that was cut down to it.
    pub fn language_model(&self) -> Result<Self> {
        let wrapped = self.config.has("text_config");
        Ok(Self {
            config: if wrapped { self.config.section("text_config")? } else { self.config.clone() },
            body: self.root.at_any("language_model.model", &["model.language_model", "model"]),
            head: self.root.at_any("language_model.lm_head", &["lm_head"]),
            tied_by_wrapper: self.config.flag("tie_word_embeddings")?,
            ..self.clone()
        })
    }

    pub fn drafter_of(&self, kind: Kind) -> Option<&Drafter<'a>> {
        self.drafter.as_ref().filter(|drafter| drafter.kind == kind)
    }

    /// Lets those parts of a multimodal checkpoint go unused, in either layout.
    pub fn ignore_towers(&self, towers: &[&str]) {
        for tower in towers {
            self.root.ignore(tower);
            self.root.at("model").ignore(tower);
        }
    }
}

impl Media {
    pub fn visibility(self) -> Visibility {
        if self.two_way { Visibility::TwoWaySpans } else { Visibility::Causal }
    }
}
