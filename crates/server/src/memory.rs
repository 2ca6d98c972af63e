//! Divides the memory that the plan sets aside for requests.
//!
//! A request reserves room for its bytes, and then a deposit for the work on them. The two come from
//! separate ledgers and always in that order, so requests cannot deadlock. Small requests have a
//! ledger of their own, so that large ones cannot keep them out.

use std::time::Duration;

use axum::body::{Body, Bytes, to_bytes};
use axum::http::StatusCode;
use axum::response::Response;
use kiln::{Event, ScoredToken};
use kiln_runtime::{Account, Charge, Ledger, Shortage};

use crate::error::{ApiError, Result};
use crate::patience::within;
use crate::{Options, limits};

/// A parsed value or key, with the slack of the list or map that holds it.
pub const BYTES_PER_VALUE: usize = 96;
/// A token and its value, as numbers and then as JSON.
const BYTES_PER_LOGPROB: usize = 96;
/// A reply's text in a string that doubles, and then as JSON.
const TEXT_COPIES: usize = 4;

const SHORT_REPLY: usize = 16 << 10;

pub struct RequestMemory {
    pub bodies: Ledger,
    small: Ledger,
    work: Ledger,
    /// What one parsed body may take, with its text.
    most_parsed: usize,
}

impl RequestMemory {
    pub fn new(options: &Options) -> Self {
        let eighth = options.request_bytes() / 8;
        let unplanned = options.memory_ceiling.map_or(limits::MEMORY_WITHOUT_CEILING, |_| 0);
        Self {
            bodies: Ledger::new(2 * eighth),
            small: Ledger::new(eighth),
            work: Ledger::new(5 * eighth + unplanned),
            most_parsed: 4 * eighth as usize,
        }
    }

    pub fn body_limit(&self) -> usize {
        self.bodies.capacity() as usize
    }

    /// The most values in a body of so many bytes.
    pub fn value_limit(&self, bytes: usize) -> usize {
        (self.most_parsed - bytes) / BYTES_PER_VALUE
    }

    /// An account with no deposit.
    pub fn empty_account(&self) -> Account {
        Account::new(self.work.empty(), self.work.clone())
    }

    /// Waits for a deposit of so many bytes, or of all that there are.
    pub async fn open_account(&self, bytes: usize) -> Result<Account> {
        let bytes = self.work.capacity().min(bytes as u64);
        let is_small = bytes <= self.small.capacity() / 2;
        let deposit = if !is_small {
            self.work.reserve(bytes).await
        } else if let Ok(deposit) = self.small.try_reserve(bytes) {
            Ok(deposit)
        } else {
            tokio::select! {
                deposit = self.small.reserve(bytes) => deposit,
                deposit = self.work.reserve(bytes) => deposit,
            }
        };
        Ok(Account::new(deposit?, self.work.clone()))
    }
}

/// What a reply keeps of its events until it ends.
pub struct Kept {
    charge: Charge,
    bytes: usize,
}

impl Kept {
    /// Starts with room for a short reply, and for a stream also with the connection's buffer.
    pub fn new(account: &Account, streams: bool) -> Result<Self> {
        let bytes = if streams { limits::HEAD_BYTES } else { 0 };
        Ok(Self { charge: account.charge(bytes + SHORT_REPLY)?, bytes })
    }

