//! The chat page: its files, and the routes that only it calls. Those are no public API.

mod files;
mod highlight;
mod markdown;
mod maths;
mod tree;

pub use files::add_routes;

use std::sync::Arc;

use axum::extract::State;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};

use crate::api::models;
use crate::body::JsonBody;
use crate::error::Result;
use crate::memory::Kept;
use crate::state::App;
use highlight::Highlighter;

/// A parsed node and its copy in the tree, for a text with a node every few bytes.
const TREE_BYTES_PER_BYTE: usize = 256;

/// The routes that need the key.
pub fn routes() -> Router<App> {
    let highlighter = Arc::new(Highlighter::default());
    let highlight = async move |app: State<App>, body: JsonBody| {
        let body = body.parse().await?;
        let kept = Kept::new(&body.account, false)?;
        let mut grammars = highlighter.borrow(&app.memory).await?;
        let spans = body.read(move |request| {
            let spans = grammars.spans(request.required("language")?, request.required("code")?);
            Ok(Json(spans).into_response())
        });
        kept.until_sent(spans.await?).await
    };
    Router::new()
        .route("/page/markdown", post(render))
        .route("/page/highlight", post(highlight))
        .route("/page/models", get(models::for_picker))
}

async fn render(body: JsonBody) -> Result<Response> {
    let body = body.parse().await?;
    let (kept, account) = (Kept::new(&body.account, false)?, body.account.clone());
    let tree = body.read(move |request| {
        let text: &str = request.required("text")?;
        let _tree = account.charge(text.len() * TREE_BYTES_PER_BYTE)?;
        Ok(Json(markdown::render(text)).into_response())
    });
    kept.until_sent(tree.await?).await
}
