//! What a handler is given: its model, and nothing of the others.

use std::sync::Arc;

use kiln::Model;

use crate::Options;
use crate::body::RequestMemory;
use crate::cache_miss::RecentPrompts;
use crate::fetch::Fetcher;
use crate::models::Lease;
use crate::stored::StoredResponses;

/// The model stays loaded for as long as a clone of this lives.
#[derive(Clone)]
pub struct Served {
    pub model: Model,
    /// The model's name in requests and replies.
    pub name: String,
    pub memory: Arc<RequestMemory>,
    pub fetcher: Arc<Fetcher>,
    pub _lease: Arc<Lease>,
    pub conversations: Arc<Conversations>,
}

/// How the server treats conversations, and what it remembers of them from turn to turn.
pub struct Conversations {
    pub free_tool_calls: bool,
    pub responses: StoredResponses,
    pub prompts: RecentPrompts,
}

impl Conversations {
    pub fn new(options: &Options) -> Self {
        Self {
            free_tool_calls: options.free_tool_calls,
            responses: StoredResponses::new(options.stored_bytes() as usize),
            prompts: RecentPrompts::default(),
        }
    }
}