    /// May wait for room. Meanwhile the reply is not read, and so pauses.
    pub async fn add(&mut self, event: &Event, streams: bool) -> Result<()> {
        let entries = |token: &ScoredToken| 2 + token.top.len();
        let (field, bytes) = match event {
            Event::PromptLogprobs(tokens) => {
                ("logprobs", tokens.iter().map(entries).sum::<usize>() * BYTES_PER_LOGPROB)
            }
            Event::Logprobs(token) if !streams => ("logprobs", entries(token) * BYTES_PER_LOGPROB),
            // A stream's last event may repeat its text.
            Event::Text(text) | Event::Thinking(text) | Event::ToolCallArguments(text) => {
                ("max_tokens", text.len() * if streams { 1 } else { TEXT_COPIES })
            }
            _ => return Ok(()),
        };
        self.bytes += bytes;
        match self.charge.resize(self.bytes.max(self.charge.bytes())) {
            Err(Shortage::OverCapacity { capacity: limit, .. }) => {
                let reason =
                    format!("the reply would take over {limit} bytes; ask for less, or stream");
                Err(ApiError::invalid(field, reason))
            }
            // A stream that is under way is not held up for a few bytes.
            Err(_) if streams && bytes < SHORT_REPLY => Ok(()),
            Err(_) => self.catch_up().await,
            Ok(()) => Ok(()),
        }
    }

    /// Waits until all that was added is charged.
    async fn catch_up(&mut self) -> Result<()> {
        // Replies that lack much may be waiting for each other, so they soon give up.
        let lacks_much = self.bytes >= self.charge.bytes() + SHORT_REPLY;
        let patience = if lacks_much { limits::ROOM_TIME } else { limits::UNREAD_TIME };
        let charged = async {
            while self.charge.resize(self.bytes.max(self.charge.bytes())).is_err() {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        within(patience, charged).await.ok_or_else(|| kiln::Error::Busy.into())
    }

    /// Trades what was kept for the finished answer, which counts until its last byte is sent.
    pub async fn until_sent(mut self, response: Response) -> Result<Response> {
        struct Unsent(Bytes, #[expect(dead_code, reason = "it is only held")] Charge);
        impl AsRef<[u8]> for Unsent {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        let (head, body) = response.into_parts();
        let failed = |cause: axum::Error| {
            ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
        };
        let bytes = to_bytes(body, usize::MAX).await.map_err(failed)?;
        self.bytes = bytes.len();
        if let Err(shortage @ Shortage::OverCapacity { .. }) = self.charge.resize(self.bytes) {
            return Err(shortage.into());
        }
        self.catch_up().await?;
        Ok(Response::from_parts(head, Body::from(Bytes::from_owner(Unsent(bytes, self.charge)))))
    }
}

impl From<Shortage> for ApiError {
    fn from(shortage: Shortage) -> Self {
        kiln::Error::from(shortage).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use futures_util::FutureExt;
    use kiln_runtime::Reservation;

    fn text(bytes: usize) -> Event {
        Event::Text("a".repeat(bytes))
    }

    /// A reply that has begun, and what others hold, which is all the rest.
    fn crowded(streams: bool) -> (Kept, Reservation) {
        let ledger = Ledger::new(1 << 20);
        let kept = Kept::new(&Account::new(ledger.empty(), ledger.clone()), streams).unwrap();
        let others = ledger.try_reserve(ledger.capacity() - kept.charge.bytes() as u64).unwrap();
        (kept, others)
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_waits_for_room_that_others_hold() {
        for streams in [false, true] {
            let ((mut kept, others), event) = (crowded(streams), text(100 << 10));
            let mut adding = Box::pin(kept.add(&event, streams));
            assert!(adding.as_mut().now_or_never().is_none());
            drop(others);
            adding.await.unwrap();
            assert!(kept.charge.bytes() >= 100 << 10);
        }
    }

    #[tokio::test(start_paused = true)]
    async fn a_reply_that_gets_no_room_is_busy() {
        for streams in [false, true] {
            let (mut kept, _others) = crowded(streams);
            let error = kept.add(&text(100 << 10), streams).await.unwrap_err();
            assert_eq!(error.status, StatusCode::TOO_MANY_REQUESTS);
        }
    }

    #[tokio::test]
    async fn a_stream_of_short_pieces_goes_on_without_room() {
        let (mut kept, _others) = crowded(true);
        for _ in 0..100 {
            kept.add(&text(1 << 10), true).now_or_never().unwrap().unwrap();
        }
    }
}
