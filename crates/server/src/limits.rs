//! What one request may ask for, and what the server holds at once. `docs/api.md` lists these.

use std::ops::RangeInclusive;
use std::time::Duration;

/// Bytes for all unfinished requests. One body may take a quarter.
pub const REQUEST_MEMORY: RangeInclusive<u64> = 8 << 20..=256 << 20;
/// More bytes for unfinished requests, if the process has no ceiling.
pub const MEMORY_WITHOUT_CEILING: u64 = 1 << 30;
pub const JSON_DEPTH: usize = 100;
pub const MESSAGES: usize = 20_000;
/// `n`.
pub const CHOICES: usize = 128;
/// `n` times the number of prompts.
pub const REPLIES: usize = 256;
pub const TOP_LOGPROBS: usize = 20;
pub const STOP_STRINGS: usize = 256;
pub const STOP_STRING_BYTES: usize = 1024;
pub const DRY_BREAKERS: usize = 256;
/// A schema that is sent as a string, and so escapes the count of JSON values.
pub const SCHEMA_TEXT_BYTES: usize = 256 << 10;

pub const FETCHED_IMAGES: usize = 32;
pub const REDIRECTS: usize = 5;
/// For all the images of one request.
pub const FETCH_TIME: Duration = Duration::from_secs(20);

pub const CONNECTIONS: usize = 1024;
/// A connection's buffer, which must hold a request's head.
pub const HEAD_BYTES: usize = 64 << 10;
/// Also how long an idle connection stays open: longer than clients keep one in their pool.
pub const HEAD_TIME: Duration = Duration::from_secs(120);
pub const BODY_TIME: Duration = Duration::from_secs(300);
/// The longest pause within a body.
pub const BODY_PAUSE: Duration = Duration::from_secs(15);
/// How long a slow upload, or a large part of a reply, waits for room to go on.
pub const ROOM_TIME: Duration = Duration::from_secs(5);
/// A client that reads nothing of its answer for this long is dropped.
pub const UNREAD_TIME: Duration = Duration::from_secs(60);
/// How long running requests have to finish after a signal.
pub const SHUTDOWN_TIME: Duration = Duration::from_secs(300);
