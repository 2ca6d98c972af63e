//! Reads text as people save it.

use anyhow::{Context, Result};
use std::path::Path;

pub fn read_file(path: &Path) -> Result<Vec<u8>> {
    std::fs::read(path).with_context(|| format!("cannot read {}", path.display()))
}

pub fn decode_text(bytes: &[u8]) -> Result<String> {
    Ok(kiln_media::text::decode(bytes)?)
}
