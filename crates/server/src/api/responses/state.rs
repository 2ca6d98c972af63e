//! What a request takes from stored responses, and the routes that show and delete them.

use std::borrow::Cow;
use std::sync::Arc;

use axum::Json;
use axum::extract::{Path, RawQuery, State};
use axum::http::{StatusCode, header};
use axum::response::{IntoResponse, Response};
use serde_json::{Value, json};

use crate::error::{ApiError, Result, excerpt};
use crate::json::{Field, Object};
use crate::request::non_empty_list;
use crate::served::Conversations;
use crate::stored::StoredResponses;

const ADVICE: &str = "responses are kept only in memory, and the least recently used go first";

/// A conversation's items, each with its path in the request.
pub struct Items<'a> {
    all: Vec<(Cow<'a, Value>, String)>,
    /// How many came from earlier responses.
    inherited: usize,
}

impl<'a> Items<'a> {
    pub fn gather(request: &Object<'a>, store: &StoredResponses) -> Result<Self> {
        let mut all = Vec::new();
        let previous = request.field("previous_response_id").filter(|field| field.value != "");
        if let Some(field) = &previous {
            let id: &str = field.read()?;
            let turns = store.conversation(id).ok_or_else(|| {
                let reason =
                    format!("Previous response with id '{}' not found; {ADVICE}", excerpt(id));
                field.invalid(reason).with_code("previous_response_not_found")
            })?;
            let items = turns.iter().flat_map(|turn| turn.items());
            all.extend(items.map(|item| (Cow::Owned(item), field.path.clone())));
        }
        let inherited = all.len();
        let is_nothing = |input: Field| input.value.as_array().is_some_and(Vec::is_empty);
        if previous.is_some() && request.field("input").is_none_or(is_nothing) {
            return Ok(Self { all, inherited });
        }
        let input: Field = request.required("input")?;
        if input.value.is_string() {
            all.push((Cow::Owned(json!({"role": "user", "content": input.value})), input.path));
            return Ok(Self { all, inherited });
        }
        let sent = input.value.as_array().into_iter().flatten();
        for (item, value) in non_empty_list(&input)?.into_iter().zip(sent) {
            let is_reference = match item.optional::<&str>("type")? {
                Some(kind) => kind == "item_reference",
                None => item.field("role").is_none() && item.field("id").is_some(),
            };
            let value = if is_reference {
                Cow::Owned(referred(&item, store)?)
            } else {
                Cow::Borrowed(value)
            };
            all.push((value, item.path));
        }
        Ok(Self { all, inherited })
    }

    pub fn objects(&self) -> Result<Vec<Object<'_>>> {
        self.all.iter().map(|(value, path)| Field { value, path: path.clone() }.read()).collect()
    }

    /// The JSON text of the request's own.
    pub fn own(&self) -> String {
        let own: Vec<&Value> = self.all[self.inherited..].iter().map(|(item, _)| &**item).collect();
        serde_json::to_string(&own).unwrap_or_default()
    }
}

fn referred(reference: &Object, store: &StoredResponses) -> Result<Value> {
    let id: &str = reference.required("id")?;
    store.item(id).ok_or_else(|| not_found(reference.path_of("id"), "Item", id))
}

fn not_found(field: String, what: &str, id: &str) -> ApiError {
    let reason = format!("{what} with id '{}' not found; {ADVICE}", excerpt(id));
    ApiError { status: StatusCode::NOT_FOUND, ..ApiError::invalid(field, reason) }
}

pub async fn retrieve(
    shared: State<Arc<Conversations>>,
    Path(id): Path<String>,
    RawQuery(query): RawQuery,
) -> Result<Response> {
    if query.is_some_and(|query| query.split('&').any(|pair| pair == "stream=true")) {
        return Err(ApiError::invalid("stream", "a stored response cannot be streamed again"));
    }
    let turn = shared
        .responses
        .get(&id)
        .ok_or_else(|| not_found("response_id".into(), "Response", &id))?;
    Ok(([(header::CONTENT_TYPE, "application/json")], turn.response().to_owned()).into_response())
}

pub async fn delete(
    shared: State<Arc<Conversations>>,
    Path(id): Path<String>,
) -> Result<Json<Value>> {
    if !shared.responses.delete(&id) {
        return Err(not_found("response_id".into(), "Response", &id));
    }
    Ok(Json(json!({"id": id, "object": "response", "deleted": true})))
}
