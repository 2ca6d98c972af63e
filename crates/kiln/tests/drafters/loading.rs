//! Where a drafter is found, and what is refused.

use crate::logits::{IN_F32, worst_error};
use crate::{Case, open, text_only};
use kiln::{Device, Host, LoadError, LoadOptions, Speculation};
use kiln_checkpoint::{MTP_FILE, Mode, Package, Quantization};
use kiln_models::drafters::{MtpHead, published_for};
use kiln_models::fixtures::{self, Fixture};
use kiln_program::{FloatType, Random};
use kiln_runtime::DeviceKind;
use serde_json::{Value, json};
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

fn options(speculation: Speculation) -> LoadOptions {
    let mut options = LoadOptions::default();
    (options.device, options.speculation, options.max_sequences) = (Device::Cpu, speculation, 1);
    options
}

fn drafter_of(model: &Path, speculation: Speculation) -> Result<Option<String>, LoadError> {
    let options = options(speculation);
    Ok(Host::for_one_model(&options)?.describe(model.to_str().unwrap(), &options)?.drafter)
}

fn named(folder: &Path) -> Speculation {
    Speculation::Model(folder.display().to_string())
}

#[track_caller]
fn assert_refused(outcome: Result<Option<String>, LoadError>, words: &[&str]) {
    let message = outcome.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}

fn error_with(case: &Case, model: &Package, drafter: &Package) -> f32 {
    let built = kiln_models::build_with_drafter(model, &text_only(), drafter).unwrap();
    worst_error(case, &built.network, &*open(DeviceKind::Reference).unwrap())
}

fn side_file(model: &Package) -> Package {
    let MtpHead::Beside(side_file) = MtpHead::of(model).unwrap() else { panic!("it has none") };
    *side_file
}

/// The head's tensors in f32, with `gain` added to its norms, and its prefix replaced.
fn rewritten(case: &Case, prefix: &str, gain: f32) -> Vec<u8> {
    let (mut header, mut data) = (json!({}), Vec::new());
    for (name, recipe) in &case.tensors {
        let (start, count) = (data.len(), recipe.shape.iter().product());
        let (added, mut rounded) = (if name.contains("norm") { gain } else { 0.0 }, [0; 2]);
        for &number in Random::named(name).vector(count, recipe.mean, recipe.deviation).iter() {
            FloatType::Bf16.set(&mut rounded, 0, number);
            data.extend((FloatType::Bf16.get(&rounded, 0) + added).to_le_bytes());
        }
        header[name.replace("mtp.", prefix)] =
            json!({"dtype": "F32", "shape": recipe.shape, "data_offsets": [start, data.len()]});
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &data].concat()
}

#[test]
fn a_head_is_the_same_in_a_side_file_with_either_gains_and_in_a_repository() {
    let (case, folder) = (Case::named("qwen3_5_mtp"), tempfile::tempdir().unwrap());
    case.model.write(folder.path());
    let model = Package::open(folder.path()).unwrap();
    for gain in [0.0, 1.0] {
        fs::write(folder.path().join(MTP_FILE), rewritten(&case, "mtp.", gain)).unwrap();
        assert!(error_with(&case, &model, &side_file(&model)) < IN_F32);
    }

    let apart = tempfile::tempdir().unwrap();
    let config = json!({"model_type": "qwen3_5_mtp", "text_config": case.model.config});
    fs::write(apart.path().join("config.json"), config.to_string()).unwrap();
    let [converted, lacks_the_one] = [1.0, 0.0].map(|gain| {
        fs::write(apart.path().join("model.safetensors"), rewritten(&case, "", gain)).unwrap();
        error_with(&case, &model, &Package::open(apart.path()).unwrap())
    });
    assert!(converted < IN_F32 && lacks_the_one > 1.0, "{converted} and {lacks_the_one}");
}

