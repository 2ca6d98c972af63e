//! A refused or failed request, in each API's own shape.

use std::fmt::Display;

use axum::Json;
use axum::http::{HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

pub type Result<T, E = ApiError> = std::result::Result<T, E>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ApiError {
    pub status: StatusCode,
    pub message: String,
    /// The field at fault.
    pub param: Option<String>,
    pub code: Option<&'static str>,
}

impl ApiError {
    pub fn new(status: StatusCode, message: impl Into<String>) -> Self {
        Self { status, message: message.into(), param: None, code: None }
    }

    /// A 400 that names its field.
    pub fn invalid(field: impl Into<String>, reason: impl Display) -> Self {
        let field = field.into();
        let error = Self::new(StatusCode::BAD_REQUEST, format!("{field}: {reason}"));
        Self { param: Some(field), ..error }
    }

    pub fn with_code(self, code: &'static str) -> Self {
        Self { code: Some(code), ..self }
    }

    pub fn openai_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "server_error",
            _ => "invalid_request_error",
        };
        let Self { message, param, code, .. } = self;
        json!({"error": {"message": message, "type": kind, "param": param, "code": code}})
    }

    pub fn ollama_body(&self) -> Value {
        json!({"error": self.message})
    }

    pub fn anthropic_body(&self) -> Value {
        let kind = match self.status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::NOT_FOUND => "not_found_error",
            StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_server_error() => "api_error",
            _ => "invalid_request_error",
        };
        json!({"type": "error", "error": {"type": kind, "message": self.message}})
    }
}

impl From<kiln::Error> for ApiError {
    fn from(error: kiln::Error) -> Self {
        let with = |status| Self::new(status, error.to_string());
        match &error {
            kiln::Error::InvalidRequest { field, reason, .. } => Self::invalid(*field, reason),
            kiln::Error::PromptTooLong { .. } => {
                with(StatusCode::BAD_REQUEST).with_code("context_length_exceeded")
            }
            kiln::Error::TooLarge { .. } => too_large(error.to_string()),
            kiln::Error::Busy => with(StatusCode::TOO_MANY_REQUESTS).with_code("queue_full"),
            kiln::Error::Stopped(_) => with(StatusCode::SERVICE_UNAVAILABLE),
            _ => with(StatusCode::INTERNAL_SERVER_ERROR),
        }
    }
}

/// In OpenAI's shape. The error travels with its response, for `exchange` to log and reshape.
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(self.openai_body())).into_response();
        let advice = match self.status {
            StatusCode::TOO_MANY_REQUESTS => Some((header::RETRY_AFTER, "1")),
            StatusCode::UNAUTHORIZED => Some((header::WWW_AUTHENTICATE, "Bearer")),
            _ => None,
        };
        if let Some((name, value)) = advice {
            response.headers_mut().insert(name, HeaderValue::from_static(value));
        }
        response.extensions_mut().insert(self);
        response
    }
}

pub fn too_large(message: String) -> ApiError {
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, message).with_code("request_too_large")
}

/// The start of a value from a request, short enough to quote in a message.
pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(80)]
}
