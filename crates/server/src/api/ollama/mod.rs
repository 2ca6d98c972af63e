//! Ollama's routes. Their streams are lines of JSON, and each of those lines must be a whole chunk.

mod embed;
mod models;
mod reply;
mod request;

use std::sync::Arc;
use std::time::Duration;

use axum::extract::State;
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use axum::{Extension, Json, Router};
use futures_util::FutureExt;
use jiff::SignedDuration;
use kiln::Work;
use reply::Shape;
use serde_json::json;

use crate::body::JsonBody;
use crate::dialect::{Dialect, OPENAI};
use crate::dispatch::{Pending, computed, kept_alive, once_loaded};
use crate::error::{ApiError, Result};
use crate::exchange::Exchange;
use crate::job::{self, ReadJob};
use crate::json::{Field, Object};
use crate::served::Served;
use crate::sse::Frames;
use crate::state::App;
use crate::table::Retention;

/// Clients compare it with the versions of Ollama that brought the features they use.
const VERSION: &str = "0.12.0";

const CHAT: Dialect = Dialect {
    takes_any_name: false,
    fail: |error, stream| stream.line(&error.ollama_body()),
    keep_alive: |stream| stream.line(&Shape::Chat.chunk("", "")),
};
const GENERATE: Dialect =
    Dialect { keep_alive: |stream| stream.line(&Shape::Generate.chunk("", "")), ..CHAT };
const PULL: Dialect =
    Dialect { keep_alive: |stream| stream.line(&json!({"status": "pulling"})), ..CHAT };

pub fn routes() -> Router<App> {
    Router::new()
        .route("/api/version", get(async || Json(json!({"version": VERSION}))))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::running))
        .route("/api/show", post(models::show))
        .route("/api/pull", post(pull))
        .route("/api/embed", embed(embed::many))
        .route("/api/embeddings", embed(embed::one))
        .route("/api/chat", generate(Shape::Chat, CHAT, request::chat))
        .route("/api/generate", generate(Shape::Generate, GENERATE, request::generate))
}

fn generate(shape: Shape, dialect: Dialect, read: ReadJob) -> MethodRouter<App> {
    post(async move |app: State<App>, exchange: Extension<Arc<Exchange>>, body: JsonBody| {
        let body = body.parse().await?;
        let request = body.root()?;
        let streams = request.optional("stream")?.unwrap_or(true);
        let entry = app
            .models
            .choose(dialect.wants(models::name(&app, &request)?.as_deref(), Some(Work::Text)))
            .await?;
        let name = entry.offer().name.clone();
        let retention = request.field("keep_alive").map(|it| retention(&it)).transpose()?;
        if request.field("think").is_some_and(|think| *think.value != false)
            && app.models.describe(&entry).await.is_ok_and(|it| !it.model.thinks)
        {
            return Err(ApiError::invalid(
                "think",
                format!("\"{name}\" does not support thinking"),
            ));
        }
        // A request with nothing to answer only loads its model, or unloads it.
        let is_empty = request::is_empty(&request, shape)?;
        let done = |reason| Json(shape.only_done(&name, reason)).into_response();
        if is_empty && retention == Some(Retention::For(Duration::ZERO)) {
            if entry.offer().retention != Retention::Pinned {
                app.models.stop(&entry).await;
            }
            return Ok(done("unload"));
        }
        let (models, serving) = (app.models.clone(), app.0.serve(OPENAI.wants(Some(&name), None)));
        let served = async move {
            let served = serving.await?;
            // Only now, so that a time of 0 cannot unload it before this request has it.
            models.retain(&entry, retention.unwrap_or(entry.offer().retention));
            Ok(served)
        };
        if is_empty {
            return served.await.map(|_| done("load"));
        }
        let respond = move |served| job::respond(served, body, read, exchange.0);
        let response = once_loaded(served, streams.then_some(dialect), respond).await?;
        Ok(if streams { as_lines(response) } else { response })
    })
}

fn embed(read: fn(&Served, &Object) -> Result<Pending>) -> MethodRouter<App> {
    post(async move |app: State<App>, exchange: Extension<Arc<Exchange>>, body: JsonBody| {
        let body = body.parse().await?;
        let name = models::name(&app, &body.root()?)?;
        let retention = body.root()?.field("keep_alive").map(|it| retention(&it)).transpose()?;
        let entry = app.models.choose(OPENAI.wants(name.as_deref(), Some(Work::Embedding))).await?;
        let served = app.0.clone().serve(OPENAI.wants(Some(&entry.offer().name), None)).await?;
        app.models.retain(&entry, retention.unwrap_or(entry.offer().retention));
        computed(served, body, read, &exchange).await
    })
}

/// A model that the server has needs no download, and any other needs `--allow-pull`.
async fn pull(app: State<App>, body: JsonBody) -> Result<Response> {
    let body = body.parse().await?;
    let name =
        models::name(&app, &body.root()?)?.ok_or(ApiError::invalid("model", "is required"))?;
    let streams = body.root()?.optional("stream")?.unwrap_or(true);
    let pulled = async move {
        app.models.choose(PULL.wants(Some(&name), None)).await.map_err(|mut error| {
            if error.code == Some("model_not_found") {
                error.message += ". A server with --allow-pull downloads hub names, as owner/name";
            }
            error
        })?;
        let mut last = Frames::default();
        last.line(&json!({"status": "success"}));
        Ok(([(header::CONTENT_TYPE, "application/json")], axum::body::Bytes::from(last))
            .into_response())
    };
    if streams { Ok(as_lines(kept_alive(pulled.boxed(), PULL))) } else { pulled.await }
}

fn as_lines(mut response: Response) -> Response {
    let kind = HeaderValue::from_static("application/x-ndjson");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response
}

/// Seconds, or a duration such as `5m`. A negative one is for ever.
fn retention(field: &Field) -> Result<Retention> {
    let seconds = match field.value.as_str() {
        Some(text) => {
            text.parse().ok().or(text.parse().ok().map(|it: SignedDuration| it.as_secs_f64()))
        }
        None => field.value.as_f64(),
    };
    let seconds = seconds.ok_or_else(|| field.expected("seconds, or a duration such as 5m"))?;
    Ok(Duration::try_from_secs_f64(seconds).map_or(Retention::UntilNeeded, Retention::For))
}
