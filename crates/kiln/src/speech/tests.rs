//! Tiny speech models, as `scripts/make_speech_fixtures.py` recorded them.

use crate::{
    ChatOptions, Device, Error, LoadOptions, Message, Model, SpeechEvent, Timestamps,
    TranscribeOptions, Transcript, Transcription,
};
use kiln_checkpoint::{Mode, Package, Quantization};
use kiln_media::audio::RATE;
use kiln_models::fixtures::write_recorded;
use kiln_program::Random;
use serde_json::{Value, json};
use std::io::Cursor;
use std::io::Write;
use std::ops::ControlFlow;
use std::path::Path;
use tempfile::TempDir;

const FAMILIES: [&str; 3] = ["whisper", "qwen3_asr", "qwen3_asr_thinker"];

/// For sums of f32 in another order, and for the 11 bits of f16.
const EXACT: f32 = 2e-4;
const HALF: f32 = 0.02;

fn fixture(name: &str) -> Value {
    let path = format!("{}/fixtures/speech/{name}.json", env!("CARGO_MANIFEST_DIR"));
    serde_json::from_slice(&std::fs::read(path).unwrap()).unwrap()
}

fn write(fixture: &Value) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    write_recorded(fixture, folder.path());
    folder
}

fn on(device: Device) -> LoadOptions {
    LoadOptions { device, threads: Some(2), max_sequences: 2, ..LoadOptions::default() }
}

fn load(folder: impl AsRef<Path>, device: Device) -> Model {
    Model::load(folder.as_ref().to_str().unwrap(), &on(device)).unwrap()
}

fn waveform(samples: usize) -> Vec<f32> {
    let noise = Random::named("waveform").vector(samples, 0.0, 0.02);
    let sample = |(index, noise): (usize, &f32)| {
        let period = 20 + index / 3000 * 7 % 90;
        let saw = (index % period) as f32 / period as f32 - 0.5;
        noise + if (index / 3000).is_multiple_of(3) { saw } else { 0.0 }
    };
    noise.iter().enumerate().map(sample).collect()
}

/// Mono floats, behind the header of a program that writes to a pipe.
fn start(model: &Model, samples: &[f32], options: &TranscribeOptions) -> Transcription {
    let format =
        [16, 3 | 1 << 16, RATE as u32, 4 * RATE as u32, 4 | 32 << 16].map(u32::to_le_bytes);
    let parts = [b"RIFF\0\0\0\0WAVEfmt ", format.as_flattened(), b"data\0\0\0\0"];
    let wav = [&parts.concat(), bytemuck::cast_slice(samples)].concat();
    model.transcribe(Cursor::new(wav), options).unwrap()
}

/// As the fixtures were recorded.
fn options(model: &Model) -> TranscribeOptions {
    let mut options = TranscribeOptions::default();
    options.language = (model.info().family != "Whisper").then(|| "de".into());
    options.prompt = Some("Hi".into());
    (options.timestamps, options.max_tokens) = (Timestamps::Coarse, Some(8));
    options
}

fn scores(transcript: &Transcript) -> (Vec<u32>, Vec<f32>) {
    let tokens = transcript.segments.iter().flat_map(|segment| &segment.tokens);
    tokens.map(|token| (token.id, token.logprob.unwrap())).unzip()
}

/// The recordings run at once. Only the first `compared` tokens count.
fn assert_matches(model: &Model, fixture: &Value, compared: usize, tolerance: f32) {
    let answers = fixture["answers"].as_array().unwrap();
    let begin = |answer: &Value| {
        start(model, &waveform(answer["samples"].as_u64().unwrap() as usize), &options(model))
    };
    let running: Vec<_> = answers.iter().map(begin).collect();
    for (answer, transcription) in answers.iter().zip(running) {
        let (tokens, logprobs) = scores(&transcription.finish().unwrap());
        for index in 0..compared {
            let context = format!("{}: {tokens:?} {logprobs:?}, not {answer}", model.info().family);
            assert_eq!(answer["tokens"][index], tokens[index], "{context}");
            let expected = answer["logprobs"][index].as_f64().unwrap() as f32;
            assert!((logprobs[index] - expected).abs() < tolerance, "{context}");
        }
    }
}

fn assert_families_match(device: Device, tolerance: f32) {
    for fixture in FAMILIES.map(fixture) {
        assert_matches(&load(write(&fixture), device), &fixture, 8, tolerance);
    }
}

#[test]
fn waveforms_give_transformers_logprobs_on_the_reference() {
    assert_families_match(Device::Reference, EXACT);
}

#[test]
fn waveforms_give_transformers_logprobs_on_the_cpu() {
    assert_families_match(Device::Cpu, HALF);
}

