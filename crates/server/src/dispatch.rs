//! Finds the model that a request names, waits for it, and hands both to a handler.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, post};
use futures_util::future::BoxFuture;
use futures_util::{FutureExt, StreamExt, stream};
use kiln::Work;
use tokio::time::timeout;

use crate::body::{JsonBody, Parsed};
use crate::dialect::{Dialect, OPENAI};
use crate::error::Result;
use crate::exchange::Exchange;
use crate::job::{self, ReadJob};
use crate::json::Object;
use crate::memory::Kept;
use crate::served::Served;
use crate::sse::{self, Frames};
use crate::state::App;

/// How long a stream waits for its model before it is answered with 200. Until then a failure
/// still gets its own status.
const UNANSWERED: Duration = Duration::from_secs(2);

/// The tokens that a request has the model read, and its answer.
pub type Pending = (usize, BoxFuture<'static, Result<Response>>);

/// A route that generates.
pub fn generate(dialect: Dialect, read: ReadJob) -> MethodRouter<App> {
    post(async move |app: State<App>, exchange: Extension<Arc<Exchange>>, body: JsonBody| {
        let body = body.parse().await?;
        let streams: bool = body.root()?.or_default("stream")?;
        let served = app.0.serve(dialect.wants(body.root()?.optional("model")?, Some(Work::Text)));
        let respond = move |served| job::respond(served, body, read, exchange.0);
        once_loaded(served, streams.then_some(dialect), respond).await
    })
}

/// A route that has its whole answer at once. The handler may block.
pub fn answer<T: IntoResponse + Send + 'static>(
    dialect: Dialect,
    handler: fn(&Served, &Object) -> Result<T>,
) -> MethodRouter<App> {
    post(async move |app: State<App>, body: JsonBody| {
        let body = body.parse().await?;
        let wanted = dialect.wants(body.root()?.optional("model")?, None);
        let mut served = app.0.serve(wanted).await?;
        served.model = served.model.charged_to(body.account.clone());
        let kept = Kept::new(&body.account, false)?;
        kept.until_sent(body.read(move |it| Ok(handler(&served, it)?.into_response())).await?).await
    })
}

/// A route that reads its request, which may block, and then waits for the model's work.
pub fn compute(work: Work, read: fn(&Served, &Object) -> Result<Pending>) -> MethodRouter<App> {
    post(async move |app: State<App>, exchange: Extension<Arc<Exchange>>, body: JsonBody| {
        let body = body.parse().await?;
        let wanted = OPENAI.wants(body.root()?.optional("model")?, Some(work));
        computed(app.0.serve(wanted).await?, body, read, &exchange).await
    })
}

pub async fn computed(
    mut served: Served,
    body: Parsed,
    read: fn(&Served, &Object) -> Result<Pending>,
    exchange: &Exchange,
) -> Result<Response> {
    served.model = served.model.charged_to(body.account.clone());
    let kept = Kept::new(&body.account, false)?;
    let (tokens, answer) = body.read(move |request| read(&served, request)).await?;
    exchange.record().usage.get_or_insert_default().prompt_tokens = tokens;
    kept.until_sent(answer.await?).await
}

/// Responds when the model is there. A `stream` is kept alive through a long wait.
pub async fn once_loaded<F: Future<Output = Result<Response>> + Send>(
    served: impl Future<Output = Result<Served>> + Send + 'static,
    stream: Option<Dialect>,
    respond: impl FnOnce(Served) -> F + Send + 'static,
) -> Result<Response> {
    let Some(dialect) = stream else { return respond(served.await?).await };
    let mut served = Box::pin(served);
    match timeout(UNANSWERED, &mut served).await {
        Ok(served) => respond(served?).await,
        Err(_) => Ok(kept_alive(async { respond(served.await?).await }.boxed(), dialect)),
    }
}

/// Keep-alives, and then the stream that `response` gives.
pub fn kept_alive(response: BoxFuture<'static, Result<Response>>, dialect: Dialect) -> Response {
    let part = |write: &dyn Fn(&mut Frames)| {
        let mut frames = Frames::default();
        write(&mut frames);
        Body::from(Bytes::from(frames))
    };
    let later = stream::unfold(Some(response), move |response| async move {
        let mut response = response?;
        Some(match timeout(sse::KEEP_ALIVE, &mut response).await {
            Err(_silence) => (part(&dialect.keep_alive), Some(response)),
            Ok(Ok(response)) => (response.into_body(), None),
            Ok(Err(error)) => (part(&|frames| (dialect.fail)(&error, frames)), None),
        })
    });
    let parts = stream::iter([part(&dialect.keep_alive)]).chain(later);
    sse::with_body(Body::from_stream(parts.flat_map(Body::into_data_stream)))
}
