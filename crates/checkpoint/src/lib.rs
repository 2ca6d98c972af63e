//! Checkpoints on disk and on the hub. Internal to Kiln: no stable API.
//!
//! [`hub`] turns a model's name into a path. A [`Package`] opens that path, and gives a family its
//! [`Config`] and its [`Weights`], and the chat crate its [`TokenizerSource`] and [`Templates`].
//! [`mlx`] writes what a family loaded as a quantized checkpoint.

mod config;
mod error;
mod files;
mod generation;
pub mod gguf;
pub mod hub;
pub mod mlx;
mod npz;
mod package;
mod quantization;
mod random;
mod safetensors;
mod tensors;
mod text;
mod weights;

pub use config::{Config, Setting};
pub use error::{Error, Result};
pub use generation::Generation;
pub use package::{MTP_FILE, Package};
pub use quantization::{Mode, Quantization};
pub use text::{Document, Templates, TokenizerSource, Vocabulary};
pub use weights::Weights;

/// How far a download or a conversion has come, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Progress {
    pub done: u64,
    pub total: u64,
}
