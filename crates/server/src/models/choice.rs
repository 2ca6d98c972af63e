//! From the `model` of a request to an entry. A request's text is never opened as a path.

use std::path::Path;
use std::sync::Arc;

use axum::http::StatusCode;
use kiln::{LoadError, Work};

use super::loader::cannot_load;
use super::{Entry, Models, Store};
use crate::blocking::blocking;
use crate::error::{ApiError, Result, excerpt};

/// OpenAI's speech models, each with any suffix.
const SPEECH_NAMES: [&str; 3] = ["whisper-1", "gpt-4o-transcribe", "gpt-4o-mini-transcribe"];

/// The most names that a refusal lists.
const LISTED_NAMES: usize = 8;

pub struct Wanted {
    pub name: Option<String>,
    /// What the route does. With none, any model can answer.
    pub work: Option<Work>,
    /// Whether an unknown name means the default.
    pub takes_any_name: bool,
}

impl Models {
    pub async fn choose(
        &self,
        Wanted { name, work, takes_any_name }: Wanted,
    ) -> Result<Arc<Entry>> {
        let Some(name) = name.filter(|name| !name.is_empty()) else {
            return self.default_for(work.unwrap_or(Work::Text), takes_any_name).await;
        };
        let unknown = match self.named(&name).await {
            Ok(entry) => return self.check_work(entry, work).await,
            Err(unknown) => unknown,
        };
        if work == Some(Work::Speech) && SPEECH_NAMES.iter().any(|own| name.starts_with(own)) {
            return self.default_for(Work::Speech, false).await;
        }
        match self.store.clone().filter(|store| store.allows_pull() && is_hub_name(&name)) {
            Some(store) => self.check_work(self.pull(store, name).await?, work).await,
            None if takes_any_name => self.default_for(work.unwrap_or(Work::Text), true).await,
            None => Err(unknown),
        }
    }

    /// By its name or an alias or, among several, by an unambiguous last part of its name.
    pub async fn named(&self, name: &str) -> Result<Arc<Entry>> {
        let is_named = |entry: &&Arc<Entry>| {
            entry.offer().name == name || entry.offer().aliases.iter().any(|alias| alias == name)
        };
        if let Some(entry) = self.entries().iter().find(is_named) {
            return Ok(entry.clone());
        }
        let entries = self.refreshed().await?;
        let is_short_for = |entry: &&Arc<Entry>| {
            let own = entry.offer().name.trim_end_matches('/');
            [Some(own), own.rsplit('/').next()]
                .iter()
                .flatten()
                .any(|it| it.eq_ignore_ascii_case(name))
        };
        let mut short = entries.iter().filter(is_short_for).filter(|_| self.only().is_none());
        let unambiguous = short.next().filter(|_| short.next().is_none());
        let entry = entries.iter().find(is_named).or(unambiguous);
        entry
            .cloned()
            .ok_or_else(|| not_found(&format!("'{}' is not served here", excerpt(name)), &entries))
    }

    /// The first that does that work. With `avoids_swap`, one in use comes before unloading it.
    async fn default_for(&self, work: Work, avoids_swap: bool) -> Result<Arc<Entry>> {
        if let Some(only) = self.only() {
            return Ok(only);
        }
        let entries = self.refreshed().await?;
        let able = self.able_to(work, &entries).await;
        let Some(default) = able.first().cloned() else {
            return Err(not_found(&format!("no model here can {}", verb(work)), &entries));
        };
        let in_use = able.iter().map(|entry| (entry, self.status(entry)));
        let in_use = in_use.filter(|(_, status)| status.model.is_some() || status.waiting > 0);
        let stand_in =
            in_use.max_by_key(|(entry, status)| (entry.id == default.id, status.last_used));
        // Among models that were merely found, the first is no more wanted than any other.
        match stand_in.filter(|(entry, _)| entry.id != default.id) {
            Some((entry, _)) if default.is_found => Ok(entry.clone()),
            Some((entry, _)) if avoids_swap => {
                let (table, id) = (self.table.clone(), default.id);
                Ok(if blocking(move || Ok(table.fits_now(id))).await? {
                    default
                } else {
                    entry.clone()
                })
            }
            _ => Ok(default),
        }
    }

