//! OpenAI's `/v1/responses`, with no stored state.

mod items;
mod reply;
mod request;
mod toolbox;

pub use request::read;
