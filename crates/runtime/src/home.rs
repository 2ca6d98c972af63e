//! Where Kiln keeps what is its own. `KILN_HOME` puts it all in one folder.

use std::path::PathBuf;

/// The folder of `config.toml`.
pub fn settings() -> Option<PathBuf> {
    chosen().or_else(|| Some(dirs::config_dir()?.join("kiln")))
}

/// For what can be made again.
pub fn caches() -> Option<PathBuf> {
    chosen().or_else(|| Some(dirs::cache_dir()?.join("kiln")))
}

pub fn tuning() -> Option<PathBuf> {
    Some(caches()?.join("tuning"))
}

fn chosen() -> Option<PathBuf> {
    std::env::var_os("KILN_HOME").filter(|home| !home.is_empty()).map(PathBuf::from)
}
