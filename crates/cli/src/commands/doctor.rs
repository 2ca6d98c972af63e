//! `kiln doctor`.

use crate::config::Config;
use crate::load::LoadArgs;
use crate::names;
use crate::progress::Reporter;
use kiln_tools as tools;
use std::io::{self, Write};
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  kiln doctor
  kiln doctor mlx-community/Qwen3-8B-4bit --metal-source kernels";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Test the kernels that this model would use: a hub name, a folder or a config.json
    model: Option<String>,
    /// Also write the kernels to this folder, in Metal Shading Language
    #[arg(long, value_name = "FOLDER")]
    metal_source: Option<PathBuf>,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let config = Config::read()?;
    let name = args.model.map(|model| names::resolve(&model, &config)).transpose()?;
    let (model, options) = (name.as_deref(), args.load.options(name.as_deref(), &config)?);
    let reporter = Reporter::default();
    let progress = |at| reporter.loading(at);
    if let Some(folder) = &args.metal_source {
        let files = tools::write_metal_source(folder, model, &options, &progress)?;
        tracing::info!("wrote {files} kernels to {}", folder.display());
    }
    let diagnosis = tools::diagnose(model, &options, &progress)?;
    drop(reporter);
    writeln!(io::stdout(), "{}", diagnosis.report.trim_end())?;
    anyhow::ensure!(
        !diagnosis.failed,
        "a kernel failed its self-test; please report the text above"
    );
    Ok(())
}
