//! The names under which drafters are published.

use super::MtpHead;
use crate::Options;
use kiln_checkpoint::hub::Hub;
use kiln_checkpoint::{Config, Package, Result};
use std::path::Path;

/// Endings that name a model's format, and not the model.
const FORMATS: [&str; 7] = ["mlx", "gguf", "bf16", "dwq", "mxfp4", "mxfp8", "nvfp4"];

/// Where a drafter for the hub model of that name would be, the best first. Any may not exist.
pub fn published_for(name: &str, config: &Config) -> Vec<String> {
    let repository = name.split([':', '@']).next().unwrap_or(name);
    let Some((_, mut base)) = repository.rsplit_once('/') else { return Vec::new() };
    while let Some((start, ending)) = base.rsplit_once('-') {
        let is_bits = ending.strip_suffix("bit").is_some_and(|bits| bits.parse::<u8>().is_ok());
        if !is_bits && !FORMATS.iter().any(|format| format.eq_ignore_ascii_case(ending)) {
            break;
        }
        base = start;
    }
    let dflash = ["DFlash2", "DFlash"].map(|kind| format!("z-lab/{base}-{kind}"));
    let own = match config.get::<String>("model_type").unwrap_or_default().as_str() {
        family if family.starts_with("qwen3_5") => Some(format!("mlx-community/{base}-MTP-4bit")),
        family if family.starts_with("gemma4") => Some(format!("google/{base}-assistant")),
        "qwen3" | "qwen3_moe" | "gpt_oss" => None,
        _ => return Vec::new(),
    };
    own.into_iter().chain(dflash).collect()
}

/// The first of them that is on disk or on the hub and suits the model, unless that has a head of
/// its own. It downloads only configs.
pub fn find_published(hub: &Hub, name: &str) -> Option<String> {
    let package = hub.describe(name).ok().filter(|_| !Path::new(name).exists())?;
    if matches!(MtpHead::of(&package), Ok(MtpHead::Inside | MtpHead::Beside(_))) {
        return None;
    }
    let options = Options { text_only: true, ..Options::default() };
    published_for(name, package.config()).into_iter().find(|drafter| {
        let drafter = open_on_disk(hub, drafter).unwrap_or_else(|| hub.describe(drafter));
        drafter.and_then(|it| crate::build_with_drafter(&package, &options, &it)).is_ok()
    })
}

/// Unlike [`Hub::find`], this takes a download that has no tokenizer, as a drafter needs none.
pub fn open_on_disk(hub: &Hub, drafter: &str) -> Option<Result<Package>> {
    let path = Hub { offline: true, ..hub.clone() }.resolve(drafter, &|_| {}).ok()?;
    Some(Package::open(&path))
}
