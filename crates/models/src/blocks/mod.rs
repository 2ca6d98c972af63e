//! The parts that families share.

pub mod attention;
pub mod decoder;
pub mod encoder;
pub mod experts;
pub mod indexer;
pub mod latent_attention;
pub mod layer_types;
pub mod linear;
pub mod mamba;
pub mod mlp;
pub mod ngrams;
pub mod norm;
pub mod recurrent;
pub mod rope;
pub mod streams;
