//! What a handler is given: its model, and nothing of the others.

use std::sync::Arc;

use kiln::Model;

use crate::body::RequestMemory;
use crate::fetch::Fetcher;

/// The model stays loaded for as long as a clone of this lives.
#[derive(Clone)]
pub struct Served {
    pub model: Model,
    /// The model's name in requests and replies.
    pub name: String,
    pub memory: Arc<RequestMemory>,
    pub fetcher: Arc<Fetcher>,
}
