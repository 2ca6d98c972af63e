//! `kiln serve`.

use super::cache;
use crate::config::Config;
use crate::load::{self, LoadArgs, count};
use crate::offers::Offers;
use crate::progress::Reporter;
use crate::{names, values};
use anyhow::ensure;
use kiln::{Host, HostOptions, LoadError};
use kiln_server::{Models, Offer, Options, Retention, Server, Store};
use std::sync::Arc;

const EXAMPLES: &str = "\
Examples:
  kiln serve
  kiln serve HuggingFaceTB/SmolLM2-135M-Instruct
  kiln serve mlx-community/Qwen3-8B-4bit --max-memory 12GB --kv-cache k8v4
  kiln serve Qwen3-8B-4bit whisper-base --alias fast=Qwen3-8B-4bit --keep-alive 1h
  kiln serve ./my-model --host 0.0.0.0 --api-key SECRET";

/// With less to spare, as in a small container, the server is as frugal as under `--max-memory`.
const TIGHT_BYTES: u64 = 4_000_000_000;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// Hub names or folders, of which the first is the default [default: all that are on disk]
    #[arg(value_name = "MODEL")]
    models: Vec<String>,
    /// The address to listen on; beyond loopback it needs --api-key [default: 127.0.0.1]
    #[arg(long)]
    host: Option<String>,
    /// The port to listen on; 0 takes a free one [default: 8000]
    #[arg(long)]
    port: Option<u16>,
    /// The key that clients must send, as a Bearer token or in x-api-key
    #[arg(long, value_name = "KEY", env = "KILN_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Listen beyond loopback with no key
    #[arg(long)]
    allow_no_api_key: bool,
    /// The first model's name in the APIs [default: MODEL]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// Another name that requests may use for a model
    #[arg(long, value_name = "NAME=MODEL", value_parser = alias)]
    alias: Vec<(String, String)>,
    /// Unload a model that has been idle this long [default: 30m; a server's only model stays]
    #[arg(long, value_name = "TIME", value_parser = values::keep_alive, allow_hyphen_values = true)]
    keep_alive: Option<Retention>,
    /// Download the hub models that requests name
    #[arg(long)]
    allow_pull: bool,
    /// The most sequences that run at once in each model; others wait [default: 32]
    #[arg(long, value_name = "N", value_parser = count::<1, 1024>)]
    max_num_seqs: Option<usize>,
    /// The most that the prefix cache keeps on disk, such as 50GB, or off [default: 20GB]
    #[arg(long, value_name = "SIZE|off", env = "KILN_DISK_CACHE", value_parser = cache::size)]
    disk_cache: Option<cache::Size>,
    /// Let web pages of this origin call the server
    #[arg(long, value_name = "ORIGIN")]
    cors_origin: Vec<String>,
    /// Accept this name in the Host header when there is no key
    #[arg(long, value_name = "HOST")]
    allow_host: Vec<String>,
    /// Fetch the images that requests name from this host
    #[arg(long, value_name = "HOST")]
    allow_media_host: Vec<String>,
    /// Do not hold the calls that a model chooses to make to their tools, unless those are strict
    #[arg(long)]
    free_tool_calls: bool,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> anyhow::Result<()> {
    allow_many_connections();
    let config = Config::read()?;
    let (options, defaults) = (args.load.options(None, &config)?, Options::default());
    let ceiling = kiln_tools::host_ceiling(&options);
    let serving = Options {
        host: args.host.or(config.host.clone()).unwrap_or(defaults.host),
        port: args.port.or(config.port).unwrap_or(defaults.port),
        api_key: args.api_key,
        allow_open_bind: args.allow_no_api_key,
        cors_origins: args.cors_origin,
        allowed_hosts: args.allow_host,
        allowed_media_hosts: args.allow_media_host,
        free_tool_calls: args.free_tool_calls,
        memory_ceiling: (options.max_memory.is_some() || ceiling < TIGHT_BYTES).then_some(ceiling),
    };
    let mut host = HostOptions::from(&options);
    host.reserved_memory = serving.reserved_bytes();
    // A busy port should not cost a model's load first.
    let server = Server::bind(serving)?;

    let resolve = |name: &String| names::resolve(name, &config);
    let mut named = args.models.iter().map(resolve).collect::<anyhow::Result<Vec<_>>>()?;
    let aliases = args.alias.into_iter().map(|(alias, model)| {
        let among_named = named.iter().find(|name| values::is_short_for(&model, name));
        Ok((alias, among_named.cloned().map_or_else(|| resolve(&model), Ok)?))
    });
    let offers = Offers {
        aliases: aliases.collect::<anyhow::Result<_>>()?,
        serves_disk: named.is_empty(),
        allows_pull: args.allow_pull || config.allow_pull,
        max_num_seqs: args.max_num_seqs,
        keep_alive: args.keep_alive,
        disk_cache: cache::for_server(args.disk_cache),
        load: args.load,
        config,
    };
    if offers.serves_disk {
        ensure!(
            args.served_model_name.is_none(),
            "--served-model-name needs a MODEL; or use --alias"
        );
        named = offers.configured()?;
    }
    Ok(server.serve(models(offers, named, args.served_model_name, &host)?)?)
}

