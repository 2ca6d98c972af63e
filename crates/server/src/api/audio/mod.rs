//! `/v1/audio/transcriptions` and `/v1/audio/translations`.

mod form;
mod reply;
mod request;

use std::io::Cursor;
use std::ops::Range;
use std::sync::Arc;

use axum::Extension;
use axum::extract::{Request, State};
use axum::http::header::CONTENT_TYPE;
use axum::response::Response;
use axum::routing::{MethodRouter, post};

use crate::blocking::blocking;
use crate::body::Received;
use crate::dialect::OPENAI;
use crate::dispatch::once_loaded;
use crate::error::Result;
use crate::exchange::Exchange;
use crate::served::Served;
use crate::state::App;
use form::Form;
use reply::Reply;
use request::Asked;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Task {
    Transcribe,
    Translate,
}

/// The audio within a body, which counts against the server's memory until it is all decoded.
struct Upload {
    body: Received,
    file: Range<usize>,
}

impl AsRef<[u8]> for Upload {
    fn as_ref(&self) -> &[u8] {
        &self.body.bytes[self.file.clone()]
    }
}

pub fn route(task: Task) -> MethodRouter<App> {
    post(async move |app: State<App>, exchange: Extension<Arc<Exchange>>, request: Request| {
        answer(app.0, exchange.0, task, request).await
    })
}

async fn answer(
    app: App,
    exchange: Arc<Exchange>,
    task: Task,
    request: Request,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let mut body = app.memory.receive(body).await?;
    app.memory.keep(&mut body);
    let (served, asked, body) = blocking(move || {
        let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let form = Form::parse(content_type.unwrap_or_default(), &body.bytes)?;
        let served = app.serve(OPENAI.wants(form.text("model")?, Some(kiln::Work::Speech)));
        let mut asked = Asked::read(&form)?;
        asked.options.translate = task == Task::Translate;
        Ok((served, asked, body))
    })
    .await?;
    let stream = asked.streams.then_some(OPENAI);
    once_loaded(served, stream, |served| transcribe(served, exchange, asked, body)).await
}

async fn transcribe(
    served: Served,
    exchange: Arc<Exchange>,
    asked: Asked,
    body: Received,
) -> Result<Response> {
    let Asked { file, options, format, streams, logprobs } = asked;
    let reply = blocking(move || {
        let transcription =
            served.model.transcribe(Cursor::new(Upload { body, file }), &options)?;
        exchange.record().ending = Some("cancelled");
        Ok(Reply { served, exchange, transcription, logprobs })
    })
    .await?;
    if streams { Ok(reply.stream()) } else { reply.whole(format).await }
}
