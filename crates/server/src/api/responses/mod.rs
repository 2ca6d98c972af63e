//! OpenAI's `/v1/responses`.

mod conversation;
mod items;
mod kinds;
mod reply;
mod request;
mod state;
mod toolbox;

pub use request::{input_tokens, read};
pub use state::{delete, retrieve};
