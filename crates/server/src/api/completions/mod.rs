//! OpenAI's `/v1/completions`.

mod reply;
mod request;

pub use request::read;
