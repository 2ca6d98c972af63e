//! Turns flags and settings into the models that a server offers.

use crate::config::Config;
use crate::load::LoadArgs;
use crate::names;
use kiln::{DiskCache, Summary, Work};
use kiln_server::{Offer, Retention, Store};
use std::time::Duration;

const KEEP_ALIVE: Retention = Retention::For(Duration::from_secs(30 * 60));

const SEQUENCES: usize = 32;

/// Each recording that runs holds an encoder's output, and few are sent at once.
const SHARED_SPEECH_SEQUENCES: usize = 4;

pub struct Offers {
    pub config: Config,
    pub load: LoadArgs,
    pub disk_cache: Option<DiskCache>,
    pub max_num_seqs: Option<usize>,
    pub keep_alive: Option<Retention>,
    /// Each alias and its model's whole name.
    pub aliases: Vec<(String, String)>,
    /// Whether whatever is on disk is served.
    pub serves_disk: bool,
    pub allows_pull: bool,
}

impl Offers {
    /// `is_only` says that the server can have no other model.
    pub fn for_model(&self, name: &str, is_only: bool) -> anyhow::Result<Offer> {
        let own = self.config.model(name);
        let mut options = self.load.options(Some(name), &self.config)?;
        options.disk_cache.clone_from(&self.disk_cache);
        let chosen = self.max_num_seqs.or(own.and_then(|own| own.max_num_seqs));
        options.max_sequences = chosen.unwrap_or(SEQUENCES);
        if chosen.is_none()
            && !is_only
            && Summary::of(name, &options).is_ok_and(|it| it.work == Work::Speech)
        {
            options.max_sequences = SHARED_SPEECH_SEQUENCES;
        }
        let keep_alive =
            self.keep_alive.or(own.and_then(|own| own.keep_alive)).or(self.config.keep_alive);
        let retention = match keep_alive {
            _ if own.is_some_and(|own| own.pinned) => Retention::Pinned,
            Some(retention) => retention,
            None if is_only => Retention::Pinned,
            None => KEEP_ALIVE,
        };
        let by_flag =
            self.aliases.iter().filter(|(_, model)| model == name).map(|(alias, _)| alias);
        let by_setting = own.iter().flat_map(|own| &own.aliases).map(|alias| alias.get_ref());
        let by_setting =
            by_setting.filter(|own| self.aliases.iter().all(|(alias, _)| alias != *own));
        let aliases = by_flag.chain(by_setting).cloned().collect();
        Ok(Offer { name: name.into(), source: name.into(), aliases, options, retention })
    }

    /// For a server that is given no model: the default, and the folders that the settings name.
    pub fn configured(&self) -> anyhow::Result<Vec<String>> {
        let default =
            self.config.default_model.iter().map(|name| names::resolve(name, &self.config));
        let folders =
            self.config.models.keys().filter(|key| std::path::Path::new(key).is_absolute());
        default.chain(folders.cloned().map(Ok)).collect()
    }
}

impl Store for Offers {
    fn list(&self) -> Vec<String> {
        if !self.serves_disk {
            return Vec::new();
        }
        let found = kiln_tools::hub().list().inspect_err(|error| tracing::warn!("{error}"));
        found.into_iter().flatten().map(|model| model.name).collect()
    }

    fn allows_pull(&self) -> bool {
        self.allows_pull
    }

    fn offer(&self, name: &str) -> Option<Offer> {
        self.for_model(name, false).inspect_err(|error| tracing::warn!("{name}: {error}")).ok()
    }
}
