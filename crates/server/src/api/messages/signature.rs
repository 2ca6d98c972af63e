//! A thinking block's signature. Clients hand it back untouched, so it carries the thinking that
//! they asked not to see into the next turn's prompt.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

const PREFIX: &str = "kiln";

pub fn seal(hidden_thinking: &str) -> String {
    format!("{PREFIX}{}", BASE64_STANDARD.encode(hidden_thinking))
}

/// Nothing comes of another server's signature.
pub fn unseal(signature: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(signature.strip_prefix(PREFIX)?).ok()?).ok()
}
