//! Receives and parses bodies within a fixed amount of memory, however many arrive at once.
//!
//! A request leases room for its bytes before it reads them, and then room to work on them. The two
//! come from separate pools and always in that order, so requests cannot deadlock. A third pool
//! bounds the one part of a reply that can grow large, its logprobs.

use std::sync::Arc;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{FromRef, FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use kiln::ScoredToken;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::blocking::blocking;
use crate::error::{ApiError, Result};
use crate::json::{self, Object};
use crate::{Options, limits};

/// A body this small takes no lease, so it never waits behind a slow upload.
const SMALL_BODY: usize = 64 << 10;
/// The same for the room to work in; the number of blocking threads bounds the sum.
const SMALL_WORK: usize = 256 << 10;
/// A parsed value or key, with the slack of the list or map that holds it.
const BYTES_PER_VALUE: usize = 96;
/// A token and its value, as numbers and then as JSON.
const BYTES_PER_LOGPROB: usize = 64;
/// The tokenizer's need for each byte of text, and the most text that it works on at a time.
const TOKENIZER_BYTES: usize = 64;
const TOKENIZER_TEXT: usize = 32 << 10;

pub type Lease = OwnedSemaphorePermit;

struct Pool {
    free: Arc<Semaphore>,
    bytes: usize,
}

impl Pool {
    fn new(bytes: usize) -> Self {
        Self { free: Arc::new(Semaphore::new(bytes)), bytes }
    }

    async fn lease(&self, bytes: usize) -> Option<Lease> {
        self.free.clone().acquire_many_owned(bytes.min(self.bytes) as u32).await.ok()
    }

    /// For a request that already holds room, and so must not wait.
    fn grow(&self, held: &mut Option<Lease>, bytes: usize) -> Result<()> {
        let more = self.free.clone().try_acquire_many_owned(bytes.try_into().unwrap_or(u32::MAX));
        let more = more.map_err(|_| kiln::Error::Busy)?;
        match held {
            Some(lease) => lease.merge(more),
            None => *held = Some(more),
        }
        Ok(())
    }
}

pub struct RequestMemory {
    bodies: Pool,
    work: Pool,
    replies: Pool,
}

/// A whole body, which counts against the server's memory until it is dropped.
#[derive(Default)]
pub struct Received {
    pub bytes: Vec<u8>,
    lease: Option<Lease>,
}

impl RequestMemory {
    pub fn new(options: &Options) -> Self {
        let quarter = options.request_bytes() as usize / 4;
        let replies = options.memory_ceiling.map_or(limits::LOGPROB_MEMORY, |_| quarter);
        Self {
            bodies: Pool::new(quarter),
            work: Pool::new(2 * quarter),
            replies: Pool::new(replies),
        }
    }

    pub fn body_limit(&self) -> usize {
        self.bodies.bytes
    }

    /// Lets the next upload in behind a body that will be needed for long, if there is other room.
    pub fn keep(&self, body: &mut Received) {
        body.bytes.shrink_to_fit();
        let mut room = None;
        if self.work.grow(&mut room, body.bytes.len()).is_ok() {
            body.lease = room;
        }
    }

    pub fn hold_download(&self, held: &mut Option<Lease>, bytes: usize) -> Result<()> {
        self.work.grow(held, bytes)
    }

    /// Room for tokens that wait, with their alternatives, for the end of a reply.
    pub fn hold_logprobs(&self, held: &mut Option<Lease>, tokens: &[ScoredToken]) -> Result<()> {
        let entries: usize = tokens.iter().map(|token| 2 + token.top.len()).sum();
        let (bytes, limit) = (entries * BYTES_PER_LOGPROB, self.replies.bytes);
        if bytes + held.as_ref().map_or(0, Lease::num_permits) > limit {
            let reason = format!("they would take over {limit} bytes; ask for fewer, or stream");
            return Err(ApiError::invalid("logprobs", reason));
        }
        self.replies.grow(held, bytes)
    }

    pub async fn receive(&self, body: Body) -> Result<Received> {
        let declared = body.size_hint().exact().map(|bytes| bytes as usize);
        let mut chunks = body.into_data_stream();
        let received = timeout(limits::BODY_TIME, self.collect(&mut chunks, declared)).await;
        received.unwrap_or_else(|_| Err(too_slow())).inspect_err(|_| discard(chunks))
    }

    async fn collect(
        &self,
        chunks: &mut BodyDataStream,
        declared: Option<usize>,
    ) -> Result<Received> {
        let limit = self.body_limit();
        let too_large = || too_large(format!("the body is over the limit of {limit} bytes"));
        if declared.is_some_and(|bytes| bytes > limit) {
            return Err(too_large());
        }
        let mut body = Received::default();
        while let Some(chunk) =
            timeout(limits::BODY_PAUSE, chunks.next()).await.map_err(|_| too_slow())?
        {
            let chunk = chunk.map_err(|reason| ApiError::invalid("body", reason))?;
            let length = body.bytes.len() + chunk.len();
            if length > limit {
                return Err(too_large());
            }
            if length > SMALL_BODY && body.lease.is_none() {
                let room = declared.unwrap_or(limit);
                body.lease = self.bodies.lease(room).await;
                body.bytes.reserve_exact(room.saturating_sub(body.bytes.len()));
            }
            body.bytes.extend_from_slice(&chunk);
        }
        // A body of unknown length has leased the whole pool.
        body.bytes.shrink_to_fit();
        body.lease = body.lease.and_then(|mut lease| lease.split(body.bytes.len()));
        Ok(body)
    }

    async fn room_to_parse(&self, bytes: usize, values: usize) -> Result<Option<Lease>> {
        let most = (self.work.bytes - bytes) / BYTES_PER_VALUE;
        if values > most {
            return Err(too_large(format!(
                "the body has {values} JSON values; the limit is {most}"
            )));
        }
        let need = bytes + values * BYTES_PER_VALUE + bytes.min(TOKENIZER_TEXT) * TOKENIZER_BYTES;
        Ok(if need > SMALL_WORK { self.work.lease(need).await } else { None })
    }
}

fn too_large(message: String) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_code("request_too_large")
}

