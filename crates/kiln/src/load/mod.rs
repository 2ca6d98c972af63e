//! From a name to a running engine: fetch, build, choose a device, plan the memory, load.

mod device;
mod runtime;

pub(crate) use device::Processor;
#[cfg(feature = "internal-tools")]
pub(crate) use device::{PREFILL_ROWS, open_gpu};
pub(crate) use runtime::{Runtime, Workload};

use crate::{Error, LoadOptions, MemoryPlan, Result, Speculation};
use kiln_chat::Tokenizer;
use kiln_checkpoint::Package;
use kiln_models::Model as Built;
use kiln_program::{Network, Pool};
use std::path::PathBuf;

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
    kiln_models::hub().resolve(name, &|at| progress(Progress::downloading(at))).map_err(Error::load)
}

pub(crate) fn build(package: &Package, options: &LoadOptions) -> Result<Built> {
    let (max_context, text_only) = (options.max_context, options.text_only);
    kiln_models::build(package, &kiln_models::Options { max_context, text_only })
        .map_err(Error::load)
}

/// [`Speculation`], with its model built.
pub(crate) enum Drafting {
    Off,
    Ngram,
    Model(Network),
    /// Makes a drafter that needs no memory to speak of.
    #[cfg(feature = "internal-tools")]
    Given(Box<dyn Fn() -> Box<dyn kiln_engine::Drafter>>),
}

pub(crate) fn drafting(
    target: &Built,
    tokenizer: &Tokenizer,
    options: &LoadOptions,
    progress: &dyn Fn(Progress),
) -> Result<Drafting> {
    let reads_source = target.network.pools.iter().any(|pool| matches!(pool, Pool::Source { .. }));
    let name = match &options.speculation {
        Speculation::Ngram if !reads_source => return Ok(Drafting::Ngram),
        Speculation::Off | Speculation::Ngram => return Ok(Drafting::Off),
        Speculation::Model(name) => name,
    };
    let refuse = |cause: &dyn ToString| {
        Error::Load(format!("cannot draft with {name}: {}", cause.to_string()))
    };
    let folder = fetch(name, progress).map_err(|error| refuse(&error))?;
    let package = Package::open(&folder).map_err(|error| refuse(&error))?;
    let options = LoadOptions { text_only: true, ..LoadOptions::default() };
    let draft = build(&package, &options).map_err(|error| refuse(&error))?;
    let source = package.tokenizer().map_err(|error| refuse(&error))?;
    let theirs = Tokenizer::new(&source).map_err(|error| refuse(&error))?;
    let mut tokens = 0..tokenizer.vocab_size().max(theirs.vocab_size()) as u32;
    if tokens.any(|token| theirs.token_bytes(token) != tokenizer.token_bytes(token)) {
        return Err(refuse(
            &"its vocabulary is not the model's; choose a smaller model of the same family",
        ));
    }
    Ok(Drafting::Model(draft.network))
}
