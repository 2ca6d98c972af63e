//! Models' own drafters, on the fixtures of `scripts/make_drafter_fixtures.py`.

mod loading;
mod logits;
mod text;

use kiln_checkpoint::Package;
use kiln_engine::{DraftLength, Drafter, Engine, Event, Generated, Needs, Options, Request};
use kiln_models::fixtures::{self, Fixture, Recipe};
use kiln_program::{Backend, Capacity, Device, KvFormat, Limits, Network, TokenId};
use kiln_runtime::{DeviceKind, DeviceOptions, Processor};
use serde_json::Value;
use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/fixtures/drafters");
const DEPTH: usize = 3;

struct Case {
    name: String,
    model: Fixture,
    /// Null for a head within the model's checkpoint.
    config: Value,
    tensors: BTreeMap<String, Recipe>,
    tokens: Vec<TokenId>,
    logits: Vec<Vec<f32>>,
}

impl Case {
    fn all() -> Vec<Self> {
        let paths = fs::read_dir(FOLDER).unwrap().map(|entry| entry.unwrap().path());
        let name = |path: PathBuf| path.file_stem().unwrap().display().to_string();
        let cases: Vec<_> = paths.map(|path| Self::named(&name(path))).collect();
        assert!(cases.len() >= 10);
        cases
    }

    fn named(name: &str) -> Self {
        let text = fs::read_to_string(format!("{FOLDER}/{name}.json")).unwrap();
        let mut fields: Value = serde_json::from_str(&text).unwrap();
        let tokens: Vec<u32> = serde_json::from_value(fields["tokens"].take()).unwrap();
        let mut model = Fixture::named(fields["model"].as_str().unwrap());
        if name.starts_with("deepseek") || name.starts_with("glm") {
            model.config["num_nextn_predict_layers"] = 1.into();
        }
        Self {
            name: name.into(),
            model,
            config: fields["config"].take(),
            tensors: fixtures::recipes(&fields["tensors"]),
            tokens: tokens.into_iter().map(TokenId).collect(),
            logits: serde_json::from_value(fields["logits"].take()).unwrap(),
        }
    }

    /// Returns the folders of the model and of its drafter, which may be one.
    fn write(&self, folder: &Path) -> [PathBuf; 2] {
        let (mut model, [own, apart]) =
            (self.model.clone(), ["model", "drafter"].map(|it| folder.join(it)));
        fs::create_dir_all(&own).unwrap();
        if self.config.is_null() {
            model.tensors.extend(self.tensors.clone());
            model.write(&own);
            return [own.clone(), own];
        }
        model.write(&own);
        fs::create_dir_all(&apart).unwrap();
        fs::write(apart.join("config.json"), self.config.to_string()).unwrap();
        fs::write(apart.join("model.safetensors"), fixtures::safetensors(&self.tensors)).unwrap();
        [own, apart]
    }

    /// The model alone, and with its drafter.
    fn networks(&self) -> [Network; 2] {
        let (folder, options) = (tempfile::tempdir().unwrap(), text_only());
        let [model, drafter] = self.write(folder.path()).map(|it| Package::open(&it).unwrap());
        let drafter = if self.config.is_null() { &model } else { &drafter };
        let drafted = kiln_models::build_with_drafter(&model, &options, drafter);
        [kiln_models::build(&model, &options), drafted].map(|built| built.unwrap().network)
    }
}

fn text_only() -> kiln_models::Options {
    kiln_models::Options { text_only: true, ..Default::default() }
}

fn open(kind: DeviceKind) -> kiln_program::Result<Arc<dyn Device>> {
    let options = DeviceOptions { kind, threads: Some(2), ..DeviceOptions::default() };
    Processor::open(&options).map(|processor| processor.device)
}

/// An engine that is about to start, and whose drafts are always [`DEPTH`] long.
struct Rig<'a> {
    network: &'a Network,
    limits: Limits,
    options: Options,
    capacity: Capacity,
}

impl<'a> Rig<'a> {
    fn new(network: &'a Network, kv_format: KvFormat) -> Self {
        let limits = Limits {
            step_rows: 32,
            output_rows: 16,
            sequences: 4,
            context: 128,
            kv_format,
            drafts: true,
        };
        let draft_length = DraftLength::Fixed(DEPTH);
        let options = Options { prefill_rows: 21, draft_length, ..Options::default() };
        let capacity = Needs::new(network, &limits, &options, 0).most;
        Self { network, limits, options, capacity }
    }

    fn load(&self, device: &dyn Device) -> Box<dyn Backend> {
        device.load(self.network, &self.limits, &self.capacity, &|_| {}).unwrap()
    }

    fn head(&self) -> kiln_engine::HeadDrafter {
        kiln_engine::HeadDrafter::new(self.network, &self.limits, &self.capacity).unwrap()
    }

    fn start(self, backend: Box<dyn Backend>, drafters: Vec<Box<dyn Drafter>>) -> Engine {
        let Self { network, limits, options, capacity } = self;
        Engine::start(backend, network, limits, capacity, options, drafters, None).unwrap()
    }
}

/// Runs greedy requests together, and returns each one's cached tokens and its reply.
fn run(engine: &Engine, prompts: &[&[TokenId]], max_tokens: usize) -> Vec<(usize, Vec<Generated>)> {
    let request = |prompt: &&[TokenId]| {
        let (prompt, (sender, events)) = (prompt.to_vec().into(), mpsc::channel());
        let mut request = Request { prompt, max_tokens, logprobs: Some(0), ..Request::default() };
        request.sampling.temperature = 0.0;
        ((request, Box::new(move |event| drop(sender.send(event))) as _), events)
    };
    let (requests, events): (Vec<_>, Vec<_>) = prompts.iter().map(request).unzip();
    let _tickets = engine.submit_all(requests).unwrap();
    let gather = |events: mpsc::Receiver<Event>| {
        let (mut cached, mut reply) = (0, Vec::new());
        for event in events {
            match event {
                Event::Started { cached_tokens } => cached = cached_tokens,
                Event::Token(generated) => reply.push(generated),
                Event::Failed(failure) => panic!("{failure:?}"),
                _ => {}
            }
        }
        (cached, reply)
    };
    events.into_iter().map(gather).collect()
}
