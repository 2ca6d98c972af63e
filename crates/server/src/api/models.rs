//! `/v1/models`, and the routes behind `kiln ps`, `kiln stop` and the page's picker.

use std::time::Instant;

use axum::Json;
use axum::extract::rejection::PathRejection;
use axum::extract::{Path, State};
use kiln::{LoadError, Work};
use serde_json::{Value, json};

use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::models::Entry;
use crate::state::App;
use crate::table::Retention;

pub async fn list(app: State<App>) -> Result<Json<Value>> {
    let mut listed = Vec::new();
    for entry in app.models.refreshed().await? {
        match abilities(&app, &entry).await {
            // Hugging Face's cache also holds the models of other programs.
            Err(_) if entry.is_found => {}
            abilities => listed.push((entry.is_found, describe(&app, &entry, abilities))),
        }
    }
    // Clients take the first for the default.
    listed.sort_by_key(|(is_found, model)| *is_found && model["kiln"]["chats"] != true);
    let data: Vec<_> = listed.into_iter().map(|(_, model)| model).collect();
    Ok(Json(json!({
        "object": "list",
        "data": data,
        "has_more": false,
        "first_id": data.first().map(|model| &model["id"]),
        "last_id": data.last().map(|model| &model["id"]),
    })))
}

/// Every model that Kiln supports, with whether it fits beside those that are loaded.
pub async fn for_picker(app: State<App>) -> Result<Json<Vec<Value>>> {
    let host = app.models.host();
    let mut listed = Vec::new();
    for entry in app.models.refreshed().await? {
        let mut model = describe(&app, &entry, abilities(&app, &entry).await);
        let (fit, bytes) = match app.models.status(&entry).model {
            Some(loaded) => ("loaded", Some(loaded.memory_plan().model_bytes)),
            None => match app.models.describe(&entry).await.map(|it| &it.memory) {
                Ok(Ok(plan)) if host.planned_bytes() + plan.model_bytes <= host.ceiling() => {
                    ("fits", Some(plan.model_bytes))
                }
                Ok(Ok(plan)) => ("needs_room", Some(plan.model_bytes)),
                Ok(Err(LoadError::DoesNotFit { needed, .. })) => ("too_large", Some(*needed)),
                _ if entry.is_found => continue,
                _ => ("broken", None),
            },
        };
        (model["fit"], model["memory_bytes"]) = (fit.into(), bytes.into());
        listed.push(model);
    }
    Ok(Json(listed))
}

pub async fn retrieve(
    app: State<App>,
    name: Result<Path<String>, PathRejection>,
) -> Result<Json<Value>> {
    let name = name.map_err(|reason| ApiError::invalid("model", reason))?;
    let entry = app.models.named(&name).await?;
    Ok(Json(describe(&app, &entry, abilities(&app, &entry).await)))
}

pub async fn loaded(app: State<App>) -> Json<Value> {
    let now = Instant::now();
    let line = |entry: &Entry| {
        let status = app.models.status(entry);
        let model = status.model?;
        Some(json!({
            "id": entry.offer().name,
            "device": model.info().device,
            "memory_bytes": model.memory_plan().model_bytes,
            "context_length": model.info().context_length,
            "requests": status.leases,
            "pinned": entry.offer().retention == Retention::Pinned,
            "expires_in_seconds": status.expires.map(|at| at.saturating_duration_since(now).as_secs()),
        }))
    };
    let wanted = |entry: &Entry| {
        let status = app.models.status(entry);
        let (stage, done, total) = match entry.history().loading {
            Some(loading) => (loading.stage, loading.done, loading.total),
            None if status.waiting > 0 && status.model.is_none() => ("waiting", 0, 0),
            None => return None,
        };
        Some(json!({"id": entry.offer().name, "stage": stage, "done": done, "total": total}))
    };
    let entries = app.models.entries();
    Json(json!({
        "models": entries.iter().filter_map(|entry| line(entry)).collect::<Vec<_>>(),
        "loading": entries.iter().filter_map(|entry| wanted(entry)).collect::<Vec<_>>(),
        "memory_ceiling_bytes": app.models.host().ceiling(),
        "started": app.started,
    }))
}

/// Answers once the model is loaded.
pub async fn load(app: State<App>, body: JsonBody) -> Result<Json<Value>> {
    let name: String = body.parse().await?.root()?.required("model")?;
    let entry = app.models.named(&name).await?;
    app.models.lease(&entry).await?;
    Ok(Json(json!({"id": entry.offer().name})))
}

/// Answers once the model's running requests have finished and its memory is free.
pub async fn unload(app: State<App>, body: JsonBody) -> Result<Json<Value>> {
    let name: String = body.parse().await?.root()?.required("model")?;
    let entry = app.models.named(&name).await?;
    Ok(Json(json!({"id": entry.offer().name, "was_loaded": app.models.stop(&entry).await})))
}

/// One object carries OpenAI's fields and Anthropic's, because they share the path.
fn describe(app: &App, entry: &Entry, abilities: Result<(usize, Value), LoadError>) -> Value {
    let (context, mut own) = match abilities {
        Ok((context, abilities)) => (Some(context), abilities),
        Err(cause) => (None, json!({"error": cause.to_string()})),
    };
    own["loaded"] = app.models.status(entry).model.is_some().into();
    own["aliases"] = json!(entry.offer().aliases);
    json!({
        "id": entry.offer().name,
        "object": "model",
        "created": app.started,
        "owned_by": "kiln",
        "max_model_len": context,
        "type": "model",
        "display_name": entry.offer().name,
        // Anthropic's value for a release date that is not known.
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
        "max_input_tokens": context,
        "kiln": own,
    })
}

/// The context and Kiln's own fields: of the loaded model, or else of its plan.
async fn abilities(app: &App, entry: &Entry) -> Result<(usize, Value), LoadError> {
    let (context, defaults, mut own) = if let Some(model) = app.models.status(entry).model {
        let info = model.info();
        let own = json!({
            "family": info.family,
            "device": info.device,
            "fallbacks": info.fallbacks,
            "chats": info.chats,
            "takes_images": info.takes_images,
            "transcribes": info.transcribes,
            "embeds": info.work == Work::Embedding,
            "reranks": info.work == Work::Reranking,
        });
        (info.context_length, model.default_options().sampling, own)
    } else {
        let description = app.models.describe(entry).await?;
        let (model, plan) = (&description.model, description.memory.clone()?);
        let own = json!({
            "family": model.family,
            "device": app.models.host().device(),
            "fallbacks": [],
            "chats": model.work == Work::Text,
            "takes_images": model.takes_images,
            "transcribes": model.work == Work::Speech,
            "embeds": model.work == Work::Embedding,
            "reranks": model.work == Work::Reranking,
        });
        (plan.context_length, model.sampling.clone(), own)
    };
    own["sampling"] = json!({
        "temperature": defaults.temperature,
        "top_p": defaults.top_p,
        "top_k": defaults.top_k,
        "min_p": defaults.min_p,
        "repetition_penalty": defaults.repetition_penalty,
    });
    Ok((context, own))
}
