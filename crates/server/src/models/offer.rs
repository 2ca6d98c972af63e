//! What a server is told to serve.

use kiln::LoadOptions;

use crate::table::Retention;

/// A model that requests may name.
#[derive(Clone, Debug)]
pub struct Offer {
    /// Its name in requests and replies.
    pub name: String,
    /// What is loaded: a hub name or a path.
    pub source: String,
    pub aliases: Vec<String>,
    pub options: LoadOptions,
    pub retention: Retention,
}

/// The models beyond those that a server starts with. Its calls may block.
pub trait Store: Send + Sync {
    /// The names of those on disk now, if the server is to serve whatever is there.
    fn list(&self) -> Vec<String>;

    /// Whether a hub model that a request names may be downloaded.
    fn allows_pull(&self) -> bool;

    /// How to serve one of those.
    fn offer(&self, name: &str) -> Option<Offer>;
}
