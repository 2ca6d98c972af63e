mod gguf;
mod mock;
mod published;

use kiln_checkpoint::hub::{Connection, Hub};
use kiln_checkpoint::{Progress, Result};
use mock::{MODEL, MockHub};
use std::cell::Cell;
use std::fs;
use std::path::PathBuf;
use std::time::Duration;
use tempfile::TempDir;

const SHARDS: [&str; 2] = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"];
const SMALL: [&str; 5] = [
    "config.json",
    "chat_template.jinja",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
    "tokenizer.json",
];
const UNNEEDED: [&str; 4] =
    ["consolidated.safetensors", "model.gguf", "onnx/model.onnx", "README.md"];
const TOKENIZER_PARTS: [&str; 2] = ["vocab.json", "merges.txt"];

struct Setup {
    mock: MockHub,
    hub: Hub,
    _cache: TempDir,
}

impl Setup {
    fn new() -> Self {
        let text = |name: &str| match name {
            "model.safetensors.index.json" => {
                serde_json::json!({"weight_map": {"a": SHARDS[0], "b": SHARDS[1]}}).to_string()
            }
            _ if name.ends_with(".json") => format!(r#"{{"model_type": "{name}"}}"#),
            _ => name.repeat(100),
        };
        let names = SHARDS.iter().chain(&SMALL).chain(&UNNEEDED).chain(&TOKENIZER_PARTS);
        let mock =
            MockHub::start(names.map(|name| (name.to_string(), text(name).into())).collect());
        let cache = tempfile::tempdir().unwrap();
        let hub = Hub {
            cache: cache.path().into(),
            lm_studio: vec![cache.path().join("lm-studio")],
            ollama: cache.path().join("ollama"),
            connection: Connection {
                endpoint: mock.endpoint.clone(),
                token: None,
                timeout: Duration::from_secs(60),
                piece_bytes: 1 << 20,
            },
            offline: false,
            screen: |_| Ok(()),
        };
        Self { mock, hub, _cache: cache }
    }

    fn resolve(&self) -> Result<PathBuf> {
        self.hub.resolve(MODEL, &|_| {})
    }

    #[track_caller]
    fn assert_resolves_whole(&self) -> PathBuf {
        let folder = self.resolve().unwrap();
        for name in SHARDS.into_iter().chain(SMALL) {
            assert_eq!(
                fs::read(folder.join(name)).unwrap(),
                self.mock.state().files[name],
                "{name}"
            );
        }
        assert_eq!(fs::read_dir(&folder).unwrap().count(), SHARDS.len() + SMALL.len());
        folder
    }

    #[track_caller]
    fn assert_fails(&self, model: &str, words: &str) {
        let message = self.hub.resolve(model, &|_| {}).unwrap_err().to_string();
        assert!(message.contains(model) && message.contains(words), "{message}");
        assert_eq!(self.hub.list().unwrap(), []);
    }
}

#[test]
fn takes_only_what_is_needed_into_hugging_faces_layout() {
    let (setup, last) = (Setup::new(), Cell::new(None));
    setup.hub.resolve(MODEL, &|progress| last.set(Some(progress))).unwrap();
    assert!(last.get().is_some_and(|Progress { done, total }| done == total && total > 6400));

    let (root, commit) = (setup.hub.cache.join("models--owner--model"), "a".repeat(40));
    let folder = setup.assert_resolves_whole();
    assert_eq!(folder, root.join("snapshots").join(&commit));
    assert_eq!(fs::read_to_string(root.join("refs/main")).unwrap(), commit);
    assert!(fs::read_link(folder.join(SHARDS[0])).unwrap().starts_with("../../blobs"));
    let listed = setup.hub.list().unwrap();
    assert_eq!(
        listed.iter().map(|model| (&*model.name, &model.path)).collect::<Vec<_>>(),
        [(MODEL, &folder)]
    );
}

#[test]
fn a_cached_model_needs_no_network() {
    let mut setup = Setup::new();
    setup.hub.offline = true;
    setup.assert_fails(MODEL, "HF_HUB_OFFLINE");
    assert!(setup.mock.state().requests.is_empty());

    setup.hub.offline = false;
    let folder = setup.resolve().unwrap();
    setup.mock.state().requests.clear();
    assert_eq!(setup.resolve().unwrap(), folder);
    assert_eq!(setup.hub.resolve(&format!("{MODEL}@{}", "a".repeat(40)), &|_| {}).unwrap(), folder);
    assert!(setup.mock.state().requests.is_empty());
}

#[test]
fn a_snapshot_that_lacks_files_is_completed() {
    let setup = Setup::new();
    for name in [SHARDS[1], "tokenizer.json"] {
        fs::remove_file(setup.resolve().unwrap().join(name).canonicalize().unwrap()).unwrap();
        setup.assert_resolves_whole();
    }
    assert_eq!(setup.mock.transfers(SHARDS[0]), [0]);
}

#[test]
fn pull_mends_a_file_that_was_damaged_on_disk() {
    let setup = Setup::new();
    fs::write(setup.resolve().unwrap().join(SHARDS[1]), [0; 3200]).unwrap();
    setup.hub.pull(MODEL, &|_| {}).unwrap();
    setup.assert_resolves_whole();
    assert_eq!(SHARDS.map(|shard| setup.mock.transfers(shard).len()), [1, 2]);
}

#[test]
fn a_tokenizer_comes_without_its_weights() {
    let mut setup = Setup::new();
    let folder = setup.hub.resolve_tokenizer(MODEL, &|_| {}).unwrap();
    assert!(folder.join("tokenizer.json").exists() && !folder.join(SHARDS[0]).exists());
    setup.hub.offline = true;
    assert_eq!(setup.hub.resolve_tokenizer(MODEL, &|_| {}).unwrap(), folder);
    setup.assert_fails(MODEL, "not wholly");
}

#[test]
fn a_vocabulary_and_merges_stand_in_for_a_missing_tokenizer() {
    let setup = Setup::new();
    setup.mock.state().files.remove("tokenizer.json");
    let folder = setup.resolve().unwrap();
    assert!(TOKENIZER_PARTS.iter().all(|name| folder.join(name).exists()));
    setup.mock.state().requests.clear();
    assert_eq!(setup.resolve().unwrap(), folder);
    assert!(setup.mock.state().requests.is_empty());
}

#[test]
fn pull_follows_the_branch_and_keeps_unchanged_files() {
    let setup = Setup::new();
    setup.resolve().unwrap();
    setup.mock.state().commit = "b".repeat(40);
    setup.mock.state().files.insert(SHARDS[1].into(), b"newer".into());
    setup.hub.pull(MODEL, &|_| {}).unwrap();
    assert!(setup.assert_resolves_whole().ends_with("b".repeat(40)));
    assert_eq!(setup.mock.transfers(SHARDS[0]), [0]);
}

#[test]
fn an_interrupted_download_resumes_and_never_passes_for_complete() {
    for ignores_ranges in [false, true] {
        let setup = Setup::new();
        setup.mock.state().cut_at = Some(1000);
        setup.assert_fails(MODEL, "interrupted at 1000 of 3200");
        let mut state = setup.mock.state();
        (state.cut_at, state.ignores_ranges, state.requests) = (None, ignores_ranges, Vec::new());
        drop(state);
        setup.assert_resolves_whole();
        assert_eq!(setup.mock.transfers(SHARDS[0]), [1000]);
    }
}

#[test]
fn corrupt_bytes_are_never_kept() {
    let setup = Setup::new();
    setup.mock.state().corrupts = true;
    setup.assert_fails(MODEL, "corrupt");
    // This leaves a corrupt start for the next run to resume from.
    setup.mock.state().cut_at = Some(1000);
    setup.assert_fails(MODEL, "interrupted");
    setup.mock.state().cut_at = None;
    setup.mock.state().corrupts = false;
    setup.assert_resolves_whole();
}

#[test]
fn downloads_at_the_same_time_fetch_each_file_once() {
    let setup = Setup::new();
    std::thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| setup.assert_resolves_whole()))
    });
    assert_eq!(SHARDS.map(|shard| setup.mock.transfers(shard)), [[0], [0]]);
}

#[test]
fn a_gated_model_needs_the_token_and_the_store_never_sees_it() {
    let mut setup = Setup::new();
    setup.mock.state().gate = Some("secret".into());
    setup.assert_fails(MODEL, "gated");
    setup.hub.connection.token = Some("secret".into());
    setup.assert_resolves_whole();
    let state = setup.mock.state();
    assert!(
        state
            .requests
            .iter()
            .all(|request| request.token.is_none() || !request.path.starts_with("/store"))
    );
}

#[test]
fn what_cannot_be_had_gets_its_cause() {
    let mut setup = Setup::new();
    setup.assert_fails("owner/other", "not found");
    setup.assert_fails("owner/model@v9", "revision `v9`");
    for name in ["model", "./model", "owner/model@../..", "/no/such/folder"] {
        setup.assert_fails(name, "no such folder");
    }
    setup.hub.screen = |outline| Err(outline.config().error("model_type", "is unknown"));
    setup.assert_fails(MODEL, "`model_type` is unknown");
    assert_eq!(setup.mock.transfers(SHARDS[0]), [0; 0]);
    setup.mock.state().files.retain(|name, _| name.ends_with(".gguf"));
    setup.assert_fails(MODEL, "is no GGUF file");
}
