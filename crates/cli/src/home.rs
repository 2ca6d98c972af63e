//! Where Kiln keeps what is its own.

use std::path::PathBuf;

/// The folder of `config.toml`.
pub fn settings() -> Option<PathBuf> {
    let chosen = std::env::var_os("KILN_HOME").filter(|home| !home.is_empty());
    chosen.map(PathBuf::from).or_else(|| Some(dirs::config_dir()?.join("kiln")))
}
