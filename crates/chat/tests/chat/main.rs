//! The crate through its public API, on small tokenizers and templates written here.

mod guides;
mod holding;
mod long_inputs;
mod models;
mod replies;
mod slips;
mod templates;
mod tokenizers;
mod tool_calls;
