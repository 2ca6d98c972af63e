//! What is known of a request, for its log line and the metrics.

use std::time::Duration;

use axum::http::StatusCode;
use kiln::Usage;

/// Times count from the request's arrival.
#[derive(Default)]
pub struct Record {
    /// Unset if the client left before any answer.
    pub status: Option<StatusCode>,
    pub usage: Option<Usage>,
    /// Where its prompt parted from the nearest recent one, if it missed the cache.
    pub cache_miss: Option<String>,
    pub admitted: Option<Duration>,
    pub first_token: Option<Duration>,
    /// A word for how it ended.
    pub ending: Option<&'static str>,
}

impl Record {
    /// After the first token.
    pub fn time_per_token(&self, total: Duration) -> Option<Duration> {
        let later_tokens = self.usage?.output_tokens.checked_sub(1)?;
        total.checked_sub(self.first_token?)?.checked_div(later_tokens as u32)
    }
}
