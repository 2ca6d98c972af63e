//! The routes. Each generating API is a `request` that reads a job and a `reply` that writes it.

pub mod audio;
mod blocks;
pub mod chat;
pub mod completions;
pub mod embeddings;
mod envelope;
pub mod infill;
mod logprobs;
pub mod messages;
pub mod models;
pub mod ollama;
pub mod responses;
pub mod tokens;

use crate::wire::{finish_reason, new_id, unix_time};
