//! Lists and describes models in Ollama's terms, without loading any.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::time::Instant;

use axum::Json;
use axum::extract::State;
use jiff::Timestamp;
use kiln::{Summary, Work};
use serde_json::{Value, json};

use crate::body::JsonBody;
use crate::error::{ApiError, Result};
use crate::json::Object;
use crate::models::Entry;
use crate::state::App;

const NEVER: &str = "2999-01-01T00:00:00Z";

/// The model that a request names. Ollama's names ignore case, and imply `:latest`.
pub fn name(app: &App, request: &Object) -> Result<Option<String>> {
    let mut given = ["model", "name"].iter().filter_map(|key| request.field(key));
    let Some(field) = given.find(|field| field.value != "") else { return Ok(None) };
    let sent: &str = field.read()?;
    let bare = sent.strip_suffix(":latest").unwrap_or(sent);
    let entries = app.models.entries();
    let names = entries.iter().flat_map(|it| it.offer().aliases.iter().chain([&it.offer().name]));
    let mut known =
        names.filter(|it| it.eq_ignore_ascii_case(sent) || it.eq_ignore_ascii_case(bare));
    Ok(Some(known.next().map_or(bare, String::as_str).into()))
}

pub async fn tags(app: State<App>) -> Result<Json<Value>> {
    let mut models = Vec::new();
    for entry in app.models.refreshed().await? {
        if let Ok(described) = app.models.describe(&entry).await
            && matches!(described.model.work, Work::Text | Work::Embedding)
        {
            models.push(listed(&app, &entry, &described.model));
        }
    }
    Ok(Json(json!({"models": models})))
}

pub async fn running(app: State<App>) -> Json<Value> {
    let mut models = Vec::new();
    for entry in app.models.entries() {
        let status = app.models.status(&entry);
        let Some(model) = status.model else { continue };
        let Ok(described) = app.models.describe(&entry).await else { continue };
        let left = status.expires.map(|at| at.saturating_duration_since(Instant::now()));
        let expires = left.and_then(|left| Timestamp::now().checked_add(left).ok());
        let bytes = model.memory_plan().model_bytes;
        let is_on_host = ["cpu", "reference"].iter().any(|it| model.info().device.starts_with(it));
        let mut line = listed(&app, &entry, &described.model);
        line["size"] = bytes.into();
        line["size_vram"] = if is_on_host { 0 } else { bytes }.into();
        line["expires_at"] = expires.map_or(NEVER.into(), |at| at.to_string()).into();
        line["context_length"] = model.info().context_length.into();
        models.push(line);
    }
    Json(json!({"models": models}))
}

pub async fn show(app: State<App>, body: JsonBody) -> Result<Json<Value>> {
    let name = name(&app, &body.parse().await?.root()?)?;
    let entry = app.models.named(&name.ok_or(ApiError::invalid("model", "is required"))?).await?;
    let described =
        app.models.describe(&entry).await.map_err(|it| ApiError::invalid("model", it))?;
    let model = &described.model;
    let context = match (app.models.status(&entry).model, &described.memory) {
        (Some(loaded), _) => loaded.info().context_length,
        (None, Ok(plan)) => plan.context_length,
        (None, Err(_)) => model.context_length,
    };
    let mut shown = listed(&app, &entry, model);
    shown["model_info"] = json!({
        "general.architecture": model.family,
        "general.parameter_count": model.parameters,
        format!("{}.context_length", model.family): context,
    });
    shown["parameters"] = format!("num_ctx {context}").into();
    // Editors look for `.Suffix` here before they send one.
    shown["template"] =
        if model.infills { "{{ .Prompt }}{{ .Suffix }}" } else { "{{ .Prompt }}" }.into();
    Ok(Json(shown))
}

fn listed(app: &App, entry: &Entry, model: &Summary) -> Value {
    let (name, chats) = (&entry.offer().name, model.work == Work::Text);
    let abilities = [
        ("completion", chats),
        ("tools", chats),
        ("embedding", model.work == Work::Embedding),
        ("vision", model.takes_images),
        ("thinking", model.thinks),
        ("insert", model.infills),
    ];
    let size = match model.parameters as f64 {
        count if count >= 1e9 => format!("{:.1}B", count / 1e9),
        count => format!("{:.0}M", count / 1e6),
    };
    // Clients only tell models apart by it, so it need not be a hash of the weights.
    let mut digest = DefaultHasher::new();
    (name, &entry.offer().source, model.weight_bytes).hash(&mut digest);
    json!({
        "name": name,
        "model": name,
        "modified_at": Timestamp::from_second(app.started as i64).unwrap_or_default().to_string(),
        "size": model.weight_bytes,
        "digest": format!("{:016x}", digest.finish()).repeat(4),
        "capabilities": abilities.iter().filter(|it| it.1).map(|it| it.0).collect::<Vec<_>>(),
        "details": {
            "format": model.format,
            "family": model.family,
            "families": [model.family],
            "parameter_size": size,
            "quantization_level": format!("{}{}", if model.bits < 16 { 'Q' } else { 'F' }, model.bits),
            "parent_model": "",
        },
    })
}
