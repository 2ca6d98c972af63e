//! Explains a miss of the prefix cache: where a conversation parted from the nearest recent one.
//!
//! Only hashes are kept, so the explanation cannot hold any of the text.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Mutex, PoisonError};

use kiln::{ChatOptions, Message, Part, Role, ToolChoice, Usage};

const REMEMBERED: usize = 32;
/// Bounds what is kept of one conversation.
const MESSAGES: usize = 2048;
/// The cache holds whole pages, and a template changes the end of a prompt from turn to turn.
const USUAL_LOSS: usize = 64;

/// A conversation, as a hash of each of its parts.
pub struct Outline {
    model: String,
    tools: u64,
    settings: u64,
    messages: Vec<(Role, u64)>,
}

impl Outline {
    pub fn new(model: &str, messages: &[Message], chat: &ChatOptions) -> Self {
        let tools = chat.tools.iter().filter(|_| chat.tool_choice != ToolChoice::None);
        let tools = tools.map(|it| hash((&it.name, &it.description, it.parameters.to_string())));
        Self {
            model: model.into(),
            tools: hash(tools.collect::<Vec<_>>()),
            settings: hash((chat.thinking, &chat.reasoning_effort, &chat.template_kwargs)),
            messages: messages
                .iter()
                .take(MESSAGES)
                .map(|it| (it.role, hash_message(it)))
                .collect(),
        }
    }

    fn shared_messages(&self, other: &Self) -> usize {
        self.messages
            .iter()
            .zip(&other.messages)
            .take_while(|(ours, theirs)| ours == theirs)
            .count()
    }
}

fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

fn hash_message(message: &Message) -> u64 {
    let parts = message.parts.iter().map(|part| match part {
        Part::Text(text) => text.as_bytes(),
        Part::Image(file) => file,
        _ => &[],
    });
    let calls = message.tool_calls.iter().map(|call| (&call.name, &call.arguments));
    hash((parts.collect::<Vec<_>>(), calls.collect::<Vec<_>>(), &message.reasoning))
}

/// The latest first, each with the length of its prompt.
#[derive(Default)]
pub struct RecentPrompts(Mutex<VecDeque<(Outline, usize)>>);

impl RecentPrompts {
    /// Remembers a prompt that the engine has begun, and names what cost it the cache, if it missed.
    pub fn explain(&self, ours: Outline, usage: Usage) -> Option<String> {
        let mut recent = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let of_model = recent.iter().rev().filter(|(theirs, _)| theirs.model == ours.model);
        let nearest = of_model.max_by_key(|(theirs, _)| {
            (
                ours.shared_messages(theirs),
                ours.tools == theirs.tools,
                ours.settings == theirs.settings,
            )
        });
        let cause = nearest.and_then(|(theirs, tokens)| {
            let could_share = usage.prompt_tokens.min(*tokens);
            (usage.cached_tokens + USUAL_LOSS < could_share).then(|| cause(&ours, theirs))
        });
        recent.push_front((ours, usage.prompt_tokens));
        recent.truncate(REMEMBERED);
        cause
    }
}

fn cause(ours: &Outline, theirs: &Outline) -> String {
    let shared = ours.shared_messages(theirs);
    match ours.messages.get(shared).filter(|_| shared < theirs.messages.len()) {
        _ if ours.tools != theirs.tools => "tools".into(),
        Some((role, _)) => format!("message[{shared}]:{role:?}").to_lowercase(),
        None if ours.settings != theirs.settings => "settings".into(),
        None => "evicted_or_rewritten".into(),
    }
}
