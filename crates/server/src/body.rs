//! Receives and parses bodies within a fixed amount of memory, however many arrive at once.

use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, BodyDataStream, HttpBody};
use axum::extract::{FromRef, FromRequest, Request};
use axum::http::StatusCode;
use futures_util::StreamExt;
use kiln_runtime::{Account, Charge, Reservation};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::blocking::blocking;
use crate::error::{ApiError, Result, too_large};
use crate::json::{self, Object};
use crate::limits;
use crate::memory::BYTES_PER_VALUE;
pub use crate::memory::RequestMemory;
use crate::patience::within;

/// A body this small counts as part of its connection, so it never waits for room.
const SMALL_BODY: usize = 16 << 10;
/// An upload holds room for all of its bytes only this long. A slower one holds what it has sent.
const QUICK_UPLOAD: Duration = Duration::from_millis(100);

/// A whole body, which counts against the server's memory until it is dropped.
pub struct Received {
    pub bytes: Vec<u8>,
    room: Reservation,
    /// In place of that, for a body that is kept.
    moved: Option<Charge>,
}

impl RequestMemory {
    /// Lets the next upload in behind a body that will be needed for long, if there is other room.
    pub fn keep(&self, body: &mut Received) {
        body.moved = self.empty_account().charge(body.bytes.len()).ok();
        if body.moved.is_some() {
            body.room.shrink_to(0);
        }
    }

    pub async fn receive(&self, body: Body) -> Result<Received> {
        let declared = body.size_hint().exact().map(|bytes| bytes as usize);
        let mut chunks = body.into_data_stream();
        let received = within(limits::BODY_TIME, self.collect(&mut chunks, declared)).await;
        received.unwrap_or_else(|| Err(too_slow())).inspect_err(|_| discard(chunks))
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
        let (mut bytes, mut room) = (Vec::new(), self.bodies.empty());
        let mut quick_until = Instant::now() + QUICK_UPLOAD;
        loop {
            let chunk = match timeout_at(quick_until, chunks.next()).await {
                Ok(chunk) => chunk,
                Err(_) => {
                    room.shrink_to(bytes.len() as u64);
                    within(limits::BODY_PAUSE, chunks.next()).await.ok_or_else(too_slow)?
                }
            };
            let Some(chunk) = chunk else { break };
            let chunk = chunk.map_err(|reason| ApiError::invalid("body", reason))?;
            let length = bytes.len() + chunk.len();
            if length > limit {
                return Err(too_large());
            }
            if bytes.len() <= SMALL_BODY && length > SMALL_BODY {
                let whole = declared.unwrap_or(limit);
                let is_quick = Instant::now() < quick_until;
                let wanted = if is_quick { declared.unwrap_or(length) } else { length } as u64;
                room = match self.bodies.try_reserve(wanted) {
                    Ok(room) => room,
                    Err(_) => self.bodies.reserve(wanted).await?,
                };
                // Pages that are never filled take no memory.
                bytes.reserve_exact(whole - bytes.len());
                quick_until = Instant::now() + QUICK_UPLOAD;
            } else if length > SMALL_BODY {
                grow(&mut room, length).await?;
            }
            bytes.extend_from_slice(&chunk);
        }
        bytes.shrink_to_fit();
        Ok(Received { bytes, room, moved: None })
    }
}

/// Uploads that hold room may wait for each other, so this wait is short.
async fn grow(room: &mut Reservation, bytes: usize) -> Result<()> {
    let grown = async {
        while room.try_grow((bytes as u64).saturating_sub(room.bytes())).is_err() {
            sleep(QUICK_UPLOAD / 5).await;
        }
    };
    timeout(limits::ROOM_TIME, grown).await.map_err(|_| kiln::Error::Busy.into())
}

fn too_slow() -> ApiError {
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive in time")
}

/// Reads on behind a refusal. Most clients send everything before they listen, and would see a
/// broken connection instead of the answer.
pub fn discard(chunks: BodyDataStream) {
    tokio::spawn(timeout(limits::BODY_PAUSE, chunks.all(|chunk| async move { chunk.is_ok() })));
}

/// A body that is within the limits, with a deposit for the work on it.
pub struct JsonBody {
    received: Received,
    account: Account,
    parsed: Charge,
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
        let (bytes, most) = (received.bytes.len(), memory.value_limit(received.bytes.len()));
        if values > most {
            let message = format!("the body has {values} JSON values; the limit is {most}");
            return Err(too_large(message));
        }
        let parsed = bytes + values * BYTES_PER_VALUE;
        let work = kiln::request_bytes(bytes, values) + limits::HEAD_BYTES;
        let account = memory.open_account(parsed + work).await?;
        Ok(Self { received, parsed: account.charge(parsed)?, account })
    }
}

/// A parsed body. It keeps its room while it waits for its model.
pub struct Parsed {
    value: serde_json::Value,
    pub account: Account,
    /// The room that the bytes leave goes to the copies of their strings in the messages.
    _room: (Reservation, Charge),
}

impl JsonBody {
    pub async fn parse(self) -> Result<Parsed> {
        let Self { received: Received { bytes, room, .. }, account, parsed } = self;
        blocking(move || {
            let value = serde_json::from_slice(&bytes)
                .map_err(|reason| ApiError::invalid("body", format!("not valid JSON: {reason}")))?;
            Ok(Parsed { value, account, _room: (room, parsed) })
        })
        .await
    }
}

impl Parsed {
    pub fn root(&self) -> Result<Object<'_>> {
        Object::root(&self.value)
    }

    /// Hands the request to `read`, on a thread that may block. If the client leaves meanwhile, the
    /// account says so. What is left of the deposit then goes back.
    pub async fn read<T: Send + 'static>(
        self,
        read: impl FnOnce(&Object) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        struct Waiting(Option<Account>);
        impl Drop for Waiting {
            fn drop(&mut self) {
                self.0.iter().for_each(Account::abandon);
            }
        }
        let mut waiting = Waiting(Some(self.account.clone()));
        let outcome = blocking(move || read(&self.root()?)).await;
        waiting.0.take().iter().for_each(Account::settle);
        outcome
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;
    use crate::Options;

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
    async fn an_upload_that_stalls_holds_only_what_it_has_sent() {
        let memory = least_memory();
        let start = [Ok::<_, axum::Error>(vec![b' '; LIMIT / 4])];
        let stalled = futures_util::stream::iter(start).chain(futures_util::stream::pending());
        let mut stalled = Body::from_stream(stalled).into_data_stream();
        tokio::select! {
            biased;
            _ = memory.collect(&mut stalled, Some(LIMIT)) => panic!("it cannot end"),
            next = memory.receive(body(LIMIT / 2)) => assert!(next.is_ok()),
        }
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
