//! Reads a request's JSON so that every complaint names its field.
//!
//! Serde's derives cannot do that here: the APIs are full of untagged unions and shared groups of
//! fields, inside which it forgets where it is.

mod field;
mod scan;

pub use field::{Field, FromField, Object};
pub use scan::scan;
