//! What the parsers of all tool syntaxes are built from.

mod arguments;
mod calls;
mod literals;
mod reader;
mod tagged;

pub(crate) use calls::{Calls, Setting, is_tool_name};
pub(crate) use literals::{Place, RAW_QUOTE, is_bare_key};
pub(crate) use reader::{Fault, Parsed, Reader, Repair};
pub(crate) use tagged::ArgumentTags;
