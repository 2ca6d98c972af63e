//! What cannot be run as it was meant stops the load, with its name.

use crate::{assert_mentions, folder_of, load, load_folder};
use kiln_checkpoint::Package;
use kiln_models::Options;
use kiln_models::fixtures::Fixture;
use serde_json::{Value, json};
use std::fs;

#[test]
fn unsupported_and_malformed_options_are_named() {
    for (name, key, value, word) in [
        ("llama", "model_type", json!("mamba"), "mamba"),
        ("llama", "hidden_act", json!("xielu"), "xielu"),
        ("llama", "rope_scaling", json!({"type": "dynamic", "factor": 2}), "dynamic"),
        ("llama", "rope_scaling", json!({"rope_type": "llama3"}), "factor"),
        ("llama", "partial_rotary_factor", json!(0.5), "not supported"),
        ("llama", "layer_types", json!(["full_attention", "chunked_attention"]), "chunked"),
        ("llama", "layer_types", json!(["full_attention"]), "num_hidden_layers"),
        ("llama", "num_key_value_heads", json!(3), "divide"),
        ("llama", "hidden_size", json!("wide"), "whole number"),
        ("llama", "quantization_config", json!({"quant_method": "awq", "bits": 4}), "awq"),
        ("llama", "quantization", json!({"bits": 7, "group_size": 64}), "not 7"),
        ("llama", "quantization", json!({"bits": 4, "mode": "int4"}), "int4"),
        ("llama", "per_layer_config", json!({"1": {"head_dim": 8}}), "not supported"),
        ("qwen3_5", "output_gate_type", json!("sigmoid"), "sigmoid"),
        ("deepseek_v3", "n_group", json!(5), "divide"),
        ("mistral", "sliding_window", json!(0), "above 0"),
        ("deepseek_v2", "topk_method", json!("noaux_tc"), "noaux_tc"),
        ("deepseek_v3", "scoring_func", json!("softmax"), "softmax"),
        ("qwen3_moe", "num_experts_per_tok", json!(99), "99"),
    ] {
        let mut fixture = Fixture::named(name);
        fixture.config[key] = value;
        assert_mentions(load(&fixture), &["config.json", key, word]);
    }
}

#[test]
fn no_value_of_any_field_panics() {
    fn pointers(value: &Value, prefix: &str) -> Vec<String> {
        let fields =
            value.as_object().into_iter().flatten().filter(|(key, _)| *key != "vision_config");
        let own = fields.map(|(key, value)| (format!("{prefix}/{key}"), value));
        own.flat_map(|(pointer, value)| [pointers(value, &pointer), vec![pointer]].concat())
            .collect()
    }
    let mut refused = 0;
    for name in Fixture::names().iter().filter(|name| !name.ends_with("_mlx")) {
        let fixture = Fixture::named(name);
        let folder = folder_of(&fixture);
        for pointer in pointers(&fixture.config, "") {
            for value in [json!(0), json!(1), json!(1e30), json!([])] {
                let mut config = fixture.config.clone();
                *config.pointer_mut(&pointer).unwrap() = value;
                fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
                refused += usize::from(load_folder(folder.path()).is_err());
            }
        }
    }
    assert!(refused > 1000, "only {refused} were refused");
}

#[test]
fn a_faulty_tensor_is_named() {
    const NAME: &str = "model.layers.1.mlp.up_proj.weight";
    let changed = |change: &dyn Fn(&mut Fixture)| {
        let mut fixture = Fixture::named("llama");
        change(&mut fixture);
        load(&fixture)
    };
    assert_mentions(changed(&|f| _ = f.tensors.remove(NAME)), &[NAME, "missing"]);
    assert_mentions(
        changed(&|f| f.tensors.get_mut(NAME).unwrap().shape = vec![7, 64]),
        &[NAME, "[7, 64]"],
    );
    assert_mentions(
        changed(&|f| f.tensors.get_mut(NAME).unwrap().dtype = "F8_E4M3".into()),
        &[NAME, "F8_E4M3"],
    );
    let extra = "model.layers.1.mlp.up_proj.bias";
    assert_mentions(
        changed(&|f| _ = f.tensors.insert(extra.into(), f.tensors[NAME].clone())),
        &[extra, "not used"],
    );
    assert_mentions(
        changed(&|f| f.config["num_hidden_layers"] = 1.into()),
        &["model.layers.1.", "not used"],
    );
}

#[test]
fn a_weight_that_is_not_finite_is_named_when_it_is_read() {
    for (family, name) in [
        ("llama", "model.layers.1.mlp.up_proj.weight"),
        ("llama", "model.norm.weight"),
        ("lfm2_mlx", "model.layers.0.feed_forward.w2.scales"),
        ("qwen3_moe", "model.layers.0.mlp.experts.1.up_proj.weight"),
    ] {
        for number in [f32::NAN, f32::NEG_INFINITY] {
            let mut fixture = Fixture::named(family);
            fixture.tensors.get_mut(name).expect(name).mean = number;
            let read_all = |model: kiln_models::Model| {
                let matrices = model.network.matrices();
                Ok(matrices
                    .iter()
                    .try_for_each(|matrix| matrix.read(0..matrix.rows()).map(drop))?)
            };
            let module = name.rsplit_once('.').unwrap().0;
            assert_mentions(load(&fixture).and_then(read_all), &[module, "corrupt"]);
        }
    }
}

#[test]
fn codes_have_the_bits_that_their_shapes_imply() {
    let mut fixture = Fixture::named("lfm2_mlx");
    fixture.config["quantization"] = json!({"bits": 8, "group_size": 32});
    assert!(crate::error_of(&fixture, &load(&fixture).unwrap()) < 1e-3);
    fixture.tensors.get_mut("model.embed_tokens.weight").unwrap().shape[1] -= 1;
    assert_mentions(load(&fixture), &["model.embed_tokens.weight", "affine8g32"]);
    fixture.config["quantization"] = Value::Null;
    assert_mentions(load(&fixture), &["model.embed_tokens.weight", "no `quantization`"]);
}

#[test]
fn a_damaged_file_is_named() {
    let fixture = Fixture::named("llama");
    let (folder, whole) = (folder_of(&fixture), fixture.safetensors());
    let garbled = [&whole[..20], &[0xff; 4], &whole[24..]].concat();
    let (padded, huge_header) = ([&whole[..], &[0]].concat(), [&[0xff; 8], &whole[8..]].concat());
    for bytes in
        [&whole[..0], &whole[..100], &whole[..whole.len() - 1], &garbled, &padded, &huge_header]
    {
        fs::write(folder.path().join("model.safetensors"), bytes).unwrap();
        assert_mentions(load_folder(folder.path()), &["model.safetensors", "cut short or corrupt"]);
    }
    fs::write(folder.path().join("model.safetensors"), "version https://git-lfs").unwrap();
    assert_mentions(load_folder(folder.path()), &["git lfs pull"]);
    fs::rename(folder.path().join("model.safetensors"), folder.path().join("model.gguf")).unwrap();
    assert_mentions(load_folder(folder.path()), &["model.gguf", "git lfs pull"]);
    fs::remove_file(folder.path().join("model.gguf")).unwrap();
    fs::write(folder.path().join("config.json"), "{").unwrap();
    assert_mentions(load_folder(folder.path()), &["config.json", "JSON"]);
}

#[test]
fn a_context_past_the_model_gives_both_lengths() {
    let package = Package::open(folder_of(&Fixture::named("llama")).path()).unwrap();
    let options = Options { max_context: Some(5000), ..Options::default() };
    assert_mentions(kiln_models::build(&package, &options), &["5000", "4096"]);
}
