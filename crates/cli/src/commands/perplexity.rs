//! `kiln perplexity`.

use crate::input;
use crate::load::{LoadArgs, count};
use crate::progress::{Reporter, Unit};
use anyhow::Context;
use kiln_tools::{self as tools, Perplexity};
use std::io::{self, Write};
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  kiln perplexity ./my-model book.txt --kv-cache k8v3 --json")]
pub struct Args {
    /// A hub name or a folder
    model: String,
    /// A text file
    file: PathBuf,
    /// The tokens in each window
    #[arg(long, value_name = "TOKENS", default_value_t = 1024, value_parser = count::<2, { 1 << 30 }>)]
    context: usize,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let text = input::decode_text(&input::read_file(&args.file)?);
    let text = text.with_context(|| format!("cannot read {}", args.file.display()))?;
    let (name, load) = args.load.resolve(&args.model)?;
    let reporter = Reporter::default();
    let Perplexity { perplexity, tokens, kv_bytes_per_token } = tools::perplexity(
        &name,
        &load,
        &text,
        args.context,
        &|at| reporter.loading(at),
        &|done, total| reporter.show("scoring", Unit::Count, done, total),
    )?;
    drop(reporter);
    let report = if args.json {
        serde_json::json!({
            "perplexity": perplexity,
            "tokens": tokens,
            "kv_bytes_per_token": kv_bytes_per_token,
        })
        .to_string()
    } else {
        format!(
            "perplexity {perplexity:.4} over {tokens} tokens; {kv_bytes_per_token} bytes of cache a token"
        )
    };
    Ok(writeln!(io::stdout(), "{report}")?)
}
