//! `kiln show`.

use crate::load::LoadArgs;
use crate::{columns, names};
use kiln::{Description, Host, Summary, Work};
use kiln_tools::format_bytes;
use serde_json::json;
use std::io::{self, Write};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  kiln show mlx-community/Qwen3-8B-4bit --max-memory 12GB")]
pub struct Args {
    /// A hub name or a folder; no weights are downloaded
    model: String,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let (name, options) = args.load.resolve(&args.model)?;
    let host = Host::for_one_model(&options)?;
    let description =
        host.describe(&name, &options).map_err(|error| names::explain(&name, error))?;
    let Description { model, memory, drafter, .. } = &description;
    let published = drafter.is_none().then(|| super::hub::drafter_to_fetch(&name)).flatten();
    let plan = memory.as_ref().ok();
    if args.json {
        let report = json!({
            "name": name,
            "family": model.family,
            "kind": kind(model),
            "takes_images": model.takes_images,
            "format": model.format,
            "bits": model.bits,
            "weights_bytes": model.weight_bytes,
            "downloaded": model.is_downloaded,
            "max_context_length": model.context_length,
            "drafter": drafter,
            "published_drafter": published,
            "device": host.device(),
            "fits": plan.is_some(),
            "context_length": plan.map_or(0, |plan| plan.context_length),
            "memory_bytes": plan.map(|plan| plan.total_bytes),
            "kv_bytes_per_token": plan.map(|plan| plan.kv_bytes_per_token),
            "reason": memory.as_ref().err().map(ToString::to_string),
        });
        return Ok(writeln!(io::stdout(), "{report}")?);
    }
    let place = if model.is_downloaded { "on disk" } else { "not downloaded" };
    let fits = match memory {
        Ok(plan) => {
            let (context, bytes) = (plan.context_length, format_bytes(plan.total_bytes));
            format!("yes, with a context of {context} tokens, in {bytes}")
        }
        Err(cause) => format!("no; {cause}"),
    };
    let to_fetch = |it| format!("none; `kiln pull {name} --drafter` fetches {it}");
    let drafter = drafter.clone().or(published.map(to_fetch));
    let rows = [
        ("name", name),
        ("family", model.family.clone()),
        ("kind", kind(model).into()),
        (
            "weights",
            format!(
                "{}, {}-bit {}, {place}",
                format_bytes(model.weight_bytes),
                model.bits,
                model.format
            ),
        ),
        ("context", format!("up to {} tokens", model.context_length)),
        ("device", host.device()),
        ("fits", fits),
    ];
    let rows = rows.into_iter().chain(drafter.map(|drafter| ("drafter", drafter)));
    Ok(columns::print(rows.map(|(key, value)| vec![key.into(), value]))?)
}

pub fn kind(model: &Summary) -> &'static str {
    match model.work {
        Work::Speech => "speech",
        Work::Embedding => "embedding",
        Work::Reranking => "reranker",
        _ if model.takes_images => "vision",
        _ => "text",
    }
}
