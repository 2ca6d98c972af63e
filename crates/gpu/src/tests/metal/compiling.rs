//! The Metal source is what wgpu would write, and clang accepts it.

use super::clang::Clang;
use super::variants::built;
use crate::metal::{parse, source, translate};
use crate::parallel;
use crate::plan::{Job, Plan};
use crate::registry::{Optional, Registry};
use crate::shader::{SOURCES, Templates, Variant};
use crate::tests::edited;
use std::collections::BTreeSet;

fn sample_variants() -> Vec<Variant> {
    let (network, limits) = crate::sample::sample().unwrap();
    Plan::new(Job::new(&network, &limits, &Registry::metal())).unwrap().variants
}

#[test]
fn every_variant_compiles() {
    const BATCH: usize = 50;
    let Some(clang) = Clang::find() else { return };
    let kernels = BTreeSet::from_iter(built().iter().map(|built| built.variant.kernel));
    let files = SOURCES.iter().filter(|(name, _)| !name.contains('/'));
    assert_eq!(kernels, files.filter_map(|(name, _)| name.strip_suffix(".wgsl")).collect());
    // C++ cannot assign a whole array in an address space, as the code that zeroes one does.
    for address_spaces in [true, false] {
        let unzeroed = |variant: &Variant| variant.relies_on.contains(&Optional::UnzeroedMemory);
        let chosen = built().iter().filter(|built| unzeroed(&built.variant) == address_spaces);
        let sources = Vec::from_iter(chosen.map(|built| built.metal.clone()));
        assert!(!sources.is_empty());
        let batches = Vec::from_iter(sources.chunks(BATCH));
        let check = |(): &mut (), batch: &&[String]| clang.check(batch, address_spaces);
        let outcome = parallel::each(&batches, usize::MAX, || Ok(()), check);
        outcome.unwrap_or_else(|errors| panic!("{errors}"));
    }
    println!("{} variants compile", built().len());
}

#[test]
fn valid_wgsl_that_is_invalid_metal_is_rejected() {
    let Some(clang) = Clang::find() else { return };
    let rebuilt = "return array(stored[0], stored[1], stored[2], stored[3]);";
    let templates = edited(&[("include/cache_read.wgsl", rebuilt, "return stored;")]);
    let variants = sample_variants();
    for kernel in ["attention", "row_attention"] {
        let variant = variants.iter().find(|variant| variant.kernel == kernel).unwrap();
        let errors = clang.check(&[source(&templates, variant).unwrap()], true).unwrap_err();
        assert!(errors.contains("no viable conversion"), "{errors}");
    }
}

/// On a Mac, with Apple's own compiler, which needs no GPU.
#[cfg(target_os = "macos")]
#[test]
fn every_variant_compiles_with_apples_compiler() {
    let metal = || {
        let mut command = std::process::Command::new("xcrun");
        command.args(["-sdk", "macosx", "metal"]);
        command
    };
    if !metal().arg("--version").output().is_ok_and(|output| output.status.success()) {
        return crate::tests::skipped("it needs Xcode's `xcrun metal`");
    }
    let compile = |(): &mut (), built: &super::variants::Built| {
        let file = tempfile::Builder::new().suffix(".metal").tempfile().unwrap();
        std::fs::write(&file, &built.metal).unwrap();
        let output =
            metal().args(["-w", "-o", "/dev/null", "-c"]).arg(file.path()).output().unwrap();
        let errors = String::from_utf8_lossy(&output.stderr);
        let (kernel, summary) = (built.variant.kernel, built.variant.summary());
        output.status.success().then_some(()).ok_or(format!("{kernel} ({summary}): {errors}"))
    };
    parallel::each(built(), usize::MAX, || Ok(()), compile).unwrap_or_else(|e| panic!("{e}"));
}

#[test]
fn the_translation_was_compared_with_this_version_of_wgpu() {
    let locked = include_str!("../../../../../Cargo.lock");
    assert!(
        locked.contains("name = \"wgpu-hal\"\nversion = \"31.0.1\"\n"),
        "compare `metal::translate` with `load_shader` in wgpu-hal's src/metal/device.rs, and \
         `metal::resources` with its `create_pipeline_layout`; then name the new version here"
    );
}

#[test]
fn each_macos_since_13_gets_the_same_source() {
    let templates = Templates::default();
    for variant in &sample_variants() {
        let parsed = parse(&templates.render(variant).unwrap()).unwrap();
        let bodies = [(3, 0), (3, 1), (3, 2), (4, 0)].map(|version| {
            let text = translate(&parsed, variant, version).unwrap();
            text.split_once('\n').unwrap().1.to_owned()
        });
        assert_eq!(BTreeSet::from(bodies).len(), 1, "{}", variant.kernel);
    }
}

#[test]
fn the_files_that_users_get_are_the_source_that_is_tested() {
    let folder = tempfile::tempdir().unwrap();
    let count = crate::write_metal_source(folder.path(), None).unwrap();
    let files = std::fs::read_dir(folder.path()).unwrap();
    let written = files.map(|file| std::fs::read_to_string(file.unwrap().path()).unwrap());
    let (templates, variants) = (Templates::default(), sample_variants());
    let tested = variants.iter().map(|variant| source(&templates, variant).unwrap());
    assert_eq!(count, variants.len());
    assert!(BTreeSet::from_iter(written) == tested.collect());
}
