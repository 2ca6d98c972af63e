//! OpenAI's `/v1/chat/completions`.

mod reply;
mod request;

pub use request::{conversation, read};
