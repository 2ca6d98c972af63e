//! Keeps a panic in a caller's code from ending the engine.

use std::panic::{AssertUnwindSafe, catch_unwind};

/// Turns a panic into its message. What `work` was changing must not be used again after one.
pub(crate) fn guarded<T>(work: impl FnOnce() -> T) -> Result<T, String> {
    catch_unwind(AssertUnwindSafe(work)).map_err(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        text.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("a panic").to_owned()
    })
}