    /// A named model that cannot be read counts as a chat model, so that its requests hear why.
    async fn able_to(&self, work: Work, entries: &[Arc<Entry>]) -> Vec<Arc<Entry>> {
        let mut able = Vec::new();
        for entry in entries {
            let is_able = match self.describe(entry).await {
                Ok(it) => it.model.work == work && (it.memory.is_ok() || !entry.is_found),
                Err(_) => work == Work::Text && !entry.is_found,
            };
            able.extend(is_able.then(|| entry.clone()));
        }
        able
    }

    /// Refuses the wrong kind of model before anything is unloaded for it.
    async fn check_work(&self, entry: Arc<Entry>, work: Option<Work>) -> Result<Arc<Entry>> {
        let Some(work) = work.filter(|_| self.only().is_none()) else { return Ok(entry) };
        if self.describe(&entry).await.ok().is_none_or(|it| it.model.work == work) {
            return Ok(entry);
        }
        let lacks = verb(work);
        let instead = match self.able_to(work, &self.entries()).await.first() {
            Some(able) => format!("'{}' does", able.offer().name),
            None => "no model here does".into(),
        };
        Err(ApiError::invalid(
            "model",
            format!("'{}' does not {lacks}; {instead}", entry.offer().name),
        ))
    }

    async fn pull(&self, store: Arc<dyn Store>, name: String) -> Result<Arc<Entry>> {
        let _pulling = self.pulling.lock().await;
        if let Ok(meanwhile) = self.named(&name).await {
            return Ok(meanwhile);
        }
        let host = self.host().clone();
        let offer = blocking(move || {
            let unusable = || model_not_found(format!("the settings for '{name}' are wrong"));
            let offer = store.offer(&name).ok_or_else(unusable)?;
            match host.plan(&offer.source, &offer.options, &[]) {
                Ok(_) => Ok(offer),
                Err(LoadError::Unavailable(cause)) => Err(model_not_found(cause)),
                Err(cause) => Err(cannot_load(&name, &cause)),
            }
        });
        let entry = self.entry(offer.await?, None, false);
        self.lock().push(entry.clone());
        Ok(entry)
    }
}

fn verb(work: Work) -> &'static str {
    match work {
        Work::Speech => "transcribe audio",
        Work::Embedding => "give embeddings",
        Work::Reranking => "rerank",
        _ => "generate text",
    }
}

/// `owner/name` with any tag or revision, and not also a path on this machine.
fn is_hub_name(name: &str) -> bool {
    let is_plain = |part: &str| {
        part.starts_with(|first: char| first.is_ascii_alphanumeric())
            && part.chars().all(|it| it.is_ascii_alphanumeric() || "-_.:@".contains(it))
    };
    let is_pair =
        name.split_once('/').is_some_and(|(owner, rest)| is_plain(owner) && is_plain(rest));
    is_pair && name.len() <= 256 && !Path::new(name).exists()
}

fn not_found(problem: &str, entries: &[Arc<Entry>]) -> ApiError {
    let names = entries.iter().take(LISTED_NAMES).map(|entry| format!("'{}'", entry.offer().name));
    let names = names.collect::<Vec<_>>().join(", ");
    model_not_found(match entries.len() {
        0 => format!("{problem}; there is no model yet, and `kiln pull` fetches one"),
        1 => format!("{problem}; the model is {names}"),
        2..=LISTED_NAMES => format!("{problem}; the models are {names}"),
        _ => format!("{problem}; the models are {names} and more, which /v1/models lists"),
    })
}

fn model_not_found(reason: String) -> ApiError {
    let error = ApiError::invalid("model", reason).with_code("model_not_found");
    ApiError { status: StatusCode::NOT_FOUND, ..error }
}

#[cfg(test)]
mod tests {
    use super::is_hub_name;

    #[test]
    fn no_path_is_taken_for_a_hub_name() {
        assert!(is_hub_name("owner/name-1.5B") && is_hub_name("owner/name:Q4_K_M"));
        for name in
            ["/tmp/model", "./model", "../model", "a/..", "a/b/c", "~/model", "name", "src/models"]
        {
            assert!(!is_hub_name(name), "{name}");
        }
    }
}
