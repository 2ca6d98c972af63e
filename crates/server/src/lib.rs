//! Kiln's HTTP server: the OpenAI and Anthropic APIs, metrics and the chat page.
//!
//! Each API in `api` reads its JSON into one `job::Job`, and writes the library's events back
//! through one `job::Reply`. Everything else is shared: `access` guards the routes, `body` keeps
//! requests within their memory, and `exchange` logs and counts them.

mod access;
mod api;
mod blocking;
mod body;
mod cache_miss;
mod connection;
mod dialect;
mod dispatch;
mod error;
mod exchange;
mod fetch;
mod job;
mod json;
mod limits;
mod listen;
mod memory;
mod metrics;
mod models;
mod options;
mod page;
mod patience;
mod record;
mod request;
mod routes;
mod served;
mod sse;
mod start_error;
mod state;
mod stored;
mod table;
mod wire;

pub use listen::Server;
pub use models::{Models, Offer, Store};
pub use options::Options;
pub use start_error::StartError;
pub use table::Retention;
