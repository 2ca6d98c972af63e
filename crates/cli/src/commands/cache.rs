//! `kiln cache`.

use anyhow::Context;
use kiln::DiskCache;
use kiln_runtime::format_bytes;
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  kiln cache
  kiln cache clear";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES, args_conflicts_with_subcommands = true)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Empty it, even while servers use it
    Clear,
}

/// The value of `--disk-cache`.
#[derive(Clone, Copy)]
pub enum Size {
    Off,
    Bytes(u64),
}

pub fn size(text: &str) -> Result<Size, String> {
    if text.eq_ignore_ascii_case("off") {
        return Ok(Size::Off);
    }
    crate::values::size(text).map(Size::Bytes).map_err(|expected| format!("{expected}, or off"))
}

fn folder() -> Option<PathBuf> {
    Some(kiln_tools::home::caches()?.join("prefixes"))
}

pub fn for_server(size: Option<Size>) -> Option<DiskCache> {
    let bytes = match size {
        Some(Size::Off) => return None,
        Some(Size::Bytes(bytes)) => Some(bytes),
        None => None,
    };
    let folder = folder();
    if folder.is_none() {
        tracing::warn!("there is no home folder for the disk cache; set KILN_HOME");
    }
    Some(DiskCache::new(folder?, bytes))
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let folder = folder().context("there is no home folder; set KILN_HOME")?;
    let (cache, shown, mut out) = (DiskCache::new(&folder, None), folder.display(), io::stdout());
    if let Some(Action::Clear) = args.action {
        let freed = cache.clear().with_context(|| format!("cannot empty {shown}"))?;
        return Ok(writeln!(out, "freed {} in {shown}", format_bytes(freed))?);
    }
    let models = cache.usage().with_context(|| format!("cannot read {shown}"))?;
    let total: u64 = models.iter().map(|usage| usage.bytes).sum();
    if args.json {
        let models = models.iter().map(|it| {
            json!({"model": it.model, "bytes": it.bytes, "pages": it.pages, "snapshots": it.snapshots})
        });
        let models: Value = models.collect();
        let report = json!({"folder": shown.to_string(), "bytes": total, "models": models});
        return Ok(writeln!(out, "{report}")?);
    }
    if !models.is_empty() {
        let head = ["MODEL", "SIZE", "PAGES", "SNAPSHOTS"].map(String::from).into();
        let rows = models.into_iter().map(|it| {
            vec![it.model, format_bytes(it.bytes), it.pages.to_string(), it.snapshots.to_string()]
        });
        crate::columns::print([head].into_iter().chain(rows))?;
    }
    Ok(writeln!(out, "{} in {shown}", format_bytes(total))?)
}
