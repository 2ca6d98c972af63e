//! `kiln run`.

mod chat;
mod reply;

use crate::input;
use crate::load::{self, LoadArgs};
use anyhow::{Context, ensure};
use kiln::{ChatOptions, GenerateOptions, Message, Model, Part, Role};
use std::io::{self, IsTerminal, Read};
use std::path::PathBuf;

const EXAMPLES: &str = "\
Examples:
  kiln run HuggingFaceTB/SmolLM2-135M-Instruct \"What is a kiln?\"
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
    images: Vec<Part>,
}

impl Conversation {
    fn ask(&mut self, text: String) {
        let parts = self.images.drain(..).chain([Part::Text(text)]).collect();
        self.messages.push(Message::new(Role::User, parts));
    }
}

pub fn main(args: Args) -> anyhow::Result<()> {
    let images = args.image.iter().map(|path| Ok(Part::Image(input::read_file(path)?.into())));
    let images = images.collect::<anyhow::Result<_>>()?;
    let prompt = match args.prompt {
        None if !io::stdin().is_terminal() => Some(piped().context("cannot read standard input")?),
        prompt => prompt,
    };
    let blank = prompt.as_ref().is_some_and(|prompt| prompt.trim().is_empty());
    ensure!(
        !blank || !args.image.is_empty(),
        "the prompt is empty; give one after the model, or pipe it in"
    );

    let mut load = args.load.options();
    // A single question with no picture has no use for a tower.
    load.text_only |= prompt.is_some() && args.image.is_empty();
    let model = load::model(&args.model, &load)?;
    let mut options = model.default_options();
    options.sampling.temperature = args.temperature.unwrap_or(options.sampling.temperature);
    options.sampling.validate()?;
    (options.max_tokens, options.seed) = (args.max_tokens, args.seed);
    let mut chat = ChatOptions::default();
    chat.thinking = args.no_thinking.then_some(false);
    let messages = args.system.into_iter().map(Message::system).collect();
    let mut conversation = Conversation { model, messages, chat, options, images };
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
