//! Everything between text and tokens.

mod conversation;
mod options;

pub use conversation::{Message, Part, Role, Tool, ToolCall};
pub use options::{ChatOptions, OutputFormat, PromptEnd, ToolChoice};
