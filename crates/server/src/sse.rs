//! Server-sent events.

use std::convert::Infallible;
use std::time::Duration;

use axum::body::{Body, Bytes};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde::Serialize;
use serde_json::Value;

/// The longest silence in a stream.
pub const KEEP_ALIVE: Duration = Duration::from_secs(1);

/// Events that are ready to send.
#[derive(Default)]
pub struct Frames(Vec<u8>);

impl Frames {
    pub fn data(&mut self, data: &impl Serialize) {
        self.0.extend_from_slice(b"data: ");
        serde_json::to_writer(&mut self.0, data).expect("wire types have only string keys");
        self.0.extend_from_slice(b"\n\n");
    }

    /// One line of a stream of JSON lines, which Ollama has in the place of events.
    pub fn line(&mut self, data: &Value) {
        self.0.extend_from_slice(format!("{data}\n").as_bytes());
    }

    /// An event that is named after its data's `type`.
    pub fn typed(&mut self, data: &Value) {
        let name = data["type"].as_str().unwrap_or_default();
        self.0.extend_from_slice(format!("event: {name}\n").as_bytes());
        self.data(data);
    }

    pub fn keep_alive(&mut self) {
        self.0.extend_from_slice(b": keep-alive\n\n");
    }

    /// How OpenAI's completion streams end.
    pub fn done(&mut self) {
        self.0.extend_from_slice(b"data: [DONE]\n\n");
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl From<Frames> for Bytes {
    fn from(frames: Frames) -> Self {
        frames.0.into()
    }
}

/// The stream is dropped if the client leaves.
pub fn response(stream: impl Stream<Item = Frames> + Send + 'static) -> Response {
    with_body(Body::from_stream(stream.map(|frames| Ok::<_, Infallible>(Bytes::from(frames)))))
}

pub fn with_body(body: Body) -> Response {
    let headers = [
        (header::CONTENT_TYPE, "text/event-stream; charset=utf-8"),
        (header::CACHE_CONTROL, "no-cache"),
        // Or nginx would hold the events back.
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    (headers, body).into_response()
}
