//! `kiln pull` and `kiln list`.

use crate::progress::{Reporter, Unit};
use kiln_tools::{format_bytes, hub};
use std::io::{self, Write};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  kiln pull HuggingFaceTB/SmolLM2-135M-Instruct")]
pub struct PullArgs {
    /// A hub name: owner/name, optionally with @revision
    model: String,
}

pub fn pull(args: PullArgs) -> anyhow::Result<()> {
    let reporter = Reporter::default();
    let folder = hub()
        .pull(&args.model, &|at| reporter.show("downloading", Unit::Bytes, at.done, at.total))?;
    drop(reporter);
    Ok(writeln!(io::stdout(), "{}", folder.display())?)
}

pub fn list() -> anyhow::Result<()> {
    let models = hub().list()?;
    if models.is_empty() {
        tracing::info!("no model is downloaded yet; `kiln pull MODEL` fetches one");
    }
    let width = models.iter().map(|model| model.name.len()).max().unwrap_or(0);
    for model in models {
        writeln!(io::stdout(), "{:width$}  {:>8}", model.name, format_bytes(model.bytes))?;
    }
    Ok(())
}
