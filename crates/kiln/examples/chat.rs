//! Streams the answer to one question.
//!
//! `cargo run --release --example chat -- HuggingFaceTB/SmolLM2-135M-Instruct "What is a kiln?"`

use kiln::{ChatOptions, Event, LoadOptions, Message, Model, Sampling};
use std::error::Error;
use std::io::{Write, stdout};

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1);
    let (name, question) =
        arguments.next().zip(arguments.next()).ok_or("usage: chat MODEL QUESTION")?;

    let model = Model::load(&name, &LoadOptions::default())?;
    let mut options = model.default_options();
    options.sampling = Sampling::greedy();
    options.max_tokens = Some(200);

    for update in model.chat(&[Message::user(question)], &ChatOptions::default(), &options)? {
        match update?.event {
            Event::Text(text) => {
                print!("{text}");
                stdout().flush()?;
            }
            Event::Finished(reason, usage) => {
                println!("\n[{reason:?}, {} tokens]", usage.output_tokens)
            }
            _ => {}
        }
    }
    Ok(())
}
