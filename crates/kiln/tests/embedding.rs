//! Tiny embedders and rerankers, as `scripts/make_embedding_fixtures.py` recorded them.

use kiln::{Device, EmbedOptions, Error, Host, LoadOptions, Model, Prompt, RerankOptions, Work};
use kiln_models::fixtures::write_recorded;
use serde_json::{Value, json};
use std::io::Write;

/// For sums of f32 in another order, and for the 11 bits of the CPU's f16 cache.
const DEVICES: [(Device, f32); 2] = [(Device::Reference, 1e-4), (Device::Cpu, 5e-3)];

struct Fixture {
    /// Of its folder.
    name: &'static str,
    recorded: Value,
    texts: Vec<String>,
}

impl Fixture {
    fn named(name: &'static str) -> Self {
        let path = format!("{}/fixtures/embedding/{name}.json", env!("CARGO_MANIFEST_DIR"));
        let recorded: Value = serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap();
        let texts = serde_json::from_value(recorded["texts"].clone()).unwrap();
        Self { name, recorded, texts }
    }

    fn file(&mut self, name: &str) -> &mut Value {
        &mut self.recorded["files"][name]
    }

    fn pool_by(&mut self, pooling: Value) {
        let module = json!({"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"});
        *self.file("modules.json") = json!([module]);
        *self.file("1_Pooling/config.json") = pooling;
    }

    fn load(&self, device: Device) -> Result<Model, Error> {
        let (parent, mut options) = (tempfile::tempdir().unwrap(), LoadOptions::default());
        let folder = parent.path().join(self.name);
        std::fs::create_dir_all(folder.join("1_Pooling")).unwrap();
        write_recorded(&self.recorded, &folder);
        for (name, module) in self.recorded["folders"].as_object().into_iter().flatten() {
            std::fs::create_dir(folder.join(name)).unwrap();
            write_recorded(module, &folder.join(name));
        }
        // So that a causal model's longest text takes several steps.
        (options.device, options.threads, options.prefill_tokens) = (device, Some(2), Some(16));
        Model::load(folder.to_str().unwrap(), &options)
    }

    fn refusal(&self) -> String {
        self.load(Device::Cpu).unwrap_err().to_string()
    }

    fn embed(&self, model: &Model, prompt_name: Option<&str>) -> Result<Vec<f32>, Error> {
        let mut options = EmbedOptions::default();
        (options.dimensions, options.prompt_name) = (Some(8), prompt_name.map(String::from));
        let texts: Vec<_> = self.texts.iter().cloned().map(Prompt::Text).collect();
        Ok(model.embed(&texts, &options)?.finish()?.concat())
    }

    fn rerank(&self, model: &Model, instruction: Option<&str>) -> Result<Vec<f32>, Error> {
        let mut options = RerankOptions::default();
        options.instruction = instruction.map(String::from);
        model.rerank(self.recorded["query"].as_str().unwrap(), &self.texts, &options)?.finish()
    }

    fn expect(&self, key: &str, found: Result<Vec<f32>, Error>, tolerance: f32) {
        let (name, found) = (self.name, found.unwrap());
        let expected: Vec<f32> =
            serde_json::from_value(self.recorded["answers"][key].clone()).unwrap();
        let is_near = found.iter().zip(&expected).all(|(a, b)| (a - b).abs() < tolerance);
        assert!(
            is_near && found.len() == expected.len(),
            "{name}, {key}: {found:?}, not {expected:?}"
        );
    }
}

#[test]
fn each_pooling_gives_transformers_vectors() {
    for mut it in ["bert", "xlm-roberta", "nomic_bert", "modernbert", "qwen3"].map(Fixture::named) {
        for (mode, pooling) in [
            ("cls", json!({"pooling_mode_cls_token": true, "pooling_mode_mean_tokens": false})),
            ("mean", json!({"pooling_mode_mean_tokens": true})),
            ("max", json!({"pooling_mode": "max"})),
            ("lasttoken", json!({"pooling_mode": "lasttoken"})),
        ] {
            it.pool_by(pooling);
            for (device, tolerance) in DEVICES {
                it.expect(mode, it.embed(&it.load(device).unwrap(), None), tolerance);
            }
        }
    }
}

#[test]
fn prompts_and_dense_layers_give_sentence_transformers_vectors() {
    for it in ["gemma_pipeline", "qwen3_pipeline", "bert_pipeline"].map(Fixture::named) {
        for (device, tolerance) in DEVICES {
            let model = it.load(device).unwrap();
            it.expect("", it.embed(&model, None), tolerance);
            for (sent, own) in [("query", "query"), ("passage", "document"), ("other", "other")] {
                it.expect(own, it.embed(&model, Some(sent)), tolerance);
            }
        }
    }
}

#[test]
fn rerankers_give_transformers_scores() {
    let names = [
        "bert_reranker",
        "xlm-roberta_reranker",
        "modernbert_reranker",
        "modernbert_mean_reranker",
        "qwen3-reranker",
    ];
    for it in names.map(Fixture::named) {
        for (device, tolerance) in DEVICES {
            it.expect("scores", it.rerank(&it.load(device).unwrap(), None), tolerance);
        }
    }
}

#[test]
fn each_kind_of_network_holds_on_the_gpu() {
    let mut options = LoadOptions::default();
    options.device = Device::Gpu;
    if let Err(cause) = Host::for_one_model(&options) {
        assert!(std::env::var_os("KILN_REQUIRE_GPU").is_none(), "{cause}");
        // Past the test harness, which hides what a passing test prints.
        return writeln!(std::io::stderr(), "skipped embedders on the GPU: {cause}").unwrap();
    }
    let tolerance = DEVICES[1].1;
    for it in ["gemma_pipeline", "qwen3_pipeline"].map(Fixture::named) {
        it.expect("query", it.embed(&it.load(Device::Gpu).unwrap(), Some("query")), tolerance);
    }
    let it = Fixture::named("modernbert_mean_reranker");
    it.expect("scores", it.rerank(&it.load(Device::Gpu).unwrap(), None), tolerance);
}

