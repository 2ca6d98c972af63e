//! One device and one memory ceiling for any number of models. Internal to Kiln: no stable API.
//!
//! A [`Host`] fits a [`Demand`] to its budget, which gives a [`Plan`]. The plan's bytes are reserved
//! in the [`Ledger`] before anything large is read, and the engine that is then started takes turns
//! on the device with the others.

mod account;
mod budget;
mod bytes;
mod fit;
pub mod home;
mod host;
mod ledger;
mod meter;
mod processor;
mod system;
mod turns;

pub use account::{Account, Charge};
pub use budget::{Ceiling, Limit, Sizing};
pub use bytes::format_bytes;
pub use fit::{Breakdown, Demand, Excess, Footprint};
pub use host::{Drafting, Error, Host, HostOptions, Plan, Room};
pub use ledger::{Ledger, Reservation, Shortage};
pub use meter::{MeteredAllocator, metered};
pub use processor::{DeviceKind, DeviceOptions, PREFILL_ROWS, Processor, open_gpu, prefill_rows};
