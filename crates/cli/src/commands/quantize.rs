//! `kiln quantize`.

use crate::config::Config;
use crate::names;
use crate::progress::{Reporter, Unit};
use kiln_tools::{self as tools, Quantization, QuantizationMode};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};
use signal_hook::flag;
use std::io::{self, Write};
use std::ops::ControlFlow;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

const EXAMPLES: &str = "\
Examples:
  kiln quantize HuggingFaceTB/SmolLM2-135M-Instruct smol-4bit
  kiln quantize ./my-model my-model-8bit --bits 8";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A hub name or a folder
    model: String,
    /// The folder to write, which must not exist
    out: PathBuf,
    /// 2, 3, 4, 5, 6 or 8 [default: 4, or the mode's own]
    #[arg(long)]
    bits: Option<usize>,
    /// The weights that share a scale: 32, 64 or 128 [default: 64, or the mode's own]
    #[arg(long, value_name = "N")]
    group_size: Option<usize>,
    /// affine, mxfp4, mxfp8 or nvfp4
    #[arg(long, default_value = "affine")]
    mode: QuantizationMode,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let quantization = Quantization::new(args.mode, args.bits, args.group_size)?;
    let reporter = Reporter::default();
    let folder =
        tools::fetch(&names::resolve(&args.model, &Config::read()?)?, &|at| reporter.loading(at))?;
    // A first signal lets the half-written folder be removed, and a second ends the process.
    let interrupted = Arc::new(AtomicBool::new(false));
    for signal in [SIGINT, SIGTERM, SIGHUP] {
        flag::register_conditional_default(signal, interrupted.clone())?;
        flag::register(signal, interrupted.clone())?;
    }
    let written = |done, total| {
        reporter.show("quantizing", Unit::Bytes, done, total);
        if interrupted.load(Ordering::Relaxed) {
            ControlFlow::Break(())
        } else {
            ControlFlow::Continue(())
        }
    };
    tools::quantize(&folder, &args.out, quantization, &written)?;
    drop(reporter);
    Ok(writeln!(io::stdout(), "{}", args.out.display())?)
}
