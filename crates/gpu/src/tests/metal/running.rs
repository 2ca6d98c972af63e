//! The Metal source gives right answers when it is run, and a planted fault gives wrong ones.

use super::emulator::Emulator;
use crate::parallel::lock;
use crate::plan::{Job, Plan};
use crate::registry::Tuning;
use crate::selftest;
use crate::tests::networks::{self, SERVING, case};
use crate::tests::{edited, model_kernels, skipped};
use kiln_chat::{ChatTemplate, Message, Tokenizer};
use kiln_checkpoint::Package;
use kiln_conformance::{Arithmetic, Size, assert_conforms};
use kiln_models::fixtures::Fixture;
use kiln_models::fixtures::run::{Runner, logprobs, score, worst_gap};
use kiln_program::Capacity;
use kiln_program::pick::most_likely;
use kiln_program::reference::ReferenceDevice;
use std::path::PathBuf;

const LINEAR: &str = "linear affine4g64";
const ATTENTION: &str = "attention f16 2/2x64";
/// Few, because clang takes a second for each variant.
const CASES: [&str; 15] = [
    LINEAR,
    ATTENTION,
    "attention k8v4 3/1x96",
    "embed nvfp4",
    "norm 384 in groups of 128 at 2",
    "head linear mxfp4",
    "experts affine4g64",
    "convolution 131",
    "delta 3/3",
    "scan 3/3",
    "index scores 3 x 64",
    "attention f16 6/2x32 Full sparse",
    "streams 3",
    "gather and splice",
    "pick from 5003 at 4",
];

/// With `KILN_CASES`, which may be empty, it takes all the small cases that that names.
#[test]
fn op_cases_that_launch_every_kernel_conform() {
    let Some(mut device) = Emulator::new() else { return };
    if std::env::var_os("KILN_CASES").is_some() {
        return assert_conforms(&device, Arithmetic::Half, Size::Small);
    }
    let check = |name, device: &Emulator| {
        case(name).check(device, Arithmetic::Half).unwrap_or_else(|e| panic!("{name}: {e}"));
    };
    CASES.into_iter().for_each(|name| check(name, &device));
    check("linears of mixed formats", &device);
    device.registry.tuning.half_matvec = Tuning::software().half_matvec;
    check("linear affine4g64 with an outlier", &device);
    check(LINEAR, &device);
    assert_eq!(*lock(&device.launched), model_kernels().collect());
}

#[test]
fn a_hybrid_mixture_of_experts_passes_its_self_test_and_matches_transformers() {
    /// In nats, for f16 in the matmuls and the cache.
    const TOLERANCE: f32 = 0.02;
    let Some(device) = Emulator::new() else { return };
    // Its experts have no tie so near that rounding to f16 tips it, as those of some fixtures do.
    let fixture = Fixture::named("qwen3_next");
    let network = networks::fixture(&fixture);
    let gap = worst_gap(&score(&device, &network, &fixture.tokens), &fixture.logprobs);
    assert!(gap < TOLERANCE, "off by {gap} nats");

    let limits = kiln_program::Limits { step_rows: fixture.tokens.len(), drafts: false, ..SERVING };
    let job = Job::new(&network, &limits, &device.registry);
    let load = |job: Job, plan, capacity: &Capacity| -> selftest::Loaded {
        Ok(Box::new(device.load_plan(job, plan, capacity)?))
    };
    assert!(!selftest::run(job, &Plan::new(job).unwrap(), &load).unwrap().is_empty());
}

#[test]
fn a_missing_barrier_and_a_transposed_tile_show() {
    for (name, file, right, wrong) in [
        (
            LINEAR,
            "matmul.wgsl",
            "{% endfor %}\n        workgroupBarrier();\n    }",
            "{% endfor %}\n    }",
        ),
        (LINEAR, "include/tiles.wgsl", "coopLoad<Right>", "coopLoadT<Right>"),
        ("delta 3/3", "delta.wgsl", "workgroupBarrier();\n        for", "for"),
    ] {
        let Some(mut device) = Emulator::new() else { return };
        device.templates = edited(&[(file, right, wrong)]);
        let fault = case(name).check(&device, Arithmetic::Half).expect_err(wrong).to_string();
        assert!(fault.starts_with("step "), "it is no wrong number: {fault}");
    }
}

#[test]
fn a_real_model_answers_as_the_reference_does() {
    let Some(folder) = std::env::var_os("KILN_SMOLLM2").map(PathBuf::from) else {
        return skipped("it needs SmolLM2-135M-Instruct at 4 bits, in the folder KILN_SMOLLM2");
    };
    let Some(device) = Emulator::new() else { return };
    let package = Package::open(&folder).unwrap();
    let network = networks::build(&package);
    let tokenizer = Tokenizer::new(&package.tokenizer().unwrap()).unwrap();
    let template = ChatTemplate::new(&package.templates().unwrap(), &tokenizer).unwrap();
    let question = [Message::user("What is the capital of France?")];
    let mut next = template.prompt(&question, &Default::default()).unwrap().tokens;
    let length = next.len() + 24;
    let mut runners =
        [Runner::new(&device, &network, length), Runner::new(&ReferenceDevice, &network, length)];
    let (mut reply, mut worst) = (Vec::new(), 0f32);
    while reply.len() < 24 && !reply.last().is_some_and(|last| template.end_tokens().contains(last))
    {
        let [found, expected] = runners.each_mut().map(|runner| runner.feed(&next).pop().unwrap());
        worst = worst.max(worst_gap(&logprobs(&found), &logprobs(&expected)));
        next = vec![most_likely(&found).0];
        reply.extend(&next);
    }
    let text = tokenizer.decode(&reply);
    println!("{text:?}, with every token's log-probability within {worst} nats");
    assert!(text.contains("Paris") && worst < 0.05, "{text:?}, off by {worst} nats");
}
