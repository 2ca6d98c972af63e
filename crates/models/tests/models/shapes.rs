//! Bare shapes with random weights, as benchmarks use them.

use kiln_checkpoint::Package;
use kiln_models::Options;
use kiln_models::fixtures::Fixture;
use kiln_models::fixtures::run::Runner;
use kiln_program::op::Op;
use kiln_program::reference::ReferenceDevice;
use kiln_program::{Network, ProgramId};
use serde_json::{Value, json};
use std::collections::HashSet;

fn shape(name: &str) -> Value {
    let path = format!("{}/../../shapes/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn network_of(config: &Value) -> Network {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, config.to_string()).unwrap();
    let package = Package::random(file.path()).unwrap();
    kiln_models::build(&package, &Options::default()).unwrap().network
}

/// The published models have 0.6, 8.2 and 34.7 billion weights, not counting towers.
#[test]
fn the_benchmark_shapes_have_their_real_sizes_at_four_bits() {
    for (name, billions) in [("dense-0.6b", 0.596), ("dense-8b", 8.19), ("hybrid-35b-a3b", 34.66)] {
        let bytes: u64 =
            network_of(&shape(name)).matrices().iter().map(|matrix| matrix.bytes()).sum();
        let bits_a_weight = 8.0 * bytes as f64 / (billions * 1e9);
        assert!((bits_a_weight - 4.5).abs() < 0.01, "{name}: {bits_a_weight}");
    }
}

/// The published model has 31.6 billion weights.
#[test]
fn the_mamba_shape_has_its_real_size() {
    let network = network_of(&shape("mamba-30b-a3b"));
    let weights: usize = network.matrices().iter().map(|it| it.rows() * it.columns()).sum();
    assert_eq!((weights as f64 / 1e8).round(), 316.0);
}

/// Qwen3-8B's published Q4_K_M file has 5.03 GB, of which 26% are Q6_K.
#[test]
fn the_q4_k_m_shape_has_the_size_of_the_file() {
    let network = network_of(&shape("dense-8b-q4_k_m"));
    let bytes: u64 = network.matrices().iter().map(|matrix| matrix.bytes()).sum();
    assert!((bytes as f64 / 5.03e9 - 1.0).abs() < 0.005, "{bytes}");
}

#[test]
fn a_dense_layer_is_eight_ops() {
    assert_eq!(network_of(&shape("dense-8b")).programs[0].nodes.len(), 8 * 36 + 4);
}

#[test]
fn every_family_runs_as_a_bare_shape() {
    for name in Fixture::names() {
        let logits = Runner::new(&ReferenceDevice, &network_of(&Fixture::named(&name).config), 4)
            .feed(&[5, 6, 7, 8]);
        let largest = logits[3].iter().map(|logit| logit.abs()).max_by(f32::total_cmp).unwrap();
        assert!((1.0..30.0).contains(&largest), "{name}: {largest}");
    }
}

/// If 40 tokens each took 4 of 64 experts at random, a layer would use 59 on average.
#[test]
fn one_greedy_stream_spreads_over_the_experts() {
    let mut config = shape("hybrid-35b-a3b");
    let smaller = json!({
        "vocab_size": 4096, "hidden_size": 128, "num_hidden_layers": 8, "num_experts": 64,
        "num_experts_per_tok": 4, "moe_intermediate_size": 64, "num_attention_heads": 2,
        "shared_expert_intermediate_size": 64,
        "linear_num_key_heads": 1, "linear_num_value_heads": 2,
    });
    config["text_config"].as_object_mut().unwrap().extend(smaller.as_object().unwrap().clone());
    let mut network = network_of(&config);
    let decoder = &mut network.programs[0];
    let routes = decoder.nodes.iter().filter(|node| matches!(node.op, Op::Route(_)));
    decoder.kept = routes.filter_map(|node| node.output).collect();
    let mut used: Vec<_> = decoder.kept.iter().map(|&route| (route, HashSet::new())).collect();

    let (mut runner, mut token) = (Runner::new(&ReferenceDevice, &network, 40), 0);
    for _ in 0..40 {
        let logits = runner.feed(&[token]).remove(0);
        token = (0..).zip(logits).max_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0;
        for (route, experts) in &mut used {
            let chosen = runner.backend.read(ProgramId::DECODER, *route).unwrap();
            experts.extend(chosen[..4].iter().map(|&expert| expert as usize));
        }
    }
    let counts: Vec<_> = used.iter().map(|(_, experts)| experts.len()).collect();
    assert!(counts.iter().all(|&count| count >= 50), "{counts:?}");
}
