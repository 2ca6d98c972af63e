//! Anthropic's `/v1/messages`.

mod reply;
mod request;
mod signature;

pub use request::{count_tokens, read};
