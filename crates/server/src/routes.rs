//! The table of routes.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::IntoResponse;
use axum::routing::{get, post};
use kiln::Work;

use crate::access::{self, Access};
use crate::api::{
    audio, chat, completions, embeddings, infill, messages, models, ollama, responses, tokens,
};
use crate::dialect::{ANTHROPIC, OPENAI, RESPONSES};
use crate::dispatch::{answer, compute, generate};
use crate::error::{ApiError, Result, excerpt};
use crate::state::App;
use crate::{body, exchange, page};

pub fn router(app: App, access: Access) -> Router {
    let (access, metrics) = (Arc::new(access), app.metrics.clone());
    let routes = Router::new()
        .route("/v1/chat/completions", generate(OPENAI, chat::read))
        .route("/v1/completions", generate(OPENAI, completions::read))
        .route("/v1/responses", generate(RESPONSES, responses::read))
        .route("/v1/responses/input_tokens", answer(RESPONSES, responses::input_tokens))
        .route("/v1/responses/{id}", get(responses::retrieve).delete(responses::delete))
        .route("/v1/messages", generate(ANTHROPIC, messages::read))
        .route("/v1/messages/count_tokens", answer(ANTHROPIC, messages::count_tokens))
        .route("/v1/audio/transcriptions", audio::route(audio::Task::Transcribe))
        .route("/v1/audio/translations", audio::route(audio::Task::Translate))
        .route("/v1/embeddings", compute(Work::Embedding, embeddings::embed))
        .route("/rerank", compute(Work::Reranking, embeddings::rerank))
        .route("/v1/rerank", compute(Work::Reranking, embeddings::rerank))
        .route("/v2/rerank", compute(Work::Reranking, embeddings::rerank))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
        .route("/infill", generate(OPENAI, infill::read))
        .merge(ollama::routes())
        .route("/tokenize", answer(OPENAI, tokens::tokenize))
        .route("/detokenize", answer(OPENAI, tokens::detokenize))
        .route("/metrics", get(report_metrics))
        .route("/models/loaded", get(models::loaded))
        .route("/models/load", post(models::load))
        .route("/models/unload", post(models::unload))
        .merge(page::routes())
        .method_not_allowed_fallback(wrong_method)
        .fallback(no_route)
        // Routes above this line need the key.
        .layer(from_fn_with_state(access.clone(), access::require_key))
        .route("/health", get(health));
    let routes = page::add_routes(routes).with_state(app);
    let routes = match access.cors() {
        Some(cors) => routes.layer(cors),
        None => routes,
    };
    routes
        .layer(from_fn_with_state(access, access::require_site))
        .layer(from_fn_with_state(metrics, exchange::observe))
}

async fn health(app: State<App>) -> Result<axum::Json<serde_json::Value>> {
    app.models.health()?;
    let mut health = serde_json::json!({"status": "ok"});
    // It needs no key, so it gives counts and no names.
    if app.models.only().is_none() {
        let entries = app.models.entries();
        let loaded = entries.iter().filter(|entry| app.models.status(entry).model.is_some());
        health["models"] = serde_json::json!({"served": entries.len(), "loaded": loaded.count()});
    }
    Ok(axum::Json(health))
}

async fn report_metrics(app: State<App>) -> Result<impl IntoResponse> {
    let text =
        app.metrics.report(&app.models).map_err(|cause| kiln::Error::Failed(cause.to_string()))?;
    Ok(([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], text))
}

async fn no_route(request: Request) -> ApiError {
    refuse(StatusCode::NOT_FOUND, request)
}

async fn wrong_method(request: Request) -> ApiError {
    refuse(StatusCode::METHOD_NOT_ALLOWED, request)
}

fn refuse(status: StatusCode, request: Request) -> ApiError {
    let message =
        format!("there is no route {} {}", request.method(), excerpt(request.uri().path()));
    body::discard(request.into_body().into_data_stream());
    ApiError::new(status, message)
}

#[cfg(test)]
mod tests {
    use axum::body::{Body, to_bytes};
    use hyper::service::Service;
    use hyper_util::service::TowerToHyperService;
    use kiln::{Device, LoadOptions, Model};
    use kiln_models::fixtures::Fixture;

    use super::*;
    use crate::{Models, Offer, Options, Retention};

    #[tokio::test]
    async fn a_stopped_engine_ends_its_streams_and_turns_health_to_503() {
        let folder = tempfile::tempdir().unwrap();
        Fixture::named("qwen3").write(folder.path());
        let mut load = LoadOptions::default();
        load.device = Device::Reference;
        let model = Model::load(folder.path().to_str().unwrap(), &load).unwrap();
        let (name, source) = Default::default();
        let offer = Offer {
            name,
            source,
            aliases: Vec::new(),
            options: load,
            retention: Retention::Pinned,
        };
        let models = Models::new(model.host(), vec![(offer, Some(model.clone()))], None).unwrap();
        let options = Options::default();
        let access = Access::new(&options, [127, 0, 0, 1].into()).unwrap();
        let router = TowerToHyperService::new(router(App::new(models, &options), access));
        let send = async |method: &str, path: &str, body: &'static str| {
            let request = Request::builder().method(method).uri(path).header("host", "localhost");
            router.call(request.body(Body::from(body)).unwrap()).await.unwrap()
        };
        let text = async |body: Body| {
            String::from_utf8(to_bytes(body, usize::MAX).await.unwrap().into()).unwrap()
        };
        let endless =
            r#"{"prompt": "a", "n": 128, "max_tokens": 9999, "ignore_eos": true, "stream": true}"#;

        assert_eq!(send("GET", "/health", "").await.status(), StatusCode::OK);
        let stream = send("POST", "/v1/completions", endless).await;
        assert_eq!(stream.status(), StatusCode::OK);
        model.shut_down();
        assert!(text(stream.into_body()).await.contains("the engine was shut down"));
        for (method, path, body) in [("GET", "/health", ""), ("POST", "/v1/completions", endless)] {
            let response = send(method, path, body).await;
            assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
            assert!(text(response.into_body()).await.contains("the engine was shut down"));
        }
    }
}
