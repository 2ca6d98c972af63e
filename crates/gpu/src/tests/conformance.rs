//! The table of op cases, on each set of kernels.

use super::{is_software, open, options, skipped};
use crate::plan::{Job, Plan};
use crate::registry::Optional;
use crate::{Geometry, GpuDevice, GpuOptions, Shaders};
use kiln_conformance::{Arithmetic, Size, Trial, assert_conforms, cases};
use std::collections::BTreeSet;

fn without(disabled: &[Optional]) -> GpuOptions {
    GpuOptions { disabled_kernels: disabled.iter().map(|o| o.name().into()).collect(), ..options() }
}

/// A software adapter needs seconds to compile each case's kernels, so it takes only the small cases
/// that `wanted` names, or those that `KILN_CASES` does.
fn assert_conforms_in_time(device: &GpuDevice, largest: Size, wanted: impl Fn(&str) -> bool) {
    if !is_software(device) || std::env::var_os("KILN_CASES").is_some() {
        return assert_conforms(device, Arithmetic::Half, largest);
    }
    let mut cases = cases();
    cases.retain(|case| case.size == Size::Small && wanted(&case.name));
    assert!(!cases.is_empty());
    for case in cases {
        case.check(device, Arithmetic::Half)
            .unwrap_or_else(|fault| panic!("{}: {fault}", case.name));
    }
}

fn multiplies_weights(name: &str) -> bool {
    name.contains("linear") || name.starts_with("experts")
}

#[test]
fn the_chosen_kernels_conform_in_linears() {
    let Some(device) = open(&options()) else { return };
    // All kernels share the decoders, and `embed` checks each format's. Here is one of each kind.
    let further = ["affine3g64", "bf16", "nvfp4", "Q4_K", "IQ4_XS"];
    assert_conforms_in_time(&device, Size::Real, |name| {
        let is_further = name.strip_prefix("linear ").is_some_and(|rest| further.contains(&rest));
        multiplies_weights(name) && (is_further || name.contains("affine4g64"))
    });
}

#[test]
fn the_chosen_kernels_conform_in_other_ops() {
    let Some(device) = open(&options()) else { return };
    let attentions = ["f16 2/1x100", "f16 4/2x64 Window", "f16 3/1", "k8v3 4/2", "k4v3", "k5v2"];
    assert_conforms_in_time(&device, Size::Small, |name| match name.strip_prefix("attention ") {
        Some(shape) => attentions.iter().any(|wanted| shape.starts_with(wanted)),
        None => !multiplies_weights(name),
    });
}

#[test]
fn the_kernels_as_shipped_conform_at_full_size() {
    let Some(device) = open(&GpuOptions { shaders: Shaders::Unchecked, ..options() }) else {
        return;
    };
    if is_software(&device) {
        return skipped("it needs a hardware GPU");
    }
    assert_conforms(&device, Arithmetic::Half, Size::Huge);
}

#[test]
fn the_fallback_kernels_conform() {
    let all_but_matmul = Optional::ALL.into_iter().filter(|&optional| optional != Optional::Matmul);
    let Some(device) = open(&without(&Vec::from_iter(all_but_matmul))) else { return };
    let sample =
        ["dense network", "experts affine4g64", "head linear bf16", "k8v3 3/1", "delta 3/3"];
    assert_conforms_in_time(&device, Size::Small, |name| sample.iter().any(|s| name.contains(s)));
}

/// Unrolled kernels take a software adapter long to compile, so it gets one network of them.
#[test]
fn kernels_as_unrolled_for_hardware_conform() {
    let tuning = Some(r#"{"rolled_loops": false, "vector_tiles": true}"#.into());
    let Some(device) = open(&GpuOptions { tuning, ..options() }) else { return };
    let cases = cases();
    let case = cases.iter().find(|case| case.name.starts_with("dense network affine4"));
    case.unwrap().check(&device, Arithmetic::Half).unwrap();
}

#[test]
fn metals_geometry_conforms() {
    let Some(native) = open(&options()) else { return };
    if native.registry.lanes != 32 {
        return skipped("it needs subgroups of 32");
    }
    let device = open(&GpuOptions { geometry: Geometry::MetalStandIn, ..options() });
    assert_conforms(&device.unwrap(), Arithmetic::Half, Size::Real);
}

#[test]
fn weights_split_across_bindings_conform() {
    let Some(mut device) = open(&options()) else { return };
    let mut split_ops = BTreeSet::new();
    for case in cases().iter().filter(|case| case.size == Size::Small) {
        let Trial { network, limits, .. } = case.trial().unwrap();
        let mut nodes = network.programs[0].nodes.iter();
        let Some(node) = nodes.find(|node| !node.op.matrices().is_empty()) else { continue };
        device.registry.part_bytes = node.op.matrices()[0].bytes() * 3 / 4;
        let plan = Plan::new(Job::new(&network, &limits, &device.registry));
        if plan.is_ok_and(|plan| plan.parts.len() > 1) && split_ops.insert(node.op.name()) {
            case.check(&device, Arithmetic::Half).unwrap();
        }
    }
    assert!(split_ops.len() >= 3, "only {split_ops:?} were split");
}
