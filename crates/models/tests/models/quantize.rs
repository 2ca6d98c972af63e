use crate::{assert_mentions, folder_of, load_folder, run};
use kiln_checkpoint::{Error, Mode, Package, Progress, Quantization, Result};
use kiln_models::fixtures::Fixture;
use kiln_program::reference::ReferenceDevice;
use serde_json::{Map, Value, json};
use std::cell::Cell;
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

fn quantize_with(
    fixture: &Fixture,
    out: &Path,
    bits: usize,
    progress: &dyn Fn(Progress) -> ControlFlow<()>,
) -> Result<()> {
    let (source, quantization) =
        (folder_of(fixture), Quantization::new(Mode::Affine, Some(bits), None)?);
    kiln_models::quantize(&Package::open(source.path())?, out, quantization, progress)
}

fn quantize(fixture: &Fixture, out: &Path, bits: usize) -> Result<()> {
    quantize_with(fixture, out, bits, &|_| ControlFlow::Continue(()))
}

fn names_in(folder: &Path) -> Vec<String> {
    let entries = fs::read_dir(folder).unwrap();
    entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
}

/// Eight bits move a logit by about a hundredth. A misplaced weight moves it by about one.
#[test]
fn every_family_survives_eight_bits() {
    let scratch = tempfile::tempdir().unwrap();
    for name in Fixture::names().iter().filter(|name| !name.ends_with("_mlx")) {
        let (fixture, out) = (Fixture::named(name), scratch.path().join(name));
        quantize(&fixture, &out, 8).unwrap();
        let found =
            run::score(&ReferenceDevice, &load_folder(&out).unwrap().network, &fixture.tokens);
        let gaps =
            found.iter().zip(&fixture.logprobs).map(|(found, expected)| (found - expected).abs());
        let mean = gaps.sum::<f32>() / found.len() as f32;
        assert!(mean < 0.05, "{name} is off by {mean}");
        assert!(out.join("tokenizer.json").exists());
    }
}

#[test]
fn tensors_have_the_names_types_and_shapes_that_mlx_lm_gives_them() {
    let (scratch, names) = (tempfile::tempdir().unwrap(), Fixture::names());
    for name in names.iter().filter(|name| names.contains(&format!("{name}_mlx"))) {
        let out = scratch.path().join(name);
        quantize(&Fixture::named(name), &out, 4).unwrap();
        let file = fs::read(out.join("model.safetensors")).unwrap();
        let length = u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
        let header: Map<String, Value> = serde_json::from_slice(&file[8..][..length]).unwrap();
        for (tensor, recipe) in Fixture::named(&format!("{name}_mlx")).tensors {
            let found = header.get(&tensor).map(|found| json!([found["dtype"], found["shape"]]));
            assert_eq!(found, Some(json!([recipe.dtype, recipe.shape])), "{name}: {tensor}");
        }
    }
}

#[test]
fn progress_reaches_its_total() {
    let (scratch, last) = (tempfile::tempdir().unwrap(), Cell::new(None));
    let note = |progress| {
        last.set(Some(progress));
        ControlFlow::Continue(())
    };
    quantize_with(&Fixture::named("llama"), &scratch.path().join("new/out"), 4, &note).unwrap();
    assert!(last.get().is_some_and(|Progress { done, total }| done == total && total > 0));
}

#[test]
fn nothing_is_overwritten() {
    let scratch = tempfile::tempdir().unwrap();
    fs::write(scratch.path().join("precious"), "").unwrap();
    assert_mentions(quantize(&Fixture::named("llama"), scratch.path(), 4), &["already exists"]);
    assert_eq!(names_in(scratch.path()), ["precious"]);
}

#[test]
fn a_failure_leaves_nothing() {
    let scratch = tempfile::tempdir().unwrap();
    let (mut fixture, out) = (Fixture::named("llama"), scratch.path().join("out"));
    let interrupted = quantize_with(&fixture, &out, 4, &|_| ControlFlow::Break(()));
    assert!(matches!(interrupted, Err(Error::Interrupted)));
    let name = "model.layers.1.mlp.up_proj.weight";
    fixture.tensors.get_mut(name).unwrap().mean = f32::INFINITY;
    assert_mentions(quantize(&fixture, &out, 4), &[name, "infinity"]);
    assert_mentions(quantize(&Fixture::named("lfm2_mlx"), &out, 4), &["already quantized"]);
    assert_eq!(names_in(scratch.path()), [""; 0]);
}

#[test]
fn what_a_killed_run_left_is_cleared() {
    let scratch = tempfile::tempdir().unwrap();
    fs::create_dir_all(scratch.path().join(".out.partial/additional_chat_templates")).unwrap();
    fs::write(scratch.path().join(".out.partial/model.safetensors"), "half").unwrap();
    quantize(&Fixture::named("llama"), &scratch.path().join("out"), 4).unwrap();
    assert_eq!(names_in(scratch.path()), ["out"]);
    load_folder(&scratch.path().join("out")).unwrap();
}
