//! The networks of the benchmark shapes, the recorded tiny models and the op cases.

use kiln_checkpoint::Package;
use kiln_conformance::Case;
use kiln_models::fixtures::{Fixture, write_recorded};
use kiln_program::{KvFormat, Limits, Network};
use std::path::{Path, PathBuf};

/// As the server has them on a Mac.
pub const SERVING: Limits = Limits {
    step_rows: 512,
    output_rows: 40,
    sequences: 32,
    context: 32768,
    kv_format: KvFormat::F16,
    drafts: true,
};

fn files(folder: &str) -> impl Iterator<Item = PathBuf> {
    let entries = Path::new(env!("CARGO_MANIFEST_DIR")).join(folder).read_dir().unwrap();
    let paths = entries.map(|entry| entry.unwrap().path());
    paths.filter(|path| path.extension().is_some_and(|extension| extension == "json"))
}

pub fn build(package: &Package) -> Network {
    kiln_models::build(package, &Default::default()).unwrap().network
}

fn written(write: impl FnOnce(&Path)) -> Network {
    let folder = tempfile::tempdir().unwrap();
    write(folder.path());
    build(&Package::open(folder.path()).unwrap())
}

pub fn shape(name: &str) -> Network {
    let file = files("../../shapes").find(|path| path.ends_with(format!("{name}.json")));
    build(&Package::random(&file.expect(name)).unwrap())
}

pub fn shapes() -> Vec<(String, Network)> {
    let names = files("../../shapes").map(|path| path.file_stem().unwrap().display().to_string());
    names.map(|name| (name.clone(), shape(&name))).collect()
}

pub fn fixture(fixture: &Fixture) -> Network {
    written(|folder| fixture.write(folder))
}

/// Every family, and every tower.
pub fn families() -> Vec<(String, Network)> {
    let text = |name: String| (name.clone(), fixture(&Fixture::named(&name)));
    let with_tower = |path: PathBuf| {
        let recorded: serde_json::Value =
            serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
        recorded.get("tensors")?;
        Some((path.display().to_string(), written(|folder| write_recorded(&recorded, folder))))
    };
    let towers = ["../kiln/fixtures/vision", "../kiln/fixtures/speech"].into_iter().flat_map(files);
    Fixture::names().into_iter().map(text).chain(towers.filter_map(with_tower)).collect()
}

/// The first op case whose name starts so.
pub fn case(start: &str) -> Case {
    kiln_conformance::cases().into_iter().find(|case| case.name.starts_with(start)).expect(start)
}
