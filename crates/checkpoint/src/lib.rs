//! Checkpoints on disk and on the hub. Internal to Kiln: no stable API.
//!
//! [`hub`] turns a model's name into a folder. A [`Checkpoint`] opens that folder, and gives a
//! family its [`Config`] and its [`Weights`]. What the family loaded can then be written back in
//! MLX's layout by [`Weights::write_quantized`].

mod checkpoint;
mod config;
mod error;
mod files;
mod generation;
pub mod hub;
mod npz;
mod quantization;
mod quantize;
mod random;
mod tensors;
mod weights;

pub use checkpoint::Checkpoint;
pub use config::{Config, Setting};
pub use error::{Error, Result};
pub use generation::Generation;
pub use quantization::{Mode, Quantization};
pub use weights::{Precision, Weights};

/// How far a download or a conversion has come, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}
