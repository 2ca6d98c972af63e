//! The model families. Internal to Kiln: no stable API.
//!
//! A family is a function that runs once, at load. It reads a checkpoint's config and weight names
//! and appends ops, mostly through the shared blocks, to a [`Network`].

mod blocks;
pub mod drafters;
pub mod embedding;
mod families;
#[cfg(feature = "fixtures")]
pub mod fixtures;
mod mlx;
mod source;
pub mod speech;
pub mod vision;

use drafters::{Drafter, Kind, MtpHead};
use families::Family;
use kiln_checkpoint::hub::Hub;
use kiln_checkpoint::mlx::Export;
use kiln_checkpoint::{Config, Error, Package, Progress, Quantization, Result, Weights};
use kiln_program::{Network, NetworkBuilder};
use source::Source;
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;
use vision::{NoTower, Tower};

#[derive(Clone, Copy, Debug, Default)]
pub struct Options {
    /// The longest sequence that will be run. It may not be above the model's own limit.
    pub max_context: Option<usize>,
    /// Leaves out a multimodal checkpoint's towers.
    pub text_only: bool,
}

#[derive(Clone, Debug)]
pub struct Model {
    pub network: Network,
    /// [`Options::max_context`], or else the model's own limit.
    pub context_length: usize,
    /// Its name for people, such as `Gemma 3`.
    pub family: &'static str,
    /// Present if it turns speech into text.
    pub speech: Option<speech::Speech>,
    pub vision: Result<Arc<Tower>, NoTower>,
    /// Present if it gives vectors or scores.
    pub embedder: Option<Arc<embedding::Embedder>>,
}

impl Model {
    /// Whether it continues text.
    pub fn chats(&self) -> bool {
        let asks = |it: &embedding::Embedder| matches!(it.reader, embedding::Reader::Chat(_));
        self.speech.is_none() && self.embedder.as_deref().is_none_or(asks)
    }

    /// Token ids are below this.
    pub fn vocabulary(&self) -> usize {
        self.embedder.as_ref().map_or(self.network.vocabulary(), |embedder| embedder.vocabulary)
    }
}

/// The hub that the environment names. It downloads no weights of a model that cannot run.
pub fn hub() -> Hub {
    let screen = |outline: &Package| match build(outline, &Options::default()) {
        // A drafter is checked with its model.
        Err(_) if Kind::of(outline.config()).is_some() => Ok(()),
        // Only a GGUF file's outline knows the tensors.
        Err(Error::Tensor { .. }) if !outline.is_gguf() => Ok(()),
        outcome => outcome.map(drop),
    };
    Hub { screen, ..Hub::from_env() }
}

/// Checks every tensor's name and shape, but reads only the small ones.
pub fn build(package: &Package, options: &Options) -> Result<Model> {
    let build = |options: &Options| Ok(build_from(package, &package.weights(), options, None)?.0);
    match build(options) {
        Err(cause @ Error::Tensor { .. }) if !options.text_only => {
            // If the text model builds alone, the fault is in the tower.
            let Ok::<Model, Error>(text) = build(&Options { text_only: true, ..*options }) else {
                return Err(cause);
            };
            tracing::warn!("the model will take no images: {cause}");
            Ok(Model { vision: Err(NoTower::Unreadable), ..text })
        }
        outcome => outcome,
    }
}

/// As [`build`], with the drafter that `drafter` holds. That may be `package` itself.
pub fn build_with_drafter(
    package: &Package,
    options: &Options,
    drafter: &Package,
) -> Result<Model> {
    let own = Drafter::new(drafter, package);
    let model = build_from(package, &package.weights(), options, Some(own.clone()))?.0;
    if Kind::of(drafter.config()).is_some() {
        own.root.expect_all_used()?;
    }
    Ok(model)
}

/// Writes a quantized copy in MLX's layout to the new folder `out`. If `progress` breaks off, or
/// anything fails, nothing is left.
pub fn quantize(
    package: &Package,
    out: &Path,
    quantization: Quantization,
    progress: &dyn Fn(Progress) -> ControlFlow<()>,
) -> Result<()> {
    if embedding::is_embedder(package) {
        return Err(Error::Option("embedding models cannot be quantized yet".into()));
    }
    let weights = package.weights();
    let (_, decoder) = build_from(package, &weights, &Options::default(), None)?;
    let mut export = Export::new(package, &weights);
    if let Err(cause) = keep_head(package, &mut export) {
        tracing::warn!("the copy will have no MTP head: {cause}");
    }
    mlx::respell(&mut export, package.config(), decoder.as_ref())?;
    let precision_of = |tensor: &str| mlx::precision(decoder.as_ref(), tensor);
    export.write(out, quantization, &precision_of, progress)
}

/// mlx-lm takes a head among the weights as a sign that the norms lack their 1, so it goes beside.
fn keep_head(package: &Package, export: &mut Export) -> Result<()> {
    let head = MtpHead::of(package)?;
    let holder = match &head {
        MtpHead::Inside => package,
        MtpHead::Beside(side_file) => side_file,
        MtpHead::Dropped(_) | MtpHead::None => return Ok(()),
    };
    let drafter = Drafter::new(holder, package);
    build_from(package, &package.weights(), &Options::default(), Some(drafter.clone()))?;
    export.add_side_file(kiln_checkpoint::MTP_FILE, &drafter.root);
    Ok(())
}

/// Also returns [`source::Outline::decoder`].
fn build_from<'a>(
    package: &Package,
    weights: &Weights<'a>,
    options: &Options,
    drafter: Option<Drafter<'a>>,
) -> Result<(Model, Option<Config>)> {
    if let Some(kind) = Kind::of(package.config()) {
        return Err(Error::Option(format!(
            "{} holds only another model's {kind}; name it with --speculate",
            package.path().display()
        )));
    }
    let mut network = NetworkBuilder::default();
    if let Some(embedder) = embedding::build(package, weights, options, &mut network)? {
        weights.expect_all_used()?;
        let model = Model {
            network: network.finish(),
            context_length: embedder.context,
            family: embedder.family,
            speech: None,
            vision: Err(NoTower::Family),
            embedder: Some(Arc::new(embedder)),
        };
        return Ok((model, None));
    }
    let family = Family::of(package.config())?;
    let mut source = Source { drafter, ..Source::new(package, weights, options) };
    let found = match family.tower {
        Some(kind) => kind.find(&source, package)?,
        None => Err(NoTower::Family),
    };
    if let Ok(tower) = &found {
        source.media = tower.media(&source)?;
    }
    let outline = (family.build)(&source, &mut network)?;
    let vision = match found {
        Ok(tower) => Ok(Arc::new(tower.build(&source, outline.context_length, &mut network)?)),
        Err(cause) => Err(cause),
    };
    weights.expect_all_used()?;
    let network = network.finish();
    let reranker = embedding::reranker(package, network.vocabulary(), outline.context_length);
    let model = Model {
        network,
        context_length: outline.context_length,
        family: family.name,
        speech: outline.speech,
        vision,
        embedder: reranker.map(Arc::new),
    };
    if let Some(drafter) = source.drafter.filter(|_| model.network.draft_head.is_none()) {
        return Err(Error::Option(format!("Kiln runs no {} for {}", drafter.kind, family.name)));
    }
    Ok((model, outline.decoder))
}
