//! Small values that every API writes alike.

use std::hash::{BuildHasher, RandomState};
use std::time::{SystemTime, UNIX_EPOCH};

use kiln::FinishReason;

/// Unique, but no secret.
pub fn new_id(prefix: &str) -> String {
    let random = RandomState::new();
    format!("{prefix}{:016x}{:08x}", random.hash_one(0), random.hash_one(1) as u32)
}

pub fn unix_time() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

/// OpenAI's word for it.
pub fn finish_reason(reason: &FinishReason) -> &'static str {
    match reason {
        FinishReason::Length => "length",
        FinishReason::ToolCalls => "tool_calls",
        _ => "stop",
    }
}
