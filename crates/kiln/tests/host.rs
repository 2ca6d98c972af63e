//! Several models on one host, through the public API.

use futures_util::StreamExt;
use kiln::{
    Device, Event, FinishReason, GenerateOptions, Generation, Host, HostOptions, LoadError,
    LoadOptions, Model, Prompt, Sampling, Summary, Work,
};
use kiln_models::fixtures::Fixture;
use std::sync::{Mutex, MutexGuard, PoisonError};
use tempfile::TempDir;

struct Folder(TempDir);

impl Folder {
    fn of(family: &str) -> Self {
        Self::changed(family, |_| {})
    }

    fn changed(family: &str, change: impl FnOnce(&mut Fixture)) -> Self {
        let (mut fixture, folder) = (Fixture::named(family), tempfile::tempdir().unwrap());
        change(&mut fixture);
        fixture.write(folder.path());
        Self(folder)
    }

    fn name(&self) -> &str {
        self.0.path().to_str().unwrap()
    }
}

/// A ceiling is on the whole process, so these tests take turns.
fn alone() -> MutexGuard<'static, ()> {
    static PROCESS: Mutex<()> = Mutex::new(());
    PROCESS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn host(max_memory: Option<u64>) -> Host {
    let mut options = HostOptions::default();
    (options.device, options.threads, options.max_memory) = (Device::Cpu, Some(2), max_memory);
    Host::new(&options).unwrap()
}

/// So that nothing is left for a plan to give up.
fn least() -> LoadOptions {
    let mut options = LoadOptions::default();
    (options.max_context, options.max_sequences, options.prefill_tokens) = (Some(64), 1, Some(8));
    options
}

fn greedy(tokens: usize) -> GenerateOptions {
    let mut options = GenerateOptions::default();
    (options.sampling, options.max_tokens) = (Sampling::greedy(), Some(tokens));
    (options.ignore_end_tokens, options.logprobs) = (true, Some(0));
    options
}

fn start(model: &Model, options: &GenerateOptions) -> Generation {
    model.complete(&[Prompt::Text("Once upon a time".into())], None, options).unwrap()
}

#[test]
fn two_models_are_never_granted_the_same_bytes() {
    let (_alone, folder) = (alone(), Folder::of("qwen3"));
    let one = host(None).plan(folder.name(), &least(), &[]).unwrap().memory();
    let host = host(Some(one.total_bytes + 3 * one.model_bytes));
    let mut loaded = Vec::new();
    let refusal = loop {
        match host.load(folder.name(), &least()) {
            Ok(model) => loaded.push(model),
            Err(refusal) => break refusal,
        }
        assert!(host.planned_bytes() <= host.ceiling());
    };
    assert!(loaded.len() > 1 && refusal.to_string().contains("other models hold"), "{refusal}");
    assert!(
        matches!(refusal, LoadError::DoesNotFit { needed, available, .. } if needed > available)
    );
    let granted = loaded.iter().map(|model| model.memory_plan().model_bytes);
    assert_eq!(host.model_bytes(), granted.sum::<u64>());

    let plan = host.plan(folder.name(), &least(), &[]).unwrap();
    assert!(!host.has_room(&plan, &[]) && host.has_room(&plan, &loaded));
    loaded.iter().for_each(Model::shut_down);
    assert_eq!(host.model_bytes(), 0);
    assert!(host.load_planned(plan, &|_| {}).is_ok());
}

#[test]
fn a_model_that_was_loaded_without_a_host_counts_under_the_next_ones_ceiling() {
    let (_alone, folder, mut options) = (alone(), Folder::of("qwen3"), LoadOptions::default());
    options.device = Device::Cpu;
    let first = Model::load(folder.name(), &options).unwrap();
    let second = Model::load(folder.name(), &options).unwrap();
    let [first, second] = [&first, &second].map(Model::memory_plan);
    assert!(second.total_bytes >= first.total_bytes + second.model_bytes);
}

#[test]
fn models_that_share_a_host_answer_as_each_does_alone() {
    let (_alone, host) = (alone(), host(None));
    let folders = ["qwen3", "qwen3_5", "gemma4"].map(Folder::of);
    let load = |folder: &Folder| host.load(folder.name(), &least()).unwrap();
    let alone =
        folders.each_ref().map(|folder| start(&load(folder), &greedy(40)).finish().unwrap());
    let models = folders.each_ref().map(load);
    let together = models.each_ref().map(|model| start(model, &greedy(40)));
    assert_eq!(together.map(|generation| generation.finish().unwrap()), alone);
}

#[test]
fn a_stream_and_a_whole_reply_say_the_same() {
    let (_alone, folder, mut options) = (alone(), Folder::of("qwen3"), greedy(6));
    let model = host(None).load(folder.name(), &least()).unwrap();
    options.choices = 2;
    let whole = start(&model, &options).finish().unwrap();
    let mut streamed = [String::new(), String::new()];
    pollster::block_on(start(&model, &options).into_stream().for_each(|update| {
        let update = update.unwrap();
        if let Event::Text(text) = update.event {
            streamed[update.choice] += &text;
        }
        async {}
    }));
    assert_eq!(whole.iter().map(|reply| reply.text.clone()).collect::<Vec<_>>(), streamed);
    assert_eq!((&whole[1].finish_reason, whole[1].logprobs.len()), (&FinishReason::Length, 6));
}

#[test]
fn each_kind_of_failure_has_its_type_and_leaves_nothing_reserved() {
    let (_alone, host) = (alone(), host(None));
    let fail = |name: &str, options: &LoadOptions| host.load(name, options).unwrap_err();
    assert!(matches!(fail("no such model", &least()), LoadError::Unavailable(_)));
    let unknown = Folder::changed("qwen3", |it| {
        (it.config["model_type"], it.config["architectures"]) =
            ("abacus".into(), Default::default());
    });
    assert!(matches!(fail(unknown.name(), &least()), LoadError::Unsupported(_)));

    let (folder, mut wrong) = (Folder::of("qwen3"), least());
    wrong.sampling.top_p = Some(2.0);
    assert!(matches!(fail(folder.name(), &wrong), LoadError::InvalidOption(_)));
    std::fs::write(folder.0.path().join("tokenizer.json"), "{").unwrap();
    assert!(matches!(fail(folder.name(), &least()), LoadError::Unreadable(_)));
    assert_eq!(host.model_bytes(), 0);
}

#[test]
fn a_description_says_what_a_load_would_give() {
    let (_alone, folder, mut options) = (alone(), Folder::of("qwen3"), least());
    options.sampling.temperature = Some(0.25);
    let summary = Summary::of(folder.name(), &options).unwrap();
    assert_eq!((summary.work, summary.sampling.temperature), (Work::Text, 0.25));
    let host = host(Some(1_000_000_000));
    let planned = host.describe(folder.name(), &options).unwrap().memory.unwrap();
    let model = host.load(folder.name(), &options).unwrap();
    assert_eq!(model.memory_plan().model_bytes, planned.model_bytes);
    assert_eq!(model.default_options().sampling, summary.sampling);

    let cramped = self::host(Some(1)).describe(folder.name(), &options).unwrap();
    assert!(matches!(cramped.memory, Err(LoadError::DoesNotFit { .. })));
}
