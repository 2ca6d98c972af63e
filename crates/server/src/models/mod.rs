//! The models that a server offers, and which of them a request means.

mod choice;
mod loader;
mod offer;

pub use choice::Wanted;
pub use loader::History;
pub use offer::{Offer, Store};

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kiln::{Description, Host, LoadError, Model};
use tokio::sync::OnceCell;

use crate::blocking::blocking;
use crate::error::Result;
use crate::table::{self, ModelId, Retention, Status, Steward, Table};
use loader::{HostLoader, Source};

pub type Lease = table::Lease<HostLoader>;

pub struct Models {
    table: Arc<Table<HostLoader>>,
    /// The first is the default.
    entries: Mutex<Vec<Arc<Entry>>>,
    store: Option<Arc<dyn Store>>,
    /// Held through a download, so that they take one thread between them.
    pulling: tokio::sync::Mutex<()>,
}

pub struct Entry {
    id: ModelId,
    source: Arc<Source>,
    /// Whether it was found on disk, and so leaves the list when it is removed from there.
    pub is_found: bool,
    description: OnceCell<Description>,
}

impl Entry {
    pub fn offer(&self) -> &Offer {
        &self.source.offer
    }

    pub fn history(&self) -> History {
        self.source.history().clone()
    }
}

impl Models {
    /// Each offer comes with its model, if that is already loaded on `host`.
    pub fn new(
        host: Host,
        offers: Vec<(Offer, Option<Model>)>,
        store: Option<Arc<dyn Store>>,
    ) -> std::io::Result<Self> {
        let table = Table::new(HostLoader(host));
        let served = table.clone();
        std::thread::Builder::new()
            .name("kiln-loader".into())
            // Templates are compiled by recursion.
            .stack_size(16 << 20)
            .spawn(|| Steward::new(served).run())?;
        let mut models =
            Self { table, entries: Mutex::default(), store, pulling: Default::default() };
        let entries = offers.into_iter().map(|(offer, loaded)| models.entry(offer, loaded, false));
        models.entries = Mutex::new(entries.collect());
        Ok(models)
    }

    pub fn host(&self) -> &Host {
        &self.table.loader.0
    }

    /// Those that are known, without a look at the disk.
    pub fn entries(&self) -> Vec<Arc<Entry>> {
        self.lock().clone()
    }

    /// The model, if the server has one and can have no other.
    pub fn only(&self) -> Option<Arc<Entry>> {
        let entries = self.lock();
        (self.store.is_none() && entries.len() == 1).then(|| entries[0].clone())
    }

    /// Those that are known, and those that the store has now.
    pub async fn refreshed(&self) -> Result<Vec<Arc<Entry>>> {
        let Some(store) = self.store.clone() else { return Ok(self.entries()) };
        let known = self.entries();
        let look = move || {
            let found = store.list();
            let is_new = |name: &&String| known.iter().all(|it| it.offer().source != **name);
            let new = found.iter().filter(is_new).filter_map(|name| store.offer(name));
            Ok((new.collect::<Vec<_>>(), found))
        };
        let (new, found) = blocking(look).await?;
        let mut entries = self.lock();
        entries.retain(|entry| {
            let is_there = found.contains(&entry.offer().source);
            let status = self.status(entry);
            !entry.is_found || is_there || status.model.is_some() || status.waiting > 0
        });
        for offer in new {
            if entries.iter().all(|entry| entry.offer().name != offer.name) {
                entries.push(self.entry(offer, None, true));
            }
        }
        Ok(entries.clone())
    }

    /// What the model is, without loading it.
    pub async fn describe<'a>(&self, entry: &'a Entry) -> Result<&'a Description, LoadError> {
        let (host, source) = (self.host().clone(), entry.source.clone());
        let describe = move || Ok(host.describe(&source.offer.source, &source.offer.options));
        let failed = |error: crate::error::ApiError| Err(LoadError::Unreadable(error.message));
        entry
            .description
            .get_or_try_init(async || blocking(describe).await.unwrap_or_else(failed))
            .await
    }

    pub fn status(&self, entry: &Entry) -> Status<Model> {
        self.table.status(entry.id)
    }

    pub fn lease(&self, entry: &Entry) -> impl Future<Output = Result<Lease>> + use<> {
        self.table.clone().lease(entry.id)
    }

    pub fn retain(&self, entry: &Entry, retention: Retention) {
        self.table.retain(entry.id, retention);
    }

    /// Returns whether it was loaded.
    pub async fn stop(&self, entry: &Entry) -> bool {
        self.table.stop(entry.id).await
    }

    /// Puts the pinned models first in line, so that the others are planned beside them.
    pub fn load_pinned(&self) {
        for entry in self.entries().iter().filter(|it| it.offer().retention == Retention::Pinned) {
            tokio::spawn(self.lease(entry));
        }
    }

    /// Fails once the device or a pinned model has. Any other model is loaded afresh.
    pub fn health(&self) -> Result<()> {
        let pinned =
            self.entries().into_iter().filter(|it| it.offer().retention == Retention::Pinned);
        pinned
            .filter_map(|entry| self.status(&entry).model)
            .try_for_each(|model| model.health())?;
        Ok(self.host().health()?)
    }

    fn entry(&self, offer: Offer, loaded: Option<Model>, is_found: bool) -> Arc<Entry> {
        let (retention, source) = (offer.retention, Source::new(offer, loaded.clone()));
        let id = self.table.add(source.clone(), retention, loaded);
        Arc::new(Entry { id, source, is_found, description: OnceCell::new() })
    }

    fn lock(&self) -> MutexGuard<'_, Vec<Arc<Entry>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Models {
    fn drop(&mut self) {
        self.table.close();
    }
}
