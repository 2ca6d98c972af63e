mod bad_input;
mod families;
mod quantize;
mod shapes;

use kiln_checkpoint::{Package, Result};
use kiln_models::fixtures::{Fixture, run};
use kiln_models::{Model, Options};
use kiln_program::reference::ReferenceDevice;
use std::path::Path;
use tempfile::TempDir;

fn folder_of(fixture: &Fixture) -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    fixture.write(folder.path());
    folder
}

fn load_folder(folder: &Path) -> Result<Model> {
    kiln_models::build(&Package::open(folder)?, &Options::default())
}

/// The folder may go at once, as the model keeps its files open.
fn load(fixture: &Fixture) -> Result<Model> {
    load_folder(folder_of(fixture).path())
}

/// The largest difference from the recorded log-probabilities.
fn error_of(fixture: &Fixture, model: &Model) -> f32 {
    run::worst_gap(
        &run::score(&ReferenceDevice, &model.network, &fixture.tokens),
        &fixture.logprobs,
    )
}

#[track_caller]
fn assert_mentions<T: std::fmt::Debug>(result: Result<T>, words: &[&str]) {
    let message = result.map(drop).expect_err(&format!("{words:?} was accepted")).to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks one of {words:?}");
}
