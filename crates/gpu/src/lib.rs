//! The GPU backend: one set of WGSL kernels, run through wgpu on Metal and Vulkan. Internal to Kiln.
//!
//! At load, `plan` turns each op into dispatches, one for every range of row counts, with the kernels
//! that `registry` picks. `shader` renders their templates from `kernels/`, `pipelines` compiles
//! them and `selftest` checks them. For a step, `schedule` then writes its `tables` and selects the
//! dispatches that fit it, and `backend` encodes those.

mod backend;
mod context;
mod device;
mod doctor;
mod hardware;
mod metal;
mod options;
mod parallel;
mod peak;
mod pipelines;
mod plan;
mod registry;
mod sample;
mod schedule;
mod selftest;
mod shader;
mod staging;
mod tables;
#[cfg(test)]
mod tests;
pub mod tune;
mod weights;

pub use device::GpuDevice;
pub use doctor::Report;
pub use metal::write_metal_source;
pub use options::{Adapters, Geometry, GpuOptions, SelfTest, Shaders};
