//! Drafters that read a model's hidden states, and where their weights are found.

pub(crate) mod assistant;
pub(crate) mod dflash;
pub(crate) mod mtp;
mod published;

pub use mtp::MtpHead;
pub use published::{find_published, open_on_disk, published_for};

use kiln_checkpoint::{Config, Package, Result, Weights};
use std::fmt;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Mtp,
    Assistant,
    DFlash,
}

impl Kind {
    /// Of a repository that holds only a drafter.
    pub fn of(config: &Config) -> Option<Self> {
        let names: Vec<String> = config.get("architectures").unwrap_or_default();
        if config.has("dflash_config") || names.iter().any(|name| name.starts_with("DFlash")) {
            return Some(Self::DFlash);
        }
        match config.get::<String>("model_type").ok()?.as_str() {
            "qwen3_5_mtp" | "glm4_moe_lite_mtp" => Some(Self::Mtp),
            "gemma4_assistant" | "gemma4_unified_assistant" => Some(Self::Assistant),
            _ => None,
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Mtp => "MTP head",
            Self::Assistant => "Gemma assistant",
            Self::DFlash => "DFlash drafter",
        })
    }
}

/// What a family builds its drafter from.
#[derive(Clone)]
pub(crate) struct Drafter<'a> {
    pub kind: Kind,
    pub config: Config,
    /// The top of its tensor names, with a record of their own.
    pub root: Weights<'a>,
    /// Whether its files are not the model's.
    pub is_apart: bool,
}

impl<'a> Drafter<'a> {
    pub fn new(package: &'a Package, model: &Package) -> Self {
        Self {
            kind: Kind::of(package.config()).unwrap_or(Kind::Mtp),
            config: package.config().clone(),
            root: package.weights(),
            is_apart: !std::ptr::eq(package, model),
        }
    }
}

/// The part of a config that describes the text model.
fn text_config(config: &Config) -> Result<Config> {
    if config.has("text_config") { config.section("text_config") } else { Ok(config.clone()) }
}

/// Refuses a drafter whose config gives the model another size than it has.
fn expect_size(drafter: &Config, key: &str, own: usize) -> Result<()> {
    match drafter.optional_size(key)? {
        Some(size) if size != own => Err(drafter
            .error(key, format!("is {size} and the model's is {own}, so it is for another model"))),
        _ => Ok(()),
    }
}
