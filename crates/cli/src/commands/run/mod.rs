//! `kiln run`.

mod chat;
mod reply;

use crate::input;
use crate::load::{self, LoadArgs};
use anyhow::{Context, ensure};
use kiln::{ChatOptions, GenerateOptions, Message, Model, Part, Role};
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};

const EXAMPLES: &str = "\
Examples:
  kiln run HuggingFaceTB/SmolLM2-135M-Instruct \"What is a kiln?\"
  kiln run ./my-model \"Summarise this.\" --file notes.txt
  git diff | kiln run ./my-model --system \"Review this change.\"
  kiln run HuggingFaceTB/SmolVLM-256M-Instruct \"What is this?\" --image photo.jpg";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// A hub name or a folder
    model: String,
    /// What to ask. Without it, a pipe is read or a chat opens
    prompt: Option<String>,
    /// Instructions for the model
    #[arg(long, value_name = "TEXT")]
    system: Option<String>,
    /// A text file to send with the first message; `-` is the pipe. May be repeated
    #[arg(long, value_name = "PATH")]
    file: Vec<PathBuf>,
    /// A picture to send with the first message; may be repeated
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,
    /// 0 always takes the likeliest token [default: the model's own]
    #[arg(long, allow_negative_numbers = true)]
    temperature: Option<f32>,
    /// The most tokens in a reply
    #[arg(long, value_name = "N")]
    max_tokens: Option<usize>,
    /// Makes sampling repeatable
    #[arg(long)]
    seed: Option<u64>,
    /// Ask a thinking model to answer at once
    #[arg(long)]
    no_thinking: bool,
    #[command(flatten)]
    load: LoadArgs,
}

/// A model, and what was said so far.
struct Conversation {
    model: Model,
    messages: Vec<Message>,
    chat: ChatOptions,
    options: GenerateOptions,
    /// They go with the next question.
    attached: Vec<Part>,
}

impl Conversation {
    fn ask(&mut self, text: String) {
        let parts = self.attached.drain(..).chain([Part::Text(text)]).collect();
        self.messages.push(Message::new(Role::User, parts));
    }
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let images = args.image.iter().map(|path| Ok(Part::Image(input::read_file(path)?.into())));
    let files = args.file.iter().map(|path| Ok(Part::Text(file_text(path)?)));
    let attached = images.chain(files).collect::<anyhow::Result<_>>()?;
    let has_read_pipe = args.file.iter().any(|path| path == Path::new("-"));
    if args.prompt.is_some() && !has_read_pipe && has_unread_input() {
        tracing::warn!("standard input is not read beside a prompt; add `--file -` to send it");
    }
    let prompt = match args.prompt {
        None if has_read_pipe => Some(String::new()),
        None if !io::stdin().is_terminal() => Some(piped().context("cannot read standard input")?),
        prompt => prompt,
    };
    let blank = prompt.as_ref().is_some_and(|prompt| prompt.trim().is_empty());
    ensure!(
        !blank || !args.image.is_empty() || !args.file.is_empty(),
        "the prompt is empty; give one after the model, or pipe it in"
    );

    let (name, mut load) = args.load.resolve(&args.model)?;
    // A single question with no picture has no use for a tower.
    load.text_only |= prompt.is_some() && args.image.is_empty();
    let model = load::model(&name, &load)?;
    let mut options = model.default_options();
    options.sampling.temperature = args.temperature.unwrap_or(options.sampling.temperature);
    options.sampling.validate()?;
    (options.max_tokens, options.seed) = (args.max_tokens, args.seed);
    let mut chat = ChatOptions::default();
    chat.thinking = args.no_thinking.then_some(false);
    let messages = args.system.into_iter().map(Message::system).collect();
    let mut conversation = Conversation { model, messages, chat, options, attached };
    match prompt {
        Some(prompt) => {
            conversation.ask(prompt);
            reply::stream(&mut conversation, reply::Interrupt::EndsProgram)
        }
        None => chat::run(conversation),
    }
}

fn piped() -> anyhow::Result<String> {
    let mut bytes = Vec::new();
    io::stdin().read_to_end(&mut bytes)?;
    Ok(input::decode_text(&bytes)?.trim_end().into())
}

/// Under its name, so that a prompt can refer to it.
fn file_text(path: &Path) -> anyhow::Result<String> {
    if path == Path::new("-") {
        return Ok(piped().context("cannot read standard input")? + "\n");
    }
    let text = input::decode_text(&input::read_file(path)?);
    let text = text.with_context(|| format!("cannot read {}", path.display()))?;
    Ok(format!("{}\n{}\n", path.display(), text.trim_end()))
}

/// Whether a pipe or a file has bytes for us. The writer of a pipe gets a moment to start.
fn has_unread_input() -> bool {
    const PATIENCE_MS: libc::c_int = 50;
    let mut watched = libc::pollfd { fd: libc::STDIN_FILENO, events: libc::POLLIN, revents: 0 };
    let mut bytes: libc::c_int = 0;
    // SAFETY: each call writes only to the one value that it is given.
    !io::stdin().is_terminal()
        && unsafe {
            libc::poll(&mut watched, 1, PATIENCE_MS) > 0
                && libc::ioctl(watched.fd, libc::FIONREAD, &mut bytes) == 0
                && bytes > 0
        }
}
