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
//!
//! Options, events and errors may gain fields and variants, so start from a default and match with
//! a wildcard. JSON schemas and template variables are [`serde_json::Value`]s, of version 1.
//!
//! What this page documents is stable. The `kiln-*` crates behind it, and the `internal-tools`
//! feature, are internal and change without notice.

#![deny(missing_docs)]

mod error;
mod event;
mod generation;
mod load;
mod memory;
mod model;
mod options;
mod requests;
mod speech;
#[cfg(feature = "internal-tools")]
#[doc(hidden)]
pub mod tools;
mod vision;

pub use error::{Error, Result};
pub use event::{Event, FinishReason, ScoredToken, Update, Usage};
pub use generation::Generation;
pub use kiln_chat::{
    ChatOptions, Message, OutputFormat, Part, PromptEnd, Role, Tool, ToolCall, ToolChoice,
};
pub use kiln_engine::{InvalidSampling, Occupancy, Sampling, Stats};
pub use load::Progress;
pub use memory::MemoryPlan;
pub use model::{Model, ModelInfo};
pub use options::{Device, GenerateOptions, KvCache, LoadOptions, Prompt, Speculation};
pub use speech::{
    Language, Segment, SpeechEvent, Timestamps, TranscribeOptions, Transcript, Transcription, Word,
};
