//! `/v1/models`. One object carries OpenAI's fields and Anthropic's, because they share the path.

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use serde_json::{Value, json};

use crate::error::{ApiError, Result};
use crate::state::App;

pub async fn list(app: State<App>) -> Json<Value> {
    Json(json!({
        "object": "list",
        "data": [describe(&app)],
        "has_more": false,
        "first_id": app.name,
        "last_id": app.name,
    }))
}

pub async fn retrieve(
    app: State<App>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let name = name.map_err(|reason| ApiError::invalid("model", reason))?;
    app.check_model(Some(&name))?;
    Ok(Json(describe(&app)))
}

fn describe(app: &App) -> Value {
    let (info, defaults) = (app.model.info(), app.model.default_options().sampling);
    json!({
        "id": app.name,
        "object": "model",
        "created": app.started,
        "owned_by": "kiln",
        "max_model_len": info.context_length,
        "type": "model",
        "display_name": app.name,
        // Anthropic's value for a release date that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": info.context_length,
        "kiln": {
            "family": info.family,
            "device": info.device,
            "fallbacks": info.fallbacks,
            "chats": info.chats,
            "takes_images": info.takes_images,
            "transcribes": info.transcribes,
            "sampling": {
                "temperature": defaults.temperature,
                "top_p": defaults.top_p,
                "top_k": defaults.top_k,
                "min_p": defaults.min_p,
                "repetition_penalty": defaults.repetition_penalty,
            },
        },
    })
}