fn models(
    offers: Offers,
    mut named: Vec<String>,
    first_name: Option<String>,
    host: &HostOptions,
) -> anyhow::Result<Models> {
    let mut seen = std::collections::HashSet::new();
    named.retain(|name| seen.insert(name.clone()));
    seen.extend(offers.list());
    for (place, (alias, model)) in offers.aliases.iter().enumerate() {
        ensure!(
            seen.contains(model) || offers.allows_pull,
            "--alias {alias}={model} names a model that is not served"
        );
        let is_taken =
            seen.contains(alias) || offers.aliases[..place].iter().any(|(other, _)| other == alias);
        ensure!(!is_taken, "--alias {alias}={model}: {alias} already names a model");
    }
    let is_open = offers.serves_disk || offers.allows_pull;
    let is_only = named.len() == 1 && !is_open;
    let offered = named.iter().map(|name| offers.for_model(name, is_only));
    let mut offered = offered.collect::<anyhow::Result<Vec<_>>>()?;
    if let Some(name) = first_name {
        offered[0].name = name;
    }
    if is_only {
        return only(offered.remove(0), host.reserved_memory);
    }

    let host = Host::new(host)?;
    let failures: Vec<_> =
        offered.iter().filter_map(|offer| download(&host, offer).err()).collect();
    failures.iter().for_each(|error| tracing::warn!("{error:#}"));
    ensure!(is_open || failures.len() < offered.len(), "none of the models can be served");
    let offered = offered.into_iter().map(|offer| (offer, None)).collect();
    Ok(Models::new(host, offered, is_open.then(|| Arc::new(offers) as _))?)
}

/// A server's only model is loaded before it listens, and may take all the memory.
fn only(mut offer: Offer, reserved_bytes: u64) -> anyhow::Result<Models> {
    offer.options.reserved_memory = reserved_bytes;
    offer.options.reserved_under =
        |ceiling| Options { memory_ceiling: Some(ceiling), ..Options::default() }.reserved_bytes();
    let model = load::model(&offer.source, &offer.options)?;
    Ok(Models::new(model.host(), vec![(offer, Some(model))], None)?)
}

/// Fetches a model that can run here now, so that no request waits for that.
fn download(host: &Host, offer: &Offer) -> anyhow::Result<()> {
    let reporter = Reporter::default();
    let fetch = || match host.describe(&offer.source, &offer.options).and_then(|it| it.memory) {
        Err(refusal @ LoadError::DoesNotFit { .. }) => Err(refusal),
        _ => kiln_tools::fetch(&offer.source, &|at| reporter.loading(at)),
    };
    let planned = fetch().and_then(|_| host.plan(&offer.source, &offer.options, &[]));
    planned.map(drop).map_err(|error| {
        names::explain(&offer.source, error).context(format!("cannot load {}", offer.name))
    })
}

fn alias(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, model)| !name.is_empty() && !model.is_empty());
    pair.map(|(name, model)| (name.into(), model.into())).ok_or("expected NAME=MODEL")
}

/// macOS starts a process with 256 file descriptors, fewer than the queue has places.
fn allow_many_connections() {
    const WANTED: libc::rlim_t = 4096;
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: both calls touch only `limit`. If either fails, the limit stays as it was.
    unsafe {
        if libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) == 0 && limit.rlim_cur < WANTED {
            limit.rlim_cur = WANTED.min(limit.rlim_max);
            libc::setrlimit(libc::RLIMIT_NOFILE, &limit);
        }
    }
}
