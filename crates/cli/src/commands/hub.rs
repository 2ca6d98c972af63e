//! `kiln pull`, `kiln list` and `kiln rm`.

use crate::config::Config;
use crate::progress::{Reporter, Unit};
use crate::{columns, names};
use anyhow::{bail, ensure};
use kiln::{Host, HostOptions, LoadError, LoadOptions, Summary};
use kiln_tools::{CachedModel, Store, format_bytes, hub};
use serde_json::{Value, json};
use std::io::{self, Write};
use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

#[derive(clap::Args)]
#[command(after_help = "Example:\n  kiln pull HuggingFaceTB/SmolLM2-135M-Instruct")]
pub struct PullArgs {
    /// A hub name: owner/name, optionally with @revision
    model: String,
    /// Also fetch the drafter that is published for it, which speeds up decoding
    #[arg(long)]
    drafter: bool,
}

#[derive(clap::Args)]
pub struct ListArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
#[command(after_help = "Example:\n  kiln rm SmolLM2-135M-Instruct")]
pub struct RemoveArgs {
    /// A model that `kiln list` shows
    model: String,
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
}

pub fn pull(args: PullArgs) -> anyhow::Result<()> {
    let config = Config::read()?;
    let name = names::resolve(&args.model, &config)?;
    // It may be meant for another machine, so this is no refusal.
    let options = config.load_options(Some(&name));
    if let Err(too_large @ LoadError::DoesNotFit { .. }) = Host::new(&HostOptions::from(&options))
        .and_then(|host| host.describe(&name, &options)?.memory)
    {
        tracing::warn!("{too_large}");
    }
    let folder = download(&name)?;
    writeln!(io::stdout(), "{}", folder.display())?;
    if args.drafter {
        match kiln_tools::find_published(&hub(), &name) {
            Some(drafter) => writeln!(io::stdout(), "{}", download(&drafter)?.display())?,
            None if kiln_tools::has_mtp_head(&folder) => {
                tracing::info!("{name} has an MTP head of its own");
            }
            None => bail!("found no published drafter that matches {name}"),
        }
    } else if let Some(drafter) = drafter_to_fetch(&name) {
        tracing::info!("{drafter} can speed it up: `kiln pull {name} --drafter`");
    }
    Ok(())
}

/// A published drafter for that model that is not on disk, if the hub names one soon.
pub fn drafter_to_fetch(name: &str) -> Option<String> {
    const PATIENCE: Duration = Duration::from_secs(3);
    let ((sender, answer), name) = (mpsc::channel(), name.to_owned());
    std::thread::spawn(move || sender.send(kiln_tools::find_published(&hub(), &name)));
    answer.recv_timeout(PATIENCE).ok()?.filter(|drafter| matches!(hub().find(drafter), Ok(None)))
}

fn download(name: &str) -> anyhow::Result<PathBuf> {
    let reporter = Reporter::default();
    let folder =
        hub().pull(name, &|at| reporter.show("downloading", Unit::Bytes, at.done, at.total));
    drop(reporter);
    folder.map_err(|error| names::explain(name, error.into()))
}

pub fn list(args: ListArgs) -> anyhow::Result<()> {
    let models: Vec<_> = hub().list()?.iter().map(describe).collect();
    if args.json {
        return Ok(writeln!(io::stdout(), "{}", Value::from(models))?);
    }
    if models.is_empty() {
        tracing::info!("no model is downloaded yet; `kiln pull MODEL` fetches one");
    }
    let row = |model: &Value| {
        let text = |key: &str| model[key].as_str().unwrap_or("-").to_string();
        let bits = model["bits"].as_u64().map_or("-".into(), |bits| format!("{bits}-bit"));
        let size = format!("{:>8}", format_bytes(model["bytes"].as_u64().unwrap_or(0)));
        vec![text("name"), size, text("format"), bits, text("kind"), text("source")]
    };
    Ok(columns::print(models.iter().map(row))?)
}

fn describe(model: &CachedModel) -> Value {
    let summary = Summary::of(&model.path.to_string_lossy(), &LoadOptions::default());
    let (known, error) = (summary.as_ref().ok(), summary.as_ref().err());
    json!({
        "name": model.name,
        "bytes": model.bytes,
        "format": known.map(|it| &it.format),
        "bits": known.map(|it| it.bits),
        "kind": known.map_or("unsupported", super::show::kind),
        "family": known.map(|it| &it.family),
        "source": model.store.to_string(),
        "path": model.path.to_string_lossy(),
        "error": error.map(ToString::to_string),
    })
}

pub fn remove(args: RemoveArgs) -> anyhow::Result<()> {
    let (name, hub) = (names::resolve(&args.model, &Config::read()?)?, hub());
    let models = hub.list()?;
    let Some(model) = models.iter().find(|model| model.name == name) else {
        let names: Vec<_> = models.into_iter().map(|model| model.name).collect();
        match names::nearest(&name, &names) {
            Some(near) => bail!("{name} is not in Hugging Face's cache; did you mean {near}?"),
            None => bail!("{name} is not in Hugging Face's cache; `kiln list` shows what is"),
        }
    };
    // Another program's model is refused below, with nothing to ask.
    if !args.yes && model.store == Store::HuggingFace {
        eprint!(
            "remove {name} ({}) from {}? [y/N] ",
            format_bytes(model.bytes),
            hub.cache.display()
        );
        let answer =
            io::stdin().lines().next().transpose()?.unwrap_or_default().trim().to_lowercase();
        ensure!(
            answer == "y" || answer == "yes",
            "nothing was removed; --yes removes it without asking"
        );
    }
    hub.remove(model)?;
    tracing::info!("removed {name}");
    Ok(())
}
