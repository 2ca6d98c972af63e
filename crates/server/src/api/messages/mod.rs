//! Anthropic's `/v1/messages`.

mod client_tools;
mod reply;
mod request;
mod signature;

pub use request::{count_tokens, read};
