//! What the routes share.

use std::sync::Arc;

use axum::extract::FromRef;
use axum::http::StatusCode;
use kiln::Model;

use crate::Options;
use crate::body::RequestMemory;
use crate::dialect::Dialect;
use crate::error::{ApiError, Result, excerpt};
use crate::fetch::Fetcher;
use crate::metrics::Metrics;
use crate::served::{Conversations, Served};
use crate::wire::unix_time;

#[derive(Clone)]
pub struct App {
    pub model: Model,
    pub name: String,
    /// In seconds since 1970.
    pub started: u64,
    pub memory: Arc<RequestMemory>,
    pub fetcher: Arc<Fetcher>,
    pub conversations: Arc<Conversations>,
    pub metrics: Arc<Metrics>,
}

impl App {
    pub fn new(model: Model, options: &Options) -> Self {
        Self {
            name: options.served_model_name.clone().unwrap_or_else(|| model.info().name.clone()),
            model,
            started: unix_time(),
            memory: Arc::new(RequestMemory::new(options)),
            fetcher: Arc::new(Fetcher::new(&options.allowed_media_hosts)),
            conversations: Arc::new(Conversations::new(options)),
            metrics: Arc::default(),
        }
    }

    /// The model that a request names.
    pub fn serve(
        &self,
        name: Option<&str>,
        dialect: Dialect,
    ) -> Result<impl Future<Output = Result<Served>> + use<>> {
        self.check_model(name.filter(|_| !dialect.takes_any_name))?;
        let Self { model, name, memory, fetcher, conversations, .. } = self.clone();
        Ok(async { Ok(Served { model, name, memory, fetcher, conversations }) })
    }

    /// Checks the `model` of a request to one of OpenAI's routes.
    pub fn check_model(&self, name: Option<&str>) -> Result<()> {
        let Some(name) = name.filter(|name| !name.is_empty() && *name != self.name) else {
            return Ok(());
        };
        let reason =
            format!("'{}' is not served here; the model is '{}'", excerpt(name), self.name);
        let error = ApiError::invalid("model", reason).with_code("model_not_found");
        Err(ApiError { status: StatusCode::NOT_FOUND, ..error })
    }
}

impl FromRef<App> for Arc<RequestMemory> {
    fn from_ref(app: &App) -> Self {
        app.memory.clone()
    }
}

impl FromRef<App> for Arc<Conversations> {
    fn from_ref(app: &App) -> Self {
        app.conversations.clone()
    }
}
