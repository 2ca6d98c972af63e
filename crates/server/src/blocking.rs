//! Keeps slow work off the threads that move bytes.

use axum::http::StatusCode;

use crate::error::{ApiError, Result};

/// Runs work that would hold up other connections. A panic in it fails its request alone.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| {
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "this request hit an internal error"))
    })
}
