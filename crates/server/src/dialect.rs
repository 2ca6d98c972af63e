//! How the APIs differ before a request has reached its model.

use serde_json::json;

use crate::error::ApiError;
use crate::sse::Frames;

#[derive(Clone, Copy)]
pub struct Dialect {
    /// Whether an unknown model name means the default, because clients hard-code their own.
    pub takes_any_name: bool,
    /// Ends a stream that has been answered with 200, but whose reply has not begun.
    pub fail: fn(&ApiError, &mut Frames),
}

pub const OPENAI: Dialect = Dialect {
    takes_any_name: false,
    fail: |error, stream| {
        stream.data(&error.openai_body());
        stream.done();
    },
};

pub const RESPONSES: Dialect = Dialect {
    fail: |error, stream| {
        let ApiError { message, param, code, .. } = error;
        // The SDKs raise on the nested object, and the specification has the flat fields.
        stream.typed(&json!({
            "type": "error",
            "sequence_number": 0,
            "code": code,
            "message": message,
            "param": param,
            "error": error.openai_body()["error"],
        }));
    },
    ..OPENAI
};

pub const ANTHROPIC: Dialect =
    Dialect { takes_any_name: true, fail: |error, stream| stream.typed(&error.anthropic_body()) };
