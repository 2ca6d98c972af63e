//! One request from arrival to its last byte: its id, its log line and its part in the metrics.

use std::fmt::Write;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::body::Body;
use axum::extract::{Request, State};
use axum::http::{HeaderName, HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::Response;
use kiln::Usage;

use crate::error::{ApiError, excerpt};
use crate::metrics::Metrics;
use crate::record::Record;
use crate::wire::new_id;

pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");
const ANTHROPIC_REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

/// Handlers get it as an `Extension<Arc<Exchange>>`. It is logged when its last holder drops it,
/// which is also what happens when a client leaves. Nothing that a client wrote is kept in it.
pub struct Exchange {
    metrics: Arc<Metrics>,
    id: String,
    method: Method,
    path: String,
    arrived: Instant,
    record: Mutex<Record>,
}

impl Exchange {
    pub fn record(&self) -> MutexGuard<'_, Record> {
        self.record.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn elapsed(&self) -> Duration {
        self.arrived.elapsed()
    }

    fn line(&self, record: &Record, total: Duration) -> Result<String, std::fmt::Error> {
        let mut line = format!("{} {} {}", self.method, self.path, status_number(record));
        if let Some(ending) = record.ending {
            write!(line, " {ending}")?;
        }
        if let Some(Usage { prompt_tokens, cached_tokens, output_tokens, .. }) = record.usage {
            write!(line, " prompt_tokens={prompt_tokens} cached_tokens={cached_tokens}")?;
            // The count comes with the end of a reply, so a cancelled one has none.
            if output_tokens > 0 {
                write!(line, " output_tokens={output_tokens}")?;
            }
        }
        if let Some(cause) = &record.cache_miss {
            write!(line, " cache_miss={cause}")?;
        }
        let times = [
            ("queued", record.admitted),
            ("first_token", record.first_token),
            ("total", Some(total)),
        ];
        for (name, time) in times {
            if let Some(time) = time {
                write!(line, " {name}={:.3}s", time.as_secs_f64())?;
            }
        }
        if let Some(pace) = record.time_per_token(total) {
            write!(line, " tokens_per_second={:.1}", 1.0 / pace.as_secs_f64())?;
        }
        write!(line, " id={}", self.id)?;
        Ok(line)
    }
}

/// 499 is nginx's status for a client that left.
fn status_number(record: &Record) -> u16 {
    record.status.map_or(499, |status| status.as_u16())
}

impl Drop for Exchange {
    fn drop(&mut self) {
        let (record, total) = (self.record(), self.elapsed());
        // Probes, and the page's polling and drawing, would drown the rest.
        let is_read = self.method == Method::GET || self.method == Method::HEAD;
        let is_drawing = self.method == Method::POST && self.path.starts_with("/page/");
        if is_drawing || is_read && record.status == Some(StatusCode::OK) {
            return;
        }
        self.metrics.count(status_number(&record), &record, total);
        if let Ok(line) = self.line(&record, total) {
            tracing::info!("{line}");
        }
    }
}

/// The outermost layer. It also puts errors in Anthropic's or Ollama's shape for their clients.
pub async fn observe(
    State(metrics): State<Arc<Metrics>>,
    mut request: Request,
    next: Next,
) -> Response {
    let path = request.uri().path();
    let is_anthropic = path.starts_with("/v1/messages")
        || path.starts_with("/v1/models") && request.headers().contains_key("anthropic-version");
    let is_ollama = path.starts_with("/api/");
    let exchange = Arc::new(Exchange {
        metrics,
        id: new_id("req_"),
        method: request.method().clone(),
        path: excerpt(path).into(),
        arrived: Instant::now(),
        record: Mutex::default(),
    });
    request.extensions_mut().insert(exchange.clone());

    let mut response = next.run(request).await;
    exchange.record().status = Some(response.status());
    if let Some(error) = response.extensions_mut().remove::<ApiError>() {
        exchange.record().ending = error.code;
        if is_anthropic || is_ollama {
            let body = if is_ollama { error.ollama_body() } else { error.anthropic_body() };
            response.headers_mut().remove(header::CONTENT_LENGTH);
            *response.body_mut() = Body::from(body.to_string());
        }
    }
    if let Ok(id) = HeaderValue::from_str(&exchange.id) {
        let name = if is_anthropic { ANTHROPIC_REQUEST_ID } else { REQUEST_ID };
        response.headers_mut().insert(name, id);
    }
    response
}
