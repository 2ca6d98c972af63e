//! Weights: their formats, and lazy matrices that a backend reads once.

mod format;
pub mod ggml;
mod ggml_blocks;
mod matrix;
pub mod minifloat;
mod random;
mod views;

pub use format::{FloatType, Format, Plane};
pub use ggml::GgmlType;
pub use matrix::{Block, Matrix, RowSource};
pub use random::Random;

/// A small weight, such as a norm's or a bias, read when the program is built.
pub type Vector = std::sync::Arc<[f32]>;
