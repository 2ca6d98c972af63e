//! How a syntax writes arguments, where that is not as a JSON object.

use crate::parse::ArgumentTags;

pub(crate) enum Notation<'a> {
    /// Each key and each value between tags.
    Tagged(&'a ArgumentTags),
    Keywords(&'a Keywords),
}

/// A list of keys without quotes, each with its value.
pub(crate) struct Keywords {
    pub assign: &'static str,
    pub separator: &'static str,
    /// Around a string that is written as it is; `None` if strings have escapes.
    pub raw_quote: Option<&'static str>,
    /// Whether the template writes them in the order of their keys.
    pub is_sorted: bool,
}
