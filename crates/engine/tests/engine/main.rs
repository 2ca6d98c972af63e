//! The engine on tiny networks, against a backend that is driven by hand.

mod constraints;
mod disk;
mod disk_faults;
mod isolation;
mod lifecycle;
mod media;
mod needs;
mod prefix;
mod properties;
mod scheduling;
mod speculation;
mod support;
