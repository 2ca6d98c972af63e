//! How the APIs differ before a request has reached its model.

use kiln::Work;
use serde_json::json;

use crate::error::ApiError;
use crate::models::Wanted;
use crate::sse::Frames;

#[derive(Clone, Copy)]
pub struct Dialect {
    /// Whether an unknown model name means the default, because clients hard-code their own.
    pub takes_any_name: bool,
    /// Ends a stream that has been answered with 200, but whose reply has not begun.
    pub fail: fn(&ApiError, &mut Frames),
    pub keep_alive: fn(&mut Frames),
}

impl Dialect {
    pub fn wants(self, name: Option<&str>, work: Option<Work>) -> Wanted {
        Wanted { name: name.map(String::from), work, takes_any_name: self.takes_any_name }
    }
}

pub const OPENAI: Dialect = Dialect {
    takes_any_name: false,
    keep_alive: Frames::keep_alive,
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

pub const ANTHROPIC: Dialect = Dialect {
    takes_any_name: true,
    fail: |error, stream| stream.typed(&error.anthropic_body()),
    ..OPENAI
};
