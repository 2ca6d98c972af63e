//! The parts of a request that several APIs share.

mod content;
mod format;
mod generate;
mod sampling;
mod template;
mod tools;
mod unsupported;

pub use content::{non_empty_list, system_parts, text_of};
pub use generate::{logprob_count, stop_strings, token_ids};
pub use template::{apply_verbosity, read_effort, read_template_options};
pub use tools::{function_tool, read_tool_choice};
pub use unsupported::{Unsupported, refuse_unsupported};

use crate::error::ApiError;
use crate::fetch;
use crate::served::Served;

/// The state of reading one request.
pub struct Reader<'a> {
    pub served: &'a Served,
    pub spellings: Spellings,
    downloads: fetch::Downloads,
}

impl<'a> Reader<'a> {
    pub fn new(served: &'a Served) -> Self {
        Self {
            served,
            spellings: Spellings::default(),
            downloads: fetch::Downloads::new(served.model.account().clone()),
        }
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