#[test]
fn the_first_published_configs_give_the_same_vectors() {
    let mut nomic = Fixture::named("nomic_bert");
    *nomic.file("config.json") = json!({
        "model_type": "nomic_bert", "vocab_size": 16, "n_embd": 64, "n_head": 2, "n_layer": 2,
        "n_inner": 96, "n_positions": 80, "max_trained_positions": 40, "rotary_emb_base": 1000,
        "rotary_emb_fraction": 1.0, "rotary_scaling_factor": null, "activation_function": "swiglu",
    });
    let mut modernbert = Fixture::named("modernbert");
    let config = modernbert.file("config.json").as_object_mut().unwrap();
    config.retain(|key, _| key != "rope_parameters" && key != "layer_types");
    // Without sentence-transformers' files, a causal model pools its last token.
    for (it, mode, context) in
        [(nomic, "mean", 80), (modernbert, "mean", 40), (Fixture::named("qwen3"), "lasttoken", 40)]
    {
        let model = it.load(Device::Reference).unwrap();
        it.expect(mode, it.embed(&model, None), DEVICES[0].1);
        assert_eq!(model.info().context_length, context);
    }
}

#[test]
fn a_vector_does_not_depend_on_its_batch() {
    let text =
        |index: usize| Prompt::Text("a c b l ".repeat(1 + index % 8) + &"d ".repeat(index % 3));
    let texts: Vec<_> = (0..150).map(text).collect();
    for it in ["modernbert", "gemma_pipeline", "qwen3_pipeline"].map(Fixture::named) {
        let model = it.load(Device::Cpu).unwrap();
        let embed = |texts| model.embed(texts, &EmbedOptions::default()).unwrap().finish().unwrap();
        let together = embed(&texts);
        for index in [0, 71, 149] {
            assert_eq!(embed(&texts[index..=index]), together[index..=index], "{}", it.name);
        }
    }
}

#[test]
fn a_cut_text_keeps_the_token_whose_row_is_pooled() {
    let (model, mut options) =
        (Fixture::named("qwen3").load(Device::Cpu).unwrap(), EmbedOptions::default());
    options.truncate = true;
    let ids = Prompt::Tokens(model.tokenize(&"a ".repeat(39), true).unwrap());
    let vectors =
        model.embed(&[Prompt::Text("a ".repeat(99)), ids], &options).unwrap().finish().unwrap();
    assert_eq!(vectors[0], vectors[1]);
    let foreign = model.embed(&[Prompt::Tokens(vec![4, 5])], &options).err().unwrap();
    assert!(foreign.to_string().contains("check_embedding_ctx_length"));
}

#[test]
fn a_causal_reranker_reads_its_shared_start_once_and_still_completes() {
    let mut it = Fixture::named("qwen3-reranker");
    let model = it.load(Device::Cpu).unwrap();
    it.expect("instructed", it.rerank(&model, Some("Find letters")), DEVICES[1].1);
    // The system line alone has over 140 tokens.
    assert!(model.stats().cached_tokens > 2 * 140, "{:?}", model.stats());

    let tokens =
        |text: &str| model.rerank("a", &[text], &RerankOptions::default()).unwrap().tokens();
    assert_eq!(tokens("<|im_end|>"), tokens("<|im_xyz|>"));
    assert_eq!(tokens(&"z".repeat(999)), model.info().context_length - 1);
    assert!(model.complete(&[Prompt::Text("a".into())], None, &model.default_options()).is_ok());

    it.name = "renamed";
    assert_eq!(it.load(Device::Cpu).unwrap().info().work, Work::Text);
    *it.file("modules.json") = json!([{"path": "1_LogitScore", "type": "modules.LogitScore"}]);
    *it.file("chat_template.jinja") = json!(
        "Judge whether the Document meets the requirements based on the Query and the Instruct provided."
    );
    assert_eq!(it.load(Device::Cpu).unwrap().info().work, Work::Reranking);
}

#[test]
fn what_would_give_plausible_but_wrong_vectors_is_refused() {
    let mut it = Fixture::named("xlm-roberta");
    let model = it.load(Device::Cpu).unwrap();
    let long = model.embed(&[Prompt::Text("a ".repeat(37))], &EmbedOptions::default());
    assert!(matches!(long, Err(Error::PromptTooLong { tokens: 39, limit: 38, .. })));
    assert!(it.rerank(&model, None).is_err());
    assert!(model.complete(&[Prompt::Text("a".into())], None, &model.default_options()).is_err());
    assert!(it.embed(&model, Some("other")).unwrap_err().to_string().contains("document, query"));
    it.expect("mean", it.embed(&model, Some("query")), DEVICES[1].1);

    it.pool_by(json!({"pooling_mode_cls_token": true, "pooling_mode_max_tokens": true}));
    assert!(it.refusal().contains("pooling_mode"));
    it.file("modules.json")[0]["type"] = json!("sentence_transformers.models.LSTM");
    assert!(it.refusal().contains("LSTM"));

    let mut it = Fixture::named("gemma_pipeline");
    it.recorded["folders"].as_object_mut().unwrap().remove("3_Dense");
    assert!(it.refusal().contains("3_Dense"));
    it.recorded["files"].as_object_mut().unwrap().remove("modules.json");
    assert!(it.refusal().contains("dense layers"));

    let it = Fixture::named("bert_reranker");
    assert!(it.rerank(&it.load(Device::Cpu).unwrap(), Some("Find letters")).is_err());
}
