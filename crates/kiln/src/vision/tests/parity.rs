//! From image files to log-probabilities, against transformers and mlx-vlm.

use super::*;
use kiln_checkpoint::{Mode, Package, Quantization};
use std::io::Write;
use std::ops::ControlFlow;

const FAMILIES: [&str; 6] =
    ["gemma4", "gemma4_moe", "qwen3_5", "qwen3_vl", "qwen3_vl_moe", "smolvlm"];
const IN_MLX: [&str; 3] = ["gemma4_mlx", "qwen3_vl_mlx", "smolvlm_mlx"];

/// For sums of f32 in another order.
const EXACT: f32 = 2e-4;
/// For keys, and on a GPU all operands, with the 11 bits of f16.
const HALF: f32 = 0.02;

#[track_caller]
fn assert_matches(fixture: &Fixture, title: &str, reply: &Reply, tolerance: f32) {
    let (error, family) = (fixture.error(title, reply), &fixture.0["files"]["config.json"]);
    assert!(error < tolerance, "{}: {title} is off by {error}", family["model_type"]);
}

/// Beside text requests, in steps smaller than any image, and then on a second turn.
fn assert_conversation_holds(fixture: &Fixture, model: &Model, tolerance: f32) {
    let decoding = start(model, &chat(TEXT), 60).unwrap();
    let [first, text] = [TWO_IMAGES, TEXT].map(|title| start(model, &chat(title), 4).unwrap());
    assert_matches(fixture, TWO_IMAGES, &finish(first), tolerance);
    assert_matches(fixture, TEXT, &finish(text), tolerance);
    assert_matches(fixture, TEXT, &finish(decoding), tolerance);

    let encoded = model.stats().encoder_steps;
    let second = ask(model, &chat(SECOND_TURN)).unwrap();
    assert_matches(fixture, SECOND_TURN, &second, tolerance);
    let placeholder = &fixture.0["files"]["config.json"]["image_token_id"];
    let runs = |title| {
        let tokens = fixture.prompt(title);
        let ends = (1..tokens.len()).filter(|&at| tokens[at - 1] == *placeholder);
        ends.filter(|&at| tokens[at] != *placeholder).collect::<Vec<_>>()
    };
    let (old, all) = (runs(TWO_IMAGES), runs(SECOND_TURN));
    assert!(second.usage.cached_tokens >= old[old.len() - 1], "{:?}", second.usage);
    assert_eq!((model.stats().encoder_steps - encoded) as usize, all.len() - old.len());
}

fn in_small_steps(device: Device) -> LoadOptions {
    LoadOptions { prefill_tokens: Some(12), ..on(device) }
}

#[test]
fn every_family_matches_alone() {
    for name in FAMILIES.into_iter().chain(IN_MLX) {
        let fixture = Fixture::named(name);
        let model = fixture.load(&on(Device::Reference)).unwrap();
        let tokens = model.chat_tokens(&chat(SECOND_TURN), &ChatOptions::default());
        assert_eq!(tokens.unwrap(), fixture.prompt(SECOND_TURN), "{name}");
        assert_matches(&fixture, TWO_IMAGES, &ask(&model, &chat(TWO_IMAGES)).unwrap(), EXACT);
    }
}

#[test]
fn conversations_hold_on_the_reference_and_the_cpu() {
    for fixture in FAMILIES.map(Fixture::named) {
        for (device, tolerance) in [(Device::Reference, EXACT), (Device::Cpu, HALF)] {
            let model = fixture.load(&in_small_steps(device)).unwrap();
            assert_conversation_holds(&fixture, &model, tolerance);
        }
    }
}

#[test]
fn conversations_hold_on_the_gpu() {
    if let Err(cause) = crate::Host::for_one_model(&on(Device::Gpu)) {
        assert!(std::env::var_os("KILN_REQUIRE_GPU").is_none(), "{cause}");
        // Past the test harness, which hides what a passing test prints.
        return writeln!(std::io::stderr(), "skipped images on the GPU: {cause}").unwrap();
    }
    // Compiling each model's kernels is slow on a software adapter. checks/manual runs them all.
    for fixture in ["gemma4_moe", "qwen3_5", "qwen3_vl"].map(Fixture::named) {
        let model = fixture.load(&in_small_steps(Device::Gpu)).unwrap();
        assert_conversation_holds(&fixture, &model, HALF);
    }
}

#[test]
fn a_causal_mask_in_gemmas_image_span_is_caught() {
    let mut fixture = Fixture::named("gemma4_moe");
    let setting = &mut fixture.0["files"]["config.json"]["text_config"];
    assert_eq!(setting["use_bidirectional_attention"].take(), "vision");
    let reply = ask(&fixture.load(&on(Device::Reference)).unwrap(), &chat(TWO_IMAGES)).unwrap();
    assert!(fixture.error(TWO_IMAGES, &reply) > 2.0 * HALF);
}

/// A recurrent model resumes only from a snapshot, and the message here ends on the image's page.
#[test]
fn an_image_that_ends_a_message_is_cached_whole() {
    let model = Fixture::named("qwen3_5").load(&on(Device::Cpu)).unwrap();
    let mut messages = vec![Message::user("Look.").with_image(file("small.png"))];
    let tokens = model.chat_tokens(&messages, &ChatOptions::default()).unwrap();
    let last_row = tokens.iter().rposition(|&token| model.token_text(token) == "<|image_pad|>");
    ask(&model, &messages).unwrap();
    messages.extend([Message::assistant("Yes."), Message::user("Well?")]);
    assert!(ask(&model, &messages).unwrap().usage.cached_tokens > last_row.unwrap());
}

/// The two prompts have the same tokens, and the third has the first's pixels in another file.
#[test]
fn images_are_known_by_their_pixels() {
    let model = Fixture::named("qwen3_vl").load(&on(Device::Cpu)).unwrap();
    let about = |file: Vec<u8>| {
        let parts =
            vec![Part::Image(file.into()), Part::Text("What does this picture show?".into())];
        ask(&model, &[Message::new(Role::User, parts)]).unwrap()
    };
    let (first, other) = (about(file("tall.png")), about(file("tall_twin.png")));
    assert_eq!(other.usage.prompt_tokens, first.usage.prompt_tokens);
    assert_eq!(other.usage.cached_tokens, 0);
    assert_ne!(other.steps, first.steps);

    let again = about([file("tall.png"), b"a trailer".into()].concat());
    assert!(again.usage.cached_tokens + 16 >= first.usage.prompt_tokens);
    assert_eq!((again.steps, model.stats().encoder_steps), (first.steps, 2));
}

/// Eight bits move a logit by about a hundredth. A misplaced weight moves it by about one.
#[test]
fn a_quantized_copy_keeps_its_tower() -> Result<()> {
    for fixture in FAMILIES.map(Fixture::named) {
        let folder = fixture.write();
        let (package, out) = (Package::open(folder.path()).unwrap(), folder.path().join("8"));
        let eight_bits = Quantization::new(Mode::Affine, Some(8), None).unwrap();
        kiln_models::quantize(&package, &out, eight_bits, &|_| ControlFlow::Continue(())).unwrap();
        let model = Model::load(out.to_str().unwrap(), &on(Device::Reference))?;
        assert_matches(&fixture, TWO_IMAGES, &ask(&model, &chat(TWO_IMAGES))?, 0.1);
    }
    Ok(())
}