fn too_slow() -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")
}

/// Reads on behind a refusal. Most clients send everything before they listen, and would see a
/// broken connection instead of the answer.
pub fn discard(chunks: BodyDataStream) {
    tokio::spawn(timeout(limits::BODY_PAUSE, chunks.all(|chunk| async move { chunk.is_ok() })));
}

/// A body that is within the limits, with room leased to parse it.
pub struct JsonBody {
    received: Received,
    room: Option<Lease>,
}

impl<S: Sync> FromRequest<S> for JsonBody
where
    Arc<RequestMemory>: FromRef<S>,
{
    type Rejection = ApiError;

    async fn from_request(request: Request, state: &S) -> Result<Self> {
        let memory = Arc::<RequestMemory>::from_ref(state);
        let mut received = memory.receive(request.into_body()).await?;
        let (values, received) =
            blocking(move || Ok((json::scan(&mut received.bytes)?, received))).await?;
        let room = memory.room_to_parse(received.bytes.len(), values).await?;
        Ok(Self { received, room })
    }
}

/// A parsed body. It keeps its room while it waits for its model.
pub struct Parsed {
    value: serde_json::Value,
    /// The room that the bytes leave goes to the copies of their strings in the messages.
    _room: [Option<Lease>; 2],
}

impl JsonBody {
    pub async fn parse(self) -> Result<Parsed> {
        let Self { received: Received { bytes, lease }, room } = self;
        blocking(move || {
            let value = serde_json::from_slice(&bytes)
                .map_err(|reason| ApiError::invalid("body", format!("not valid JSON: {reason}")))?;
            Ok(Parsed { value, _room: [lease, room] })
        })
        .await
    }
}

impl Parsed {
    pub fn root(&self) -> Result<Object<'_>> {
        Object::root(&self.value)
    }

    /// Hands the request to `read`, on a thread that may block.
    pub async fn read<T: Send + 'static>(
        self,
        read: impl FnOnce(&Object) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        blocking(move || read(&self.root()?)).await
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const LIMIT: usize = 2 << 20;

    fn least_memory() -> RequestMemory {
        RequestMemory::new(&Options { memory_ceiling: Some(0), ..Options::default() })
    }

    fn body(bytes: usize) -> Body {
        Body::from(vec![b' '; bytes])
    }

    fn undeclared(bytes: usize) -> Body {
        Body::from_stream(body(bytes).into_data_stream())
    }

    #[tokio::test]
    async fn a_large_body_waits_for_room_and_a_small_one_does_not() {
        let memory = least_memory();
        let first = memory.receive(body(LIMIT)).await.unwrap();
        let mut second = Box::pin(memory.receive(body(LIMIT / 2)));
        assert!(second.as_mut().now_or_never().is_none());
        assert!(memory.receive(body(SMALL_BODY)).now_or_never().is_some());
        drop(first);
        assert_eq!(second.await.unwrap().bytes.len(), LIMIT / 2);
    }

    #[tokio::test]
    async fn a_body_of_unknown_length_keeps_only_the_room_that_it_fills() {
        let memory = least_memory();
        let _first = memory.receive(undeclared(LIMIT / 2)).await.unwrap();
        assert!(memory.receive(body(LIMIT / 2)).now_or_never().is_some());
    }

    #[tokio::test]
    async fn the_limit_holds_with_and_without_a_declared_length() {
        let memory = least_memory();
        for body in [body(LIMIT + 1), undeclared(LIMIT + 1)] {
            let error = memory.receive(body).await.err().unwrap();
            assert_eq!(error.status, StatusCode::PAYLOAD_TOO_LARGE);
        }
    }
}
