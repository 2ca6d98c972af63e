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

use crate::app::{App, blocking};
use crate::body::Received;
use crate::error::Result;
use crate::exchange::Exchange;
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

pub fn route(task: Task) -> MethodRouter<Arc<App>> {
    post(async move |app: State<Arc<App>>, exchange: Extension<Arc<Exchange>>, request: Request| {
        answer(app.0, exchange.0, task, request).await
    })
}

async fn answer(
    app: Arc<App>,
    exchange: Arc<Exchange>,
    task: Task,
    request: Request,
) -> Result<Response> {
    let (head, body) = request.into_parts();
    let mut body = app.memory.receive(body).await?;
    app.memory.keep(&mut body);
    let (reply, asked) = blocking(move || {
        let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
        let form = Form::parse(content_type.unwrap_or_default(), &body.bytes)?;
        app.check_model(form.text("model")?)?;
        let mut asked = Asked::read(&form)?;
        asked.options.translate = task == Task::Translate;
        let audio = Cursor::new(Upload { body, file: asked.file.clone() });
        let transcription = app.model.transcribe(audio, &asked.options)?;
        exchange.record().ending = Some("cancelled");
        Ok((Reply { app, exchange, transcription, logprobs: asked.logprobs }, asked))
    })
    .await?;
    if asked.streams { Ok(reply.stream()) } else { reply.whole(asked.format).await }
}