#[test]
fn waveforms_give_transformers_logprobs_on_the_gpu() {
    match crate::Host::for_one_model(&on(Device::Gpu)) {
        Ok(_) => assert_families_match(Device::Gpu, HALF),
        Err(cause) if std::env::var_os("KILN_REQUIRE_GPU").is_none() => {
            // Past the test harness, which hides what a passing test prints.
            writeln!(std::io::stderr(), "skipped speech on the GPU: {cause}").unwrap();
        }
        Err(cause) => panic!("{cause}"),
    }
}

/// Eight bits move a logit by some hundredths, and a misplaced weight by about one.
#[test]
fn a_copy_in_mlxs_layout_hears_the_same() {
    // Whisper's copy has the true sinusoids in place of this one's random positions.
    let mut whisper = fixture("whisper");
    whisper["tensors"].as_object_mut().unwrap().remove("model.encoder.embed_positions.weight");
    for folder in [whisper, fixture("qwen3_asr"), fixture("qwen3_asr_thinker")].iter().map(write) {
        let (package, copy) = (Package::open(folder.path()).unwrap(), folder.path().join("8"));
        let bits = Quantization::new(Mode::Affine, Some(8), Some(32)).unwrap();
        kiln_models::quantize(&package, &copy, bits, &|_| ControlFlow::Continue(())).unwrap();
        let [original, copy] = [folder.path(), &copy].map(|folder| {
            let model = load(folder, Device::Cpu);
            scores(&start(&model, &waveform(3 * RATE), &options(&model)).finish().unwrap())
        });
        assert_eq!(original.0[0], copy.0[0]);
        assert!((original.1[0] - copy.1[0]).abs() < 0.1, "{original:?} {copy:?}");
    }
}

#[test]
fn a_long_recording_is_cut_in_its_pauses_and_silence_is_not_heard() {
    let model = load(write(&fixture("qwen3_asr")), Device::Cpu);
    let silence = |seconds| vec![0.0; seconds * RATE];
    let parts = [waveform(23 * RATE), silence(2), waveform(20 * RATE), silence(75), waveform(RATE)];
    let events: Vec<_> = start(&model, &parts.concat(), &options(&model)).flatten().collect();
    let Some(SpeechEvent::Finished(transcript)) = events.last() else { panic!("{events:?}") };
    let times: Vec<_> = transcript.segments.iter().map(|at| (at.start, at.end)).collect();
    assert_eq!(times.len(), 3, "{times:?}");
    for (found, (start, end)) in times.iter().zip([(0.0, 23.0), (25.0, 45.0), (120.0, 121.0)]) {
        assert!((found.0 - start).abs() < 0.6 && (found.1 - end).abs() < 0.6, "{times:?}");
    }
    assert_eq!(events[events.len() - 2], SpeechEvent::Progress(121.0));
    assert_eq!(start(&model, &silence(5), &options(&model)).finish().unwrap().text(), "");
}

#[test]
fn a_loop_is_retried_at_a_higher_temperature_without_encoding_again() {
    let mut fixture = fixture("whisper");
    // With a positive gain, the tied head repeats its input.
    fixture["tensors"]["model.decoder.layer_norm.weight"] = json!(["BF16", [64], 0.5, 0.0]);
    fixture["tensors"]["model.decoder.embed_tokens.weight"][3] = json!(1.0);
    let model = load(write(&fixture), Device::Cpu);
    let mut options = options(&model);
    options.max_tokens = Some(100);
    let transcript = start(&model, &waveform(2 * RATE), &options).finish().unwrap();
    let segment = &transcript.segments[0];
    assert!(segment.temperature > 0.0, "{segment:?}");
    assert!(transcript.usage.output_tokens > segment.tokens.len() + 32);
    assert_eq!(model.stats().encoder_steps, 1);
}

#[test]
fn what_a_model_cannot_do_is_refused() {
    let refused = |outcome: Result<(), Error>| match outcome {
        Err(Error::InvalidRequest { field, .. }) => field,
        other => panic!("{other:?}"),
    };
    for name in ["whisper", "qwen3_asr"] {
        let model = load(write(&fixture(name)), Device::Cpu);
        let ask = |change: &dyn Fn(&mut TranscribeOptions)| {
            let mut options = TranscribeOptions::default();
            change(&mut options);
            refused(model.transcribe(Cursor::new(b"no audio"), &options).map(drop))
        };
        assert_eq!(ask(&|_| {}), "file");
        assert_eq!(ask(&|options| options.language = Some("cy".into())), "language");
        assert_eq!(ask(&|options| options.temperature = f32::NAN), "temperature");
        assert_eq!(
            ask(&|options| options.timestamps = Timestamps::Words),
            "timestamp_granularities"
        );
        let (hello, chat) = ([Message::user("Hello")], ChatOptions::default());
        assert_eq!(refused(model.chat(&hello, &chat, &model.default_options()).map(drop)), "model");
    }
}
