//! The scheduler, the cache manager, sampling and the loop. Internal to Kiln: no stable API.
//!
//! An [`Engine`] owns one [`kiln_program::Backend`] on a thread of its own. It takes [`Request`]s
//! of token ids and answers with [`Event`]s; it sees no text, tokenizer or model family.
//! [`Needs`] tells the memory plan how much cache to give the backend.

mod backlog;
mod cache;
mod disk;
mod engine;
mod event;
mod guard;
mod mailbox;
mod needs;
mod options;
mod request;
mod rules;
mod runner;
mod sampling;
mod scheduler;
mod speculation;
mod usage;

pub use backlog::Backlog;
pub use disk::{DiskCache, DiskLimits, DiskModel, DiskStats, DiskUsage};
pub use engine::{Engine, StartError, Ticket};
pub use event::{
    Encoded, Event, Failure, Finish, Generated, Logprobs, Occupancy, Refusal, Sink, Stats, Stopped,
};
pub use needs::Needs;
pub use options::{DraftLength, Options};
pub use request::{
    Constraint, ContentHash, EncoderJob, LogitsProcessor, MediaSpan, Positions, Progress, Prompt,
    Request, RequestId, Source,
};
pub use sampling::{GumbelMax, InvalidSampling, Sampling};
pub use speculation::{BreakEven, Draft, Drafter, HeadDrafter, ModelDrafter, NgramDrafter, Site};
pub use usage::{ScoredToken, Usage};
