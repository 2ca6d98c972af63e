//! Internal to Kiln: the CPU backend.
//!
//! From the bottom up: `simd` is the vector operations of each instruction set, `kernels` the inner
//! loops written in them, `ops` each op as jobs for `threads`, and `backend` a step. `weights` and
//! `cache` are the layouts that the kernels read, and `plan` sizes everything before it exists.
//!
//! A row's result is the same to the bit whatever else is in its step, however its sequence was cut
//! into steps, and on any number of threads.

mod backend;
mod cache;
mod cores;
mod device;
mod kernels;
mod memory;
mod ops;
mod picks;
mod plan;
mod planes;
mod profile;
mod simd;
mod threads;
mod weights;

pub use device::CpuDevice;
