//! Broken kernels, bad options and a lost device.

use super::{edited, open, open_with, options};
use crate::registry::Optional;
use crate::sample::sample;
use crate::{GpuDevice, GpuOptions, SelfTest, Shaders};
use kiln_conformance::{Arithmetic, Case, Size};
use kiln_program::op::Norm;
use kiln_program::{
    Capacity, Device, Error, FloatType, Format, Limits, Matrix, Network, NetworkBuilder, ProgramId,
    Sequence, Space, Step,
};

/// A device whose kernels have one piece of text replaced.
fn broken(file: &str, right: &str, wrong: &str) -> Option<GpuDevice> {
    let options = GpuOptions { self_test: SelfTest::Run, ..options() };
    open_with(&options, edited(&[(file, right, wrong)]))
}

fn norm_and_linear() -> (Network, Limits) {
    let mut network = NetworkBuilder::default();
    let mut p = network.decoder();
    let input = p.input(Space::Step, 64);
    let normed = p.push(Norm::rms(input, None, 1e-6)).unwrap();
    let weight = Matrix::random("weight", [40, 64], Format::Float(FloatType::F16), 0.1).unwrap();
    let output = p.linear(normed, weight, None).unwrap();
    p.keep(output);
    (network.finish(), Limits { step_rows: 16, ..sample().unwrap().1 })
}

fn one_row() -> Step {
    Step {
        positions: vec![[0; 3]],
        sequences: vec![Sequence { rows: 0..1, ..Sequence::default() }],
        inputs: vec![vec![1.0; 64]],
        ..Step::default()
    }
}

#[test]
fn sound_kernels_pass_the_self_test() {
    let Some(device) = open(&options()) else { return };
    let report = device.doctor(None).unwrap();
    assert!(!report.failed(), "{report}");
    for op in ["Linear", "Attention", "ExpertLinear", "GatedDelta", "Pick"] {
        assert!(report.to_string().contains(&format!("ok      {op} (")), "{report}");
    }
}

/// A false alarm would keep a model off the GPU. A software adapter takes one case of each odd kind.
#[test]
fn sound_kernels_pass_the_self_test_of_every_case() {
    let as_shipped = GpuOptions { shaders: Shaders::Unchecked, ..options() };
    let Some(device) = open(&as_shipped) else { return };
    let mut kinds = vec!["encoder and cross", "gather and splice", "k4v3", "head linear", "convol"];
    for case in kiln_conformance::cases().iter().filter(|case| case.size < Size::Huge) {
        let kind = kinds.iter().position(|kind| case.name.contains(kind));
        if kind.map(|index| kinds.remove(index)).is_some() || !super::is_software(&device) {
            let trial = case.trial().unwrap();
            let report = device.doctor(Some((&trial.network, &trial.limits))).unwrap();
            assert!(!report.failed(), "{}: {report}", case.name);
        }
    }
    assert!(kinds.is_empty(), "no case is named like {kinds:?}");
}

#[test]
fn a_wrong_kernel_is_replaced_by_its_plainer_variant() {
    let Some(device) = broken("include/tiles.wgsl", "coopLoad<Right>", "coopLoadT<Right>") else {
        return;
    };
    if device.registry.cooperative_tile.is_none() {
        return super::skipped("it needs cooperative matrices");
    }
    let cases = kiln_conformance::cases();
    let case = cases.iter().find(|case| case.size == Size::Small && case.name.contains("linear"));
    case.unwrap().check(&device, Arithmetic::Half).unwrap();
    let disabled = Vec::from_iter(device.working_registry().disabled);
    assert_eq!(disabled, [Optional::TileMatvec, Optional::CooperativeMatmul]);

    let (network, limits) = norm_and_linear();
    let report = device.doctor(Some((&network, &limits))).unwrap();
    assert!(report.failed());
    assert!(report.to_string().contains("cooperative_matmul: off (it failed"), "{report}");
}

#[test]
fn each_decoding_kernel_that_is_wrong_gives_way_alone() {
    let network_case = |case: &Case| case.name.starts_with("dense network affine4");
    let trial = kiln_conformance::cases().into_iter().find(network_case).unwrap().trial().unwrap();
    for (file, right, wrong, optional) in [
        ("half_matvec.wgsl", "], 8h);", "], 7h);", Optional::HalfMatvec),
        // Only a split context meets this fault.
        ("row_attention.wgsl", "] = results[index];", "] = 0.0;", Optional::RowAttention),
    ] {
        let Some(device) = broken(file, right, wrong) else { return };
        device.load(&trial.network, &trial.limits, &trial.capacity, &|_| {}).unwrap();
        let used =
            optional != Optional::HalfMatvec || !device.registry.tuning.half_matvec.is_empty();
        let disabled = Vec::from_iter(device.working_registry().disabled);
        assert_eq!(disabled, Vec::from_iter(used.then_some(optional)));
    }
}

#[test]
fn a_kernel_that_does_not_compile_is_replaced() {
    let Some(device) = broken("pack.wgsl", "const PEAK", "constant PEAK") else { return };
    let (network, limits) = norm_and_linear();
    device.load(&network, &limits, &Capacity::default(), &|_| {}).unwrap();
    assert_eq!(Vec::from_iter(device.working_registry().disabled), [Optional::Matmul]);
}

#[test]
fn a_wrong_kernel_with_no_plainer_variant_stops_the_load() {
    let Some(device) = broken("matvec.wgsl", "* next_weights;", "* 2.0;") else { return };
    let (network, limits) = norm_and_linear();
    let error = device.load(&network, &limits, &Capacity::default(), &|_| {}).err().unwrap();
    assert!(matches!(&error, Error::Unsupported(text) if text.contains("matvec")), "{error}");
}

#[test]
fn a_lost_device_fails_every_call_and_names_the_cause() {
    let Some(device) = open(&options()) else { return };
    let (network, limits) = norm_and_linear();
    let mut backend = device.load(&network, &limits, &Capacity::default(), &|_| {}).unwrap();
    backend.forward(ProgramId::DECODER, &one_row()).unwrap();
    backend.pick(&[]).unwrap();
    device.context.device.destroy();
    device.context.wait(None).unwrap_err();
    for error in [
        backend.wait().err(),
        backend.forward(ProgramId::DECODER, &one_row()).err(),
        backend.pick(&[]).err(),
    ] {
        assert!(matches!(&error, Some(Error::Device(text)) if text.contains("lost")), "{error:?}");
    }
}

#[test]
fn a_failed_allocation_names_its_size_and_spares_the_device() {
    let Some(device) = open(&options()) else { return };
    let error = device.context.storage("the cache", 1 << 50).unwrap_err().to_string();
    assert!(error.contains("1125899906842624 bytes for the cache"), "{error}");
    device.context.check().unwrap();
}

#[test]
fn bad_options_are_refused_by_name() {
    let unknown = GpuOptions { disabled_kernels: vec!["matmull".into()], ..options() };
    let error = GpuDevice::open(&unknown).err().unwrap().to_string();
    assert!(error.contains("`matmull`") && error.contains("cooperative_matmul"), "{error}");
    for (json, field) in [(r#"{"threads": 48}"#, "threads"), (r#"{"thread": 32}"#, "`thread`")] {
        let error =
            crate::registry::Tuning::apple().with_overrides(json, 32).unwrap_err().to_string();
        assert!(error.contains(field), "{error}");
    }
}
