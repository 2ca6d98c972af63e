//! The state of reading one request.

use crate::error::ApiError;
use crate::fetch;
use crate::served::Served;

pub struct Reader<'a> {
    pub served: &'a Served,
    pub spellings: Spellings,
    /// Whether the oldest turns go when the conversation is longer than the context.
    pub truncates: bool,
    pub(super) downloads: fetch::Downloads,
}

impl<'a> Reader<'a> {
    pub fn new(served: &'a Served) -> Self {
        let (spellings, downloads) =
            (Spellings::default(), fetch::Downloads::new(served.model.account().clone()));
        Self { served, spellings, truncates: false, downloads }
    }
}

/// What a request calls the fields that the library knows by other names.
#[derive(Default)]
pub struct Spellings(Vec<(&'static str, String)>);

impl Spellings {
    pub fn note(&mut self, library_name: &'static str, path: impl Into<String>) {
        self.0.push((library_name, path.into()));
    }

    /// The library's error, in the request's own words.
    pub fn explain(&self, error: kiln::Error) -> ApiError {
        if let kiln::Error::InvalidRequest { field, reason, .. } = &error
            && let Some((_, path)) = self.0.iter().find(|(name, _)| name == field)
        {
            return ApiError::invalid(path, reason);
        }
        error.into()
    }
}
