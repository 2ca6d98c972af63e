//! Each family against the answers of transformers and mlx-lm.

use crate::{error_of, folder_of, load};
use kiln_checkpoint::Package;
use kiln_cpu::CpuDevice;
use kiln_models::Options;
use kiln_models::fixtures::{Fixture, Recipe, run};
use kiln_program::op::Op;
use kiln_program::{Network, Pool};
use serde_json::json;

/// In nats. Two f32 computations of one model differ by about a hundredth of this.
const TOLERANCE: f32 = 0.001;

#[track_caller]
fn assert_matches(fixture: &Fixture) {
    let error = error_of(fixture, &load(fixture).unwrap());
    assert!(error < TOLERANCE, "off by {error}");
}

#[test]
fn every_fixture_matches_its_reference() {
    let check = |name: String| {
        let fixture = Fixture::named(&name);
        match load(&fixture).map(|model| error_of(&fixture, &model)) {
            Ok(error) if error < TOLERANCE => None,
            outcome => Some(format!("{name}: {outcome:?}")),
        }
    };
    let names = Fixture::names();
    assert!(names.len() > 20);
    assert_eq!(names.into_iter().filter_map(check).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn every_fixture_matches_its_reference_on_the_cpu() {
    let device = CpuDevice::new(Some(2));
    let check = |name: String| {
        let fixture = Fixture::named(&name);
        let network = load(&fixture).unwrap().network;
        let found = run::score(&device, &network, &fixture.tokens);
        let mut gaps =
            Vec::from_iter(found.iter().zip(&fixture.logprobs).map(|(a, b)| (a - b).abs()));
        gaps.sort_by(f32::total_cmp);
        let quantized = network.matrices().iter().any(|matrix| matrix.format().bits() <= 8);
        let routes = network.programs[0].nodes.iter().any(|node| matches!(node.op, Op::Route(_)));
        // In nats. The cache is f16. Beside quantized weights the activations are 8 bits, which
        // can tip a near tie between experts, and so move a few tokens by any amount.
        let (gap, tolerance) = match (quantized, routes) {
            (false, _) => (gaps[gaps.len() - 1], 0.005),
            (true, false) => (gaps[gaps.len() - 1], 0.1),
            (true, true) => (gaps[gaps.len() / 2], 0.05),
        };
        let close = gap < tolerance && gaps.iter().all(|gap| gap.is_finite());
        (!close).then(|| format!("{name} is off by {gap} nats\n"))
    };
    let failures: String = Fixture::names().into_iter().filter_map(check).collect();
    assert!(failures.is_empty(), "{failures}");
}

#[test]
fn a_text_model_loads_without_its_tower() {
    for name in ["qwen3_5_moe", "gemma3_multimodal", "gemma4"] {
        let mut fixture = Fixture::named(name);
        let all = fixture.tensors.len();
        fixture
            .tensors
            .retain(|name, _| name.contains("language_model") || name.contains("lm_head"));
        assert!(fixture.tensors.len() < all);
        assert_matches(&fixture);
    }
}

#[test]
fn known_extras_are_left_unread() {
    let extra = Recipe { dtype: "BF16".into(), shape: vec![4], mean: 0.0, deviation: 1.0 };
    for (name, tensor) in [
        ("qwen3_next", "mtp.fc.weight"),
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq"),
        ("gemma4", "model.language_model.layers.3.self_attn.k_proj.weight"),
        ("glm4_moe_lite", "model.layers.2.eh_proj.weight"),
    ] {
        let mut fixture = Fixture::named(name);
        fixture.config["num_nextn_predict_layers"] = 1.into();
        fixture.tensors.insert(tensor.into(), extra.clone());
        assert_matches(&fixture);
    }
}

#[test]
fn a_stored_head_overrules_a_tie_only_if_it_differs() {
    let mut fixture = Fixture::named("llama");
    let mut matrices = |deviation| {
        let embeddings = fixture.tensors.get_mut("model.embed_tokens.weight").unwrap();
        embeddings.deviation = deviation;
        let head = embeddings.clone();
        fixture.tensors.insert("lm_head.weight".into(), head);
        load(&fixture).unwrap().network.matrices().len()
    };
    // With no deviation, the two tensors are equal despite their names.
    assert_eq!(matrices(0.0) + 1, matrices(0.1));
}

fn with_context(fixture: &Fixture, max_context: Option<usize>) -> (usize, Network) {
    let package = Package::open(folder_of(fixture).path()).unwrap();
    let model =
        kiln_models::build(&package, &Options { max_context, ..Options::default() }).unwrap();
    (model.context_length, model.network)
}

#[test]
fn longrope_takes_its_long_factors_only_when_asked_for_more_context() {
    let fixture = Fixture::named("phi3");
    for (asked, length, factors) in [(None, 256, "short_factor"), (Some(257), 257, "long_factor")] {
        let (context, network) = with_context(&fixture, asked);
        let rope = network.programs[0].nodes.iter().find_map(|node| match &node.op {
            Op::Attention(op) => op.rope.clone(),
            _ => None,
        });
        let factor = fixture.config["rope_scaling"][factors][0].as_f64().unwrap();
        assert_eq!(
            (context, rope.unwrap().rotations[0].frequency),
            (length, (1.0 / factor) as f32)
        );
    }
}

#[test]
fn yarn_stretches_the_context() {
    let mut fixture = Fixture::named("qwen3");
    fixture.config["rope_scaling"] =
        json!({"type": "yarn", "factor": 4, "original_max_position_embeddings": 4096});
    assert_eq!(with_context(&fixture, None).0, 16384);
}

#[test]
fn a_window_that_covers_the_context_is_none() {
    let fixture = Fixture::named("mistral");
    let window = fixture.config["sliding_window"].as_u64().unwrap() as usize;
    assert_eq!(with_context(&fixture, Some(window + 1)).1.pools, [Pool::Window(window)]);
    assert_eq!(with_context(&fixture, Some(window)).1.pools, [Pool::Full]);
}
