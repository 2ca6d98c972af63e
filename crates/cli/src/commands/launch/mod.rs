//! `kiln launch`.

mod agents;
mod server;

use std::ffi::OsString;
use std::os::unix::process::ExitStatusExt;
use std::process::{Child, ExitCode};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use agents::Agent;
use anyhow::{Context, Result, bail};
use server::{Endpoint, OwnServer, PAUSE};
use signal_hook::consts::{SIGHUP, SIGINT, SIGTERM};

use super::remote::ServerArgs;
use crate::load::LoadArgs;

const EXAMPLES: &str = "\
Examples:
  kiln launch claude mlx-community/Qwen3-8B-4bit
  kiln launch codex -- exec \"Explain this repository.\"
  kiln launch opencode --url http://studio.local:8000";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    agent: Agent,
    /// Unless a running server has it, one is started for as long as the agent runs
    /// [default: the running server's]
    model: Option<String>,
    #[command(flatten)]
    server: ServerArgs,
    /// Start a server for MODEL even if one is running
    #[arg(long, requires = "model")]
    new_server: bool,
    /// For the agent
    #[arg(last = true, value_name = "ARGS")]
    arguments: Vec<OsString>,
    #[command(flatten)]
    load: LoadArgs,
}

pub fn main(args: Args) -> Result<ExitCode> {
    // Finding out that it is missing should not cost a model's load.
    let program = args.agent.find()?;
    let signal = Arc::new(AtomicUsize::new(0));
    for number in [SIGINT, SIGTERM, SIGHUP] {
        signal_hook::flag::register_usize(number, signal.clone(), number as usize)?;
    }
    let (url, model) = (args.server.base()?, args.model.as_deref());
    let load_flags = load_flags();
    let key = args.server.api_key.as_deref();
    let running = (!args.new_server).then(|| Endpoint::find(&args.server, model));
    let (endpoint, _own_server) = match (running, model) {
        (Some(Ok(endpoint)), _) => {
            if !load_flags.is_empty() {
                tracing::warn!("the flags for loading have no effect on the server at {url}");
            }
            (endpoint, None)
        }
        (Some(Err(error)), _) if args.server.url.is_some() => return Err(error),
        (Some(Err(error)), None) => bail!("{error:#}; name a model, to start a server for it"),
        (None, None) => unreachable!("--new-server requires a model"),
        (_, Some(model)) => {
            let mut server = OwnServer::start(model, &load_flags, key)?;
            (server.wait(|| signal.load(Ordering::Relaxed) != 0)?, Some(server))
        }
    };
    let mut command = args.agent.command(&program, &endpoint);
    let agent = command.args(args.arguments).spawn();
    wait_for(agent.with_context(|| format!("cannot start {}", program.display()))?, &signal)
}

/// The terminal sends Ctrl-C to the agent too, and what it means is the agent's to say.
fn wait_for(mut agent: Child, signal: &AtomicUsize) -> Result<ExitCode> {
    loop {
        if let Some(status) = agent.try_wait()? {
            let code = status.code().or(status.signal().map(|signal| 128 + signal));
            return Ok(ExitCode::from(code.unwrap_or(1) as u8));
        }
        if let signal @ (SIGTERM | SIGHUP) = signal.swap(0, Ordering::Relaxed) as i32 {
            // SAFETY: the call touches no memory, and the id is a child's that was not yet reaped.
            unsafe { libc::kill(agent.id() as i32, signal) };
        }
        std::thread::sleep(PAUSE);
    }
}

/// The flags of [`LoadArgs`] as they were typed, for `kiln serve` to read again.
fn load_flags() -> Vec<OsString> {
    let known = <LoadArgs as clap::Args>::augment_args(clap::Command::new("load"));
    let mut typed = std::env::args_os().take_while(|word| word != "--");
    let mut flags = Vec::new();
    while let Some(word) = typed.next() {
        let text = word.to_string_lossy().into_owned();
        let name = text.strip_prefix("--").and_then(|rest| rest.split('=').next());
        if let Some(flag) = known.get_arguments().find(|it| name.is_some() && it.get_long() == name)
        {
            flags.push(word);
            if flag.get_action().takes_values() && !text.contains('=') {
                flags.extend(typed.next());
            }
        }
    }
    flags
}
