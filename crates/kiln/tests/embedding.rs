//! Tiny embedders and rerankers, as `scripts/make_embedding_fixtures.py` recorded them.

use kiln::{Device, EmbedOptions, Error, LoadOptions, Model, Prompt};
use kiln_models::fixtures::write_recorded;
use serde_json::{Value, json};

const FAMILIES: [&str; 2] = ["bert", "xlm-roberta"];

/// For sums of f32 in another order, and for the 11 bits of the CPU's f16 cache.
const DEVICES: [(Device, f32); 2] = [(Device::Reference, 1e-4), (Device::Cpu, 5e-3)];

fn fixture(name: &str) -> (Value, Vec<String>) {
    let path = format!("{}/fixtures/embedding/{name}.json", env!("CARGO_MANIFEST_DIR"));
    let fixture: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
    let texts = serde_json::from_value(fixture["texts"].clone()).unwrap();
    (fixture, texts)
}

fn load(fixture: &Value, device: Device) -> Result<Model, Error> {
    let (folder, mut options) = (tempfile::tempdir().unwrap(), LoadOptions::default());
    std::fs::create_dir(folder.path().join("1_Pooling")).unwrap();
    write_recorded(fixture, folder.path());
    (options.device, options.threads) = (device, Some(2));
    Model::load(folder.path().to_str().unwrap(), &options)
}

fn pool_by(fixture: &mut Value, pooling: Value) {
    let module = json!({"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"});
    fixture["files"]["modules.json"] = json!([module]);
    fixture["files"]["1_Pooling/config.json"] = pooling;
}

fn assert_near(found: &[f32], expected: &Value, tolerance: f32) {
    let expected: Vec<f32> = serde_json::from_value(expected.clone()).unwrap();
    let is_near = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < tolerance);
    assert!(is_near && found.len() == expected.len(), "{found:?}, not {expected:?}");
}

#[test]
fn each_pooling_gives_transformers_vectors() {
    let mut options = EmbedOptions::default();
    options.dimensions = Some(8);
    for (mut fixture, texts) in FAMILIES.map(fixture) {
        let texts: Vec<_> = texts.into_iter().map(Prompt::Text).collect();
        for (mode, pooling) in [
            ("cls", json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false})),
            ("mean", json!({"pooling_mode_mean_tokens": true})),
            ("max", json!({"pooling_mode": "max"})),
            ("lasttoken", json!({"pooling_mode": "lasttoken"})),
        ] {
            pool_by(&mut fixture, pooling);
            for (device, tolerance) in DEVICES {
                let batch = load(&fixture, device).unwrap().embed(&texts, &options).unwrap();
                assert_near(
                    &batch.finish().unwrap().concat(),
                    &fixture["answers"][mode],
                    tolerance,
                );
            }
        }
    }
}

#[test]
fn rerankers_give_transformers_scores() {
    for (fixture, texts) in FAMILIES.map(|family| fixture(&format!("{family}_reranker"))) {
        for (device, tolerance) in DEVICES {
            let (model, query) =
                (load(&fixture, device).unwrap(), fixture["query"].as_str().unwrap());
            let scores = model.rerank(query, &texts).unwrap().finish().unwrap();
            assert_near(&scores, &fixture["answers"]["scores"], tolerance);
        }
    }
}

#[test]
fn what_would_give_plausible_but_wrong_vectors_is_refused() {
    let (mut fixture, _) = fixture("xlm-roberta");
    let model = load(&fixture, Device::Cpu).unwrap();
    let long = model.embed(&[Prompt::Text("a ".repeat(37))], &EmbedOptions::default());
    assert!(matches!(long, Err(Error::PromptTooLong { tokens: 39, limit: 38, .. })));
    assert!(model.rerank("a", &["b"]).is_err());
    assert!(model.complete(&[Prompt::Text("a".into())], None, &model.default_options()).is_err());

    let refusal = |fixture: &Value| load(fixture, Device::Cpu).unwrap_err().to_string();
    pool_by(&mut fixture, json!({"pooling_mode_cls_token": true, "pooling_mode_max_tokens": true}));
    assert!(refusal(&fixture).contains("pooling_mode"));
    fixture["files"]["modules.json"][0]["type"] = json!("sentence_transformers.models.Dense");
    assert!(refusal(&fixture).contains("Dense"));
}
