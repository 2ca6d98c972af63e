//! Decodes images, audio and text, and computes what encoders read. Internal to Kiln: no stable API.

pub mod audio;
pub mod image;
pub mod text;
