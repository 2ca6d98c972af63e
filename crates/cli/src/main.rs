//! The `kiln` command. Results go to standard output, and everything else to standard error.

mod columns;
mod commands;
mod config;
mod input;
mod load;
mod log_queue;
mod logging;
mod names;
mod offers;
mod progress;
mod values;

use clap::{CommandFactory, Parser, Subcommand};
use commands::{
    bench, cache, doctor, hub, launch, perplexity, quantize, remote, run, serve, show, transcribe,
    tune,
};
use std::io::{self, Write};
use std::process::ExitCode;

/// Lets a request be charged for what its grammar really holds.
#[global_allocator]
static ALLOCATOR: kiln_runtime::MeteredAllocator = kiln_runtime::MeteredAllocator;

const EXAMPLES: &str = "\
Examples:
  kiln run HuggingFaceTB/SmolLM2-135M-Instruct \"What is a kiln?\"
  kiln serve mlx-community/Qwen3-8B-4bit --port 8000
  kiln transcribe openai/whisper-base memo.m4a
  kiln doctor

MODEL is a Hugging Face name (owner/name[:TAG][@revision]) or its URL, a folder, a
GGUF file, an alias from config.toml, or the name of a downloaded model without its owner.";

/// Run and serve open models on the GPU or the CPU.
#[derive(Parser)]
#[command(name = "kiln", version, after_help = EXAMPLES)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log more, such as the kernels that were chosen
    #[arg(long, short, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Stream one reply, or chat on a terminal
    Run(run::Args),
    /// Serve OpenAI's and Anthropic's APIs, and a chat page
    Serve(serve::Args),
    /// Start a coding agent against a running server, or a new one
    Launch(launch::Args),
    /// Turn speech into text or subtitles
    Transcribe(transcribe::Args),
    /// Download a model, or its newest revision
    Pull(hub::PullArgs),
    /// List the downloaded models
    List(hub::ListArgs),
    /// Say what a model is and whether it fits here, without downloading its weights
    Show(show::Args),
    /// Remove a downloaded model
    Rm(hub::RemoveArgs),
    /// List the models that a running server has loaded
    Ps(remote::PsArgs),
    /// Unload a model from a running server
    Stop(remote::StopArgs),
    /// Show what the disk cache holds, or empty it
    Cache(cache::Args),
    /// Write a quantized copy of a model, in MLX's format
    Quantize(quantize::Args),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Describe the device and test its kernels
    Doctor(doctor::Args),
    /// Measure kernels on this GPU, and keep the fastest
    Tune(tune::Args),
    /// Print a shell's completion script
    #[command(after_help = "Example:\n  kiln completions zsh > ~/.zfunc/_kiln")]
    Completions { shell: clap_complete::Shell },
}

fn main() -> ExitCode {
    return_freed_memory();
    spare_vulkan_the_display();
    let_metal_finish_long_work();
    let cli = Cli::parse();
    let log = logging::start(cli.verbose, matches!(cli.command, Command::Serve(_)));
    let outcome = match cli.command {
        Command::Run(args) => run::main(args),
        Command::Serve(args) => serve::main(args),
        Command::Launch(args) => match launch::main(args) {
            Ok(status_of_agent) => return status_of_agent,
            Err(error) => Err(error),
        },
        Command::Transcribe(args) => transcribe::main(args),
        Command::Pull(args) => hub::pull(args),
        Command::List(args) => hub::list(args),
        Command::Show(args) => show::main(args),
        Command::Rm(args) => hub::remove(args),
        Command::Ps(args) => remote::ps(args),
        Command::Stop(args) => remote::stop(args),
        Command::Cache(args) => cache::main(args),
        Command::Quantize(args) => quantize::main(args),
        Command::Perplexity(args) => perplexity::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Tune(args) => tune::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Completions { shell } => completions(shell),
    };
    drop(log);
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        // The reader, such as `head`, has what it wanted.
        Err(error) if is_broken_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

fn completions(shell: clap_complete::Shell) -> anyhow::Result<()> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "kiln", &mut script);
    Ok(io::stdout().write_all(&script)?)
}

fn is_broken_pipe(error: &anyhow::Error) -> bool {
    error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe)
}

/// By default glibc keeps freed memory in an arena for each thread, past any memory plan.
fn return_freed_memory() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` only sets the allocator's parameters, and no other thread exists yet.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 2);
        libc::mallopt(libc::M_MMAP_THRESHOLD, 2 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 4 << 20);
    }
}

/// With no desktop, Mesa's device-selection layer prints errors as it looks for one.
fn spare_vulkan_the_display() {
    let set = |name| std::env::var_os(name).is_some();
    if cfg!(target_os = "linux") && !set("XDG_RUNTIME_DIR") && !set("MESA_VK_DEVICE_SELECT") {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var("NODEVICE_SELECT", "1") };
    }
}

/// Apple's driver otherwise kills a command buffer that keeps the display waiting.
fn let_metal_finish_long_work() {
    const SWITCH: &str = "AGX_RELAX_CDM_CTXSTORE_TIMEOUT";
    if cfg!(target_os = "macos") && std::env::var_os(SWITCH).is_none() {
        // SAFETY: no other thread exists yet.
        unsafe { std::env::set_var(SWITCH, "1") };
    }
}
