//! Tiny models with towers, as `scripts/make_vision_fixtures.py` recorded them.

mod parity;
mod refusals;

use crate::{
    ChatOptions, Device, Event, Generation, LoadOptions, Message, Model, Part, Result, Role, Usage,
};
use kiln_models::fixtures::write_recorded;
use serde_json::Value;
use std::fs;
use std::path::Path;
use tempfile::TempDir;

const TWO_IMAGES: &str = "two images";
const TEXT: &str = "text";
const SECOND_TURN: &str = "second turn";

fn file(name: &str) -> Vec<u8> {
    fs::read(Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures/vision").join(name)).unwrap()
}

fn json(name: &str) -> Value {
    serde_json::from_slice(&file(&format!("{name}.json"))).unwrap()
}

fn chat(title: &str) -> Vec<Message> {
    let turns: Vec<(String, Vec<String>)> =
        serde_json::from_value(json("chats")[title].take()).unwrap();
    let part = |part: String| match part.ends_with(".png") {
        true => Part::Image(file(&part).into()),
        false => Part::Text(part),
    };
    let message = |(role, parts): (String, Vec<String>)| {
        let role = if role == "user" { Role::User } else { Role::Assistant };
        Message::new(role, parts.into_iter().map(part).collect())
    };
    turns.into_iter().map(message).collect()
}

/// A checkpoint's files and tensors, which a test may change, and its recorded replies.
struct Fixture(Value);

impl Fixture {
    fn named(name: &str) -> Self {
        Self(json(name))
    }

    fn write(&self) -> TempDir {
        let folder = tempfile::tempdir().unwrap();
        write_recorded(&self.0, folder.path());
        fs::write(folder.path().join("tokenizer.json"), file("tokenizer.json")).unwrap();
        folder
    }

    fn load(&self, options: &LoadOptions) -> Result<Model> {
        Model::load(self.write().path().to_str().unwrap(), options)
    }

    fn prompt(&self, title: &str) -> Vec<u32> {
        serde_json::from_value(self.0[title]["prompt"].clone()).unwrap()
    }

    /// How far the reply's log-probabilities are from those of the recorded likeliest tokens.
    fn error(&self, title: &str, reply: &Reply) -> f32 {
        let steps: Vec<Vec<(u32, f32)>> =
            serde_json::from_value(self.0[title]["steps"].clone()).unwrap();
        assert_eq!(reply.usage.prompt_tokens, self.prompt(title).len());
        let gaps = steps.iter().enumerate().flat_map(|(step, expected)| {
            expected.iter().map(move |&(token, logprob)| {
                let found = reply.steps.get(step).and_then(|top| top.iter().find(|t| t.0 == token));
                found.map_or(f32::INFINITY, |found| (found.1 - logprob).abs())
            })
        });
        gaps.max_by(f32::total_cmp).unwrap()
    }
}

fn on(device: Device) -> LoadOptions {
    LoadOptions { device, threads: Some(2), max_sequences: 4, ..LoadOptions::default() }
}

#[derive(Debug, Default)]
struct Reply {
    /// The likeliest tokens at each step.
    steps: Vec<Vec<(u32, f32)>>,
    usage: Usage,
}

fn start(model: &Model, messages: &[Message], tokens: usize) -> Result<Generation> {
    let mut options = model.default_options();
    options.sampling.temperature = 0.0;
    (options.max_tokens, options.logprobs) = (Some(tokens), Some(20));
    options.ignore_end_tokens = true;
    model.chat(messages, &ChatOptions::default(), &options)
}

fn finish(generation: Generation) -> Reply {
    let mut reply = Reply::default();
    for update in generation {
        match update.unwrap().event {
            Event::Logprobs(scored) => reply.steps.push(scored.top),
            Event::Finished(_, usage) => reply.usage = usage,
            _ => {}
        }
    }
    reply
}

fn ask(model: &Model, messages: &[Message]) -> Result<Reply> {
    start(model, messages, 4).map(finish)
}
