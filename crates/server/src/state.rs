//! What the routes share.

use std::sync::Arc;

use axum::extract::FromRef;

use crate::Options;
use crate::body::RequestMemory;
use crate::error::Result;
use crate::fetch::Fetcher;
use crate::metrics::Metrics;
use crate::models::{Models, Wanted};
use crate::served::{Conversations, Served};
use crate::wire::unix_time;

#[derive(Clone)]
pub struct App {
    pub models: Arc<Models>,
    /// In seconds since 1970.
    pub started: u64,
    pub memory: Arc<RequestMemory>,
    pub fetcher: Arc<Fetcher>,
    pub conversations: Arc<Conversations>,
    pub metrics: Arc<Metrics>,
}

impl App {
    pub fn new(models: Models, options: &Options) -> Self {
        Self {
            models: Arc::new(models),
            started: unix_time(),
            memory: Arc::new(RequestMemory::new(options)),
            fetcher: Arc::new(Fetcher::new(&options.allowed_media_hosts)),
            conversations: Arc::new(Conversations::new(options)),
            metrics: Arc::default(),
        }
    }

    /// Waits until the model that a request means is loaded.
    pub async fn serve(self, wanted: Wanted) -> Result<Served> {
        let Self { models, memory, fetcher, conversations, .. } = self;
        let entry = models.choose(wanted).await?;
        let lease = Arc::new(models.lease(&entry).await?);
        let (model, name) = (lease.model.clone(), entry.offer().name.clone());
        Ok(Served { model, name, memory, fetcher, conversations, _lease: lease })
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
