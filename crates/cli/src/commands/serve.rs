//! `kiln serve`.

use crate::load::{self, LoadArgs, count};
use kiln_server::{Options, Server};

const EXAMPLES: &str = "\
Examples:
  kiln serve HuggingFaceTB/SmolLM2-135M-Instruct
  kiln serve mlx-community/Qwen3-8B-4bit --max-memory 12GB --kv-cache k8v4
  kiln serve ./my-model --host 0.0.0.0 --api-key SECRET";

/// With less to spare, as in a small container, the server is as frugal as under `--max-memory`.
const TIGHT_BYTES: u64 = 4_000_000_000;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A hub name or a folder
    model: String,
    /// The address to listen on; beyond loopback it needs --api-key
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on; 0 takes a free one
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The key that clients must send, as a Bearer token or in x-api-key
    #[arg(long, value_name = "KEY", env = "KILN_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Listen beyond loopback with no key
    #[arg(long)]
    allow_no_api_key: bool,
    /// The model's name in the APIs [default: MODEL]
    #[arg(long, value_name = "NAME")]
    served_model_name: Option<String>,
    /// The most sequences that run at once; others wait
    #[arg(long, value_name = "N", default_value_t = 32, value_parser = count::<1, 1024>)]
    max_num_seqs: usize,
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
    let mut options = args.load.options();
    let ceiling = kiln_tools::host_ceiling(&options);
    let serving = Options {
        host: args.host,
        port: args.port,
        api_key: args.api_key,
        allow_open_bind: args.allow_no_api_key,
        served_model_name: args.served_model_name,
        cors_origins: args.cors_origin,
        allowed_hosts: args.allow_host,
        allowed_media_hosts: args.allow_media_host,
        free_tool_calls: args.free_tool_calls,
        memory_ceiling: (options.max_memory.is_some() || ceiling < TIGHT_BYTES).then_some(ceiling),
    };
    options.max_sequences = args.max_num_seqs;
    options.reserved_memory = serving.reserved_bytes();
    options.reserved_under =
        |ceiling| Options { memory_ceiling: Some(ceiling), ..Options::default() }.reserved_bytes();
    // A busy port should not cost a model's load first.
    let server = Server::bind(serving)?;
    Ok(server.serve(load::model(&args.model, &options)?)?)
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