/// Eight bits move a logit by a few hundredths, and a misplaced weight by about one.
#[test]
fn a_quantized_copy_keeps_its_head_beside_the_weights() {
    for case in ["qwen3_5_mtp", "qwen3_5_moe_mtp", "glm4_moe_lite_mtp"].map(Case::named) {
        let folder = tempfile::tempdir().unwrap();
        let ([model, _], out) = (case.write(folder.path()), folder.path().join("out"));
        let bits = Quantization::new(Mode::Affine, Some(8), None).unwrap();
        let go_on = |_| ControlFlow::Continue(());
        kiln_models::quantize(&Package::open(&model).unwrap(), &out, bits, &go_on).unwrap();
        let index = fs::read_to_string(out.join("model.safetensors.index.json")).unwrap();
        assert!(!index.contains("mtp") && !index.contains("eh_proj"));
        let copy = Package::open(&out).unwrap();
        let error = error_with(&case, &copy, &side_file(&copy));
        assert!(error < 0.25, "{} is off by {error}", case.name);
    }
}

#[test]
fn a_head_whose_tensors_are_gone_is_refused_or_skipped() {
    let (mut case, folder) = (Case::named("qwen3_5_mtp"), tempfile::tempdir().unwrap());
    case.model.config["mtp_num_hidden_layers"] = 1.into();
    let [model, _] = case.write(folder.path());
    assert_eq!(drafter_of(&model, Speculation::Auto).unwrap().unwrap(), "its MTP head");
    assert_eq!(drafter_of(&model, Speculation::Ngram).unwrap(), None);

    let is_left_out = |words: &[&str]| {
        assert_eq!(drafter_of(&model, Speculation::Auto).unwrap(), None);
        assert_refused(drafter_of(&model, Speculation::Mtp), words);
    };
    case.tensors.remove("mtp.norm.weight");
    case.write(folder.path());
    is_left_out(&["MTP head", "`mtp.norm.weight` is missing"]);
    case.model.write(&model);
    is_left_out(&["MTP head", "`mtp_num_hidden_layers` announces it"]);
    fs::write(model.join(MTP_FILE), &fixtures::safetensors(&case.tensors)[..5000]).unwrap();
    is_left_out(&[MTP_FILE, "cut short"]);
    fs::remove_file(model.join(MTP_FILE)).unwrap();
    Fixture::named("llama").write(&model);
    is_left_out(&["MTP head", "has none"]);
}

#[test]
fn a_drafter_for_another_model_is_refused_by_name() {
    let changed = |name, pointer: &str, value: Value, words: &[&str]| {
        let (mut case, folder) = (Case::named(name), tempfile::tempdir().unwrap());
        let [model, drafter] = case.write(folder.path());
        assert!(drafter_of(&model, named(&drafter)).unwrap().is_some());
        assert_refused(drafter_of(&drafter, Speculation::Auto), &["--speculate"]);
        *case.config.pointer_mut(pointer).unwrap() = value;
        case.write(folder.path());
        let words = [words, &[drafter.to_str().unwrap()]].concat();
        assert_refused(drafter_of(&model, named(&drafter)), &words);
    };
    changed("dflash", "/num_target_layers", json!(36), &["num_target_layers", "another model"]);
    changed("dflash", "/dflash_config/target_layer_ids", json!([0, 9]), &["target_layer_ids"]);
    changed("dflash", "/dflash_config/mask_token_id", json!(320), &["mask_token_id"]);
    changed("dflash2", "/dflash_config/conv_group_size", json!(7), &["conv_group_size"]);
    changed("gemma4_assistant", "/backbone_hidden_size", json!(1536), &["another model"]);

    let folder = tempfile::tempdir().unwrap();
    let [model, assistant] = Case::named("gemma4_assistant").write(folder.path());
    Fixture::named("llama").write(&model);
    assert_refused(drafter_of(&model, named(&assistant)), &["no Gemma assistant for Llama"]);
}

#[test]
fn published_names_leave_out_the_format() {
    let names = |name, model_type: &str| {
        let text = json!({"model_type": model_type}).to_string();
        published_for(name, &kiln_checkpoint::Config::parse(Path::new(""), &text).unwrap())
    };
    assert_eq!(
        names("mlx-community/Qwen3.5-4B-MLX-4bit@main", "qwen3_5"),
        [
            "mlx-community/Qwen3.5-4B-MTP-4bit",
            "z-lab/Qwen3.5-4B-DFlash2",
            "z-lab/Qwen3.5-4B-DFlash"
        ]
    );
    assert_eq!(names("a/gemma-4-12B-it-GGUF:Q4_0", "gemma4")[0], "google/gemma-4-12B-it-assistant");
    assert_eq!(names("a/Llama-3-8B", "llama"), [""; 0]);
}
