//! Kiln's HTTP server: the OpenAI and Anthropic APIs, metrics and the chat page.
//!
//! Each API in `api` reads its JSON into one `job::Job`, and writes the library's events back
//! through one `job::Reply`. Everything else is shared: `access` guards the routes, `body` keeps
//! requests within their memory, and `exchange` logs and counts them.

mod access;
mod api;
mod app;
mod body;
mod error;
mod exchange;
mod job;
mod json;
mod limits;
mod listen;
mod metrics;
mod options;
mod page;
mod request;
mod sse;

pub use listen::{Server, StartError};
pub use options::Options;
