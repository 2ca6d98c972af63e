//! The parts that families share.

pub mod attention;
pub mod decoder;
pub mod encoder;
pub mod experts;
pub mod latent_attention;
pub mod layer_types;
pub mod linear;
pub mod mlp;
pub mod norm;
pub mod recurrent;
pub mod rope;
