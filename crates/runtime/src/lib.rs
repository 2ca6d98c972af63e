//! One device and one memory ceiling for any number of models. Internal to Kiln: no stable API.

mod bytes;
mod ledger;

pub use bytes::format_bytes;
pub use ledger::{Ledger, Reservation, Shortage};
