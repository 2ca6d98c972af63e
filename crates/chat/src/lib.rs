//! Everything between text and tokens.
//!
//! A [`ChatTemplate`] turns messages into a [`Prompt`]. The prompt's [`ReplyPlan`] then gives a
//! [`Guide`], which says what tokens may come next, and a [`ReplyParser`], which turns those that
//! came into thinking, text and tool calls.

mod conversation;
mod dumps;
mod error;
mod event;
mod grammar;
mod guide;
mod infill;
mod options;
mod parse;
mod plan;
mod reply;
mod stops;
mod syntax;
mod template;
mod tokenizer;
mod types;
mod watch;

pub use conversation::{Message, Part, Role, Tool, ToolCall};
pub use error::{Error, Result};
pub use event::{ReplyEnd, ReplyEvent};
pub use guide::{Guide, Guides};
pub use infill::{Infill, InfillPrompt, can_infill, infill_prompt};
pub use options::{ChatOptions, OutputFormat, PromptEnd, ToolChoice};
pub use plan::ReplyPlan;
pub use reply::ReplyParser;
pub use template::{ChatTemplate, Prompt, can_think};
pub use tokenizer::{Detokenizer, Tokenizer};
pub use watch::{Holding, watched};
