//! `kiln tune`.

use crate::config::Config;
use crate::load::LoadArgs;
use crate::names;
use crate::progress::{Reporter, Unit};
use std::io::{self, Write};
use std::time::Duration;

const EXAMPLES: &str = "\
Examples:
  kiln tune
  kiln tune mlx-community/Qwen3-8B-4bit";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Time the kernels on this model's shapes: a hub name, a folder or a config.json
    model: Option<String>,
    /// About how long to try candidates
    #[arg(long, default_value_t = 110)]
    seconds: u16,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let config = Config::read()?;
    let name = args.model.map(|model| names::resolve(&model, &config)).transpose()?;
    let (model, options) = (name.as_deref(), args.load.options(name.as_deref(), &config)?);
    let (reporter, patience) = (Reporter::default(), Duration::from_secs(args.seconds.into()));
    let tried = |knob, done, total| {
        tracing::debug!("trying {knob}");
        reporter.show("tuning", Unit::Count, done as u64, total as u64);
    };
    let outcome = kiln_tools::tune(model, &options, patience, &|at| reporter.loading(at), &tried)?;
    drop(reporter);
    let mut out = io::stdout();
    writeln!(out, "Speed against the built-in table, on the model's first layers:")?;
    for (work, [before, after]) in outcome.seconds {
        writeln!(out, "  {work:<26}{:+4.0}%", 100.0 * (before / after - 1.0))?;
    }
    Ok(writeln!(out, "Kept in {}. Delete it to go back.", outcome.file.display())?)
}
