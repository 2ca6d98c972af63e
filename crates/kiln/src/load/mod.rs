//! From a name to a running engine: fetch, build, plan the memory, load.

#[doc(hidden)]
mod blueprint;
mod drafter;
mod refusal;

pub use blueprint::{Blueprint, Workload};
pub(crate) use drafter::{Drafted, Drafter, Target};

use crate::{LoadError, LoadOptions, MemoryPlan, Sampling, SamplingDefaults};
use kiln_chat::Tokenizer;
use kiln_checkpoint::{Generation, Package, TokenizerSource};
use kiln_models::Model as Built;
use std::path::PathBuf;

type Result<T> = std::result::Result<T, LoadError>;

/// How far loading has come.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Progress {
    /// Files are fetched from the hub.
    #[non_exhaustive]
    Downloading {
        /// The bytes so far.
        done: u64,
        /// All of them.
        total: u64,
    },
    /// The memory that the model is about to take.
    Planned(MemoryPlan),
    /// GPU kernels are compiled and tested.
    #[non_exhaustive]
    Compiling {
        /// The kernels so far.
        done: u64,
        /// All of them.
        total: u64,
    },
    /// The weights are read.
    #[non_exhaustive]
    Reading {
        /// The bytes so far.
        done: u64,
        /// All of them.
        total: u64,
    },
}

impl Progress {
    pub(crate) fn downloading(at: kiln_checkpoint::Progress) -> Self {
        Self::Downloading { done: at.done, total: at.total }
    }
}

/// The model's folder, downloaded if need be.
pub fn fetch(name: &str, progress: &dyn Fn(Progress)) -> Result<PathBuf> {
    Ok(kiln_models::hub().resolve(name, &|at| progress(Progress::downloading(at)))?)
}

pub(crate) fn open(
    name: &str,
    options: &LoadOptions,
    progress: &dyn Fn(Progress),
) -> Result<Package> {
    refuse_download(name, options)?;
    Ok(Package::open(&fetch(name, progress)?)?)
}

pub(crate) fn is_on_disk(name: &str) -> bool {
    matches!(kiln_models::hub().find(name), Ok(Some(_)))
}

fn refuse_download(name: &str, options: &LoadOptions) -> Result<()> {
    if options.local_only && kiln_models::hub().find(name)?.is_none() {
        return Err(LoadError::Unavailable(format!(
            "{name} is not wholly on disk; `kiln pull` fetches it"
        )));
    }
    Ok(())
}

/// The model, or if it is not on disk, its outline.
pub(crate) fn preview(name: &str, options: &LoadOptions) -> Result<Package> {
    refuse_download(name, options)?;
    Ok(kiln_models::hub().describe(name)?)
}

/// Checks the tensors and makes the network, but reads no large weight.
pub fn build(package: &Package, options: &LoadOptions) -> Result<Built> {
    let (max_context, text_only) = (options.max_context, options.text_only);
    Ok(kiln_models::build(package, &kiln_models::Options { max_context, text_only })?)
}

pub(crate) fn tokenizer(package: &Package, progress: &dyn Fn(Progress)) -> Result<Tokenizer> {
    Tokenizer::new(&tokenizer_source(package, progress)?).map_err(LoadError::unreadable)
}

/// MLX's copies of Whisper have no tokenizer, and use that of the original.
fn tokenizer_source(package: &Package, progress: &dyn Fn(Progress)) -> Result<TokenizerSource> {
    let vocabulary = package.config().size("n_vocab").ok().filter(|_| !package.has_tokenizer());
    let original = vocabulary.and_then(kiln_speech::whisper::original);
    let Some(original) = original else { return package.tokenizer().map_err(LoadError::from) };
    let report = |at| progress(Progress::downloading(at));
    let fetched = kiln_models::hub().resolve_tokenizer(original, &report);
    fetched.and_then(|folder| TokenizerSource::read(&folder)).map_err(|cause| {
        let folder = package.path().display();
        LoadError::Unreadable(format!(
            "{folder} has no tokenizer.json; copy in that of {original}: {cause}"
        ))
    })
}

pub(crate) fn default_sampling(own: &Generation, options: &LoadOptions) -> Result<Sampling> {
    let &Generation { temperature, top_k, top_p, min_p, .. } = own;
    let &Generation { repetition_penalty, presence_penalty, frequency_penalty, .. } = own;
    let own = SamplingDefaults {
        temperature,
        top_k,
        top_p,
        min_p,
        repetition_penalty,
        presence_penalty,
        frequency_penalty,
    };
    let sampling = options.sampling.over(own.over(Sampling::default()));
    let blame = |invalid| LoadError::Unreadable(format!("generation_config.json: {invalid}"));
    sampling.validate().map(|()| sampling).map_err(blame)
}
