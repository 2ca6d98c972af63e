//! Run open models on the GPU or the CPU, with paged attention, continuous batching and a prefix
//! cache.
//!
//! ```no_run
//! use kiln::{ChatOptions, Event, LoadOptions, Message, Model};
//!
//! let model = Model::load("HuggingFaceTB/SmolLM2-135M-Instruct", &LoadOptions::default())?;
//! let messages = [Message::user("What is the capital of France?")];
//! for update in model.chat(&messages, &ChatOptions::default(), &model.default_options())? {
//!     if let Event::Text(text) = update?.event {
//!         print!("{text}");
//!     }
//! }
//! # Ok::<(), kiln::Error>(())
//! ```
//!
//! A [`Model`] is cheap to clone and to share between threads, and their requests run in one batch.
//! Several models share a device and a memory ceiling through a [`Host`].
//!
//! Options, events and errors may gain fields and variants, so start from a default and match with
//! a wildcard. JSON schemas and template variables are [`serde_json::Value`]s, of version 1.
//!
//! What this page documents is stable. The `kiln-*` crates behind it are internal, and change
//! without notice.

#![deny(missing_docs)]

mod accounting;
mod completion;
mod description;
mod disk_cache;
mod embedding;
mod error;
mod event;
mod generation;
mod guided;
mod host;
mod load;
mod load_error;
mod load_plan;
mod memory_plan;
mod model;
mod options;
mod requests;
mod speech;
mod vision;
mod work;

pub use accounting::request_bytes;
pub use completion::{CompletedCall, Completion};
pub use description::{Description, Summary};
pub use disk_cache::DiskCache;
pub use embedding::{Batch, EmbedOptions, RerankOptions};
pub use error::{Error, Result};
pub use event::{Event, FinishReason, Update};
pub use generation::Generation;
pub use host::Host;
pub use kiln_chat::{
    ChatOptions, Infill, InfillPrompt, Message, OutputFormat, Part, PromptEnd, Role, Tool,
    ToolCall, ToolChoice,
};
pub use kiln_engine::{
    DiskStats, DiskUsage, InvalidSampling, Occupancy, Sampling, ScoredToken, Stats, Usage,
};
pub use kiln_speech::{
    Language, Segment, SpeechEvent, Timestamps, TranscribeOptions, Transcript, Word,
};
pub use load::Progress;
pub use load_error::LoadError;
pub use load_plan::LoadPlan;
pub use memory_plan::MemoryPlan;
pub use model::{Model, ModelInfo};
pub use options::{
    Device, GenerateOptions, HostOptions, KvCache, LoadOptions, Prompt, SamplingDefaults,
    Speculation,
};
pub use speech::Transcription;
pub use work::Work;

/// The steps of a load, for the tools that take only some of them. No part of the public API.
#[doc(hidden)]
pub mod internal {
    pub use crate::load::{Blueprint, Workload, build, fetch};
    pub use crate::memory_plan::describe_ceiling;
}
