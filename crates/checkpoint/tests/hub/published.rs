//! Repositories and servers as they really are.

use crate::mock::MODEL;
use crate::{SHARDS, SMALL, Setup};
use std::fs;
use std::time::{Duration, Instant};

#[test]
fn a_folder_for_each_quantization_is_named_by_its_tag() {
    let setup = Setup::new();
    let files = std::mem::take(&mut setup.mock.state().files);
    for (folder, name) in ["4bit", "8bit"]
        .iter()
        .flat_map(|folder| SHARDS.iter().chain(&SMALL).map(move |name| (folder, name)))
    {
        setup.mock.state().files.insert(format!("{folder}/{name}"), files[*name].clone());
    }
    setup.assert_fails(MODEL, "add one of :4bit, :8bit");
    setup.assert_fails("owner/model:6bit", "it has :4bit, :8bit");
    let folder = setup.hub.resolve("owner/model:4bit", &|_| {}).unwrap();
    assert!(folder.ends_with("4bit") && !folder.with_file_name("8bit").exists());
    assert_eq!(fs::read(folder.join(SHARDS[1])).unwrap(), files[SHARDS[1]]);
    assert_eq!(setup.hub.find("MODEL:4bit").unwrap(), Some(folder));
    assert!(
        setup
            .hub
            .find("modell")
            .unwrap_err()
            .to_string()
            .contains("did you mean owner/model:4bit?")
    );

    // Here the two have all their blobs in common.
    let other = setup.hub.resolve("owner/model:8bit", &|_| {}).unwrap();
    assert!(setup.hub.find("model").unwrap_err().to_string().contains("could be any of"));
    setup.hub.remove(&setup.hub.list().unwrap()[0]).unwrap();
    assert_eq!(
        Vec::from_iter(setup.hub.list().unwrap().into_iter().map(|model| model.path)),
        [other]
    );
    setup.hub.remove(&setup.hub.list().unwrap()[0]).unwrap();
    assert!(!setup.hub.cache.join("models--owner--model").exists());
}

#[test]
fn what_cannot_run_is_refused_first_with_every_reason() {
    let mut setup = Setup::new();
    setup.hub.screen = |outline| Err(outline.config().error("model_type", "is unknown"));
    let mut state = setup.mock.state();
    state.files.retain(|name, _| !["tokenizer.json", "vocab.json"].contains(&&**name));
    state.files.insert("tekken.json".into(), "{}".into());
    drop(state);
    for (quantization, word) in [
        (r#""quantization_config": {"quant_method": "fp8"}"#, "fp8"),
        (r#""quantization": {"bits": 1}"#, "not 1"),
    ] {
        let config = format!(r#"{{"model_type": "new", {quantization}}}"#);
        setup.mock.state().files.insert("config.json".into(), config.into());
        for reason in [word, "is unknown", "only tekken.json"] {
            setup.assert_fails(MODEL, reason);
        }
    }
    assert_eq!(setup.mock.transfers(SHARDS[0]), [0; 0]);
}

#[test]
fn a_rate_limit_a_silence_and_a_relative_redirect_are_outlasted() {
    let mut setup = Setup::new();
    setup.hub.connection.timeout = Duration::from_secs(2);
    setup.mock.state().hiccups = vec![
        "307 -\r\nLocation: ../revision/main",
        "429 -\r\nRateLimit: \"api\";r=0;t=2",
        "429 -\r\nRetry-After: 1",
        "",
    ];
    let start = Instant::now();
    setup.assert_resolves_whole();
    assert!(start.elapsed() >= Duration::from_secs(5));
}

#[test]
fn pull_checks_every_hash() {
    let setup = Setup::new();
    let folder = setup.resolve().unwrap();
    for name in ["tokenizer.json", "config.json"] {
        fs::write(folder.join(name), "{").unwrap();
    }
    setup.hub.pull(MODEL, &|_| {}).unwrap();
    setup.assert_resolves_whole();
}

#[test]
fn a_large_file_comes_in_pieces_and_resumes() {
    let mut setup = Setup::new();
    setup.hub.connection.piece_bytes = 300;
    setup.mock.state().cut_at = Some(1000);
    setup.assert_fails(MODEL, "interrupted at 1000 of 3200");
    setup.mock.state().cut_at = None;
    setup.assert_resolves_whole();
    let mut starts = setup.mock.transfers(SHARDS[1]);
    starts.sort_unstable();
    assert_eq!(starts, Vec::from_iter((0..3200).step_by(300)));
}
