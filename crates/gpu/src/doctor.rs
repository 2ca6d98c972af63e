//! The device, its kernels and their self-test, in a form fit for a bug report.

use crate::device::Choice;
use crate::options::SelfTest;
use crate::parallel::lock;
use crate::registry::{Optional, Registry};
use crate::{GpuDevice, sample};
use kiln_program::{Device, DeviceMemory, Limits, Network, Result};
use std::collections::{BTreeMap, BTreeSet};
use std::fmt;

pub struct Report {
    sections: Vec<(&'static str, Vec<String>)>,
    failed: bool,
    usable: bool,
}

impl Report {
    /// Whether any kernel failed, even if a plainer one took its place.
    pub fn failed(&self) -> bool {
        self.failed
    }

    /// Whether every op has a kernel that passed.
    pub fn usable(&self) -> bool {
        self.usable
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sections.iter().try_for_each(|(title, lines)| {
            writeln!(f, "{title}")?;
            lines.iter().try_for_each(|line| writeln!(f, "  {line}"))
        })
    }
}

impl GpuDevice {
    /// Compiles and checks the kernels of a network, or of a small built-in one. Reads no weights.
    pub fn doctor(&self, model: Option<(&Network, &Limits)>) -> Result<Report> {
        let sample = sample::sample()?;
        let (network, limits) = model.unwrap_or((&sample.0, &sample.1));
        let choice = self.choose(network, limits, SelfTest::Run, &|_| {});
        let fallbacks = lock(&self.fallbacks).clone();
        let mut results: Vec<_> = fallbacks.iter().map(|(_, f)| format!("FAILED  {f}")).collect();
        let mut sections = vec![
            ("Device", self.device_lines()),
            ("Optional kernels", Optional::ALL.map(|optional| self.status(optional)).into()),
        ];
        match &choice {
            Ok(choice) => {
                sections.push(("Kernels", kernel_lines(choice)));
                results.extend(choice.passed.iter().map(|passed| {
                    let kernels = BTreeSet::from_iter(passed.launched.iter().map(|v| v.kernel));
                    let (op, kernels) = (passed.op, Vec::from_iter(kernels).join(", "));
                    format!(
                        "ok      {op} ({kernels}): {:.0}% of the tolerance",
                        100.0 * passed.share
                    )
                }));
            }
            Err(error) => results.push(format!("FAILED  {error}")),
        }
        sections.push(("Self-test against the reference", results));
        let usable = choice.is_ok();
        Ok(Report { sections, failed: !usable || !fallbacks.is_empty(), usable })
    }

    fn device_lines(&self) -> Vec<String> {
        let info = self.context.adapter.get_info();
        let Registry { lanes, workgroup_bytes, binding_bytes, tuning, .. } =
            &self.working_registry();
        let tile = self.registry.cooperative_tile;
        let mebibytes = |bytes: u64| format!("{} MiB", bytes >> 20);
        let memory = match self.memory() {
            DeviceMemory::Dedicated { free } => format!("its own, {} free", mebibytes(free)),
            DeviceMemory::Shared { recommended: None } => "the host's".into(),
            DeviceMemory::Shared { recommended: Some(bytes) } => {
                format!("the host's, at most {} recommended", mebibytes(bytes))
            }
        };
        let features: Vec<_> = self.context.device.features().iter_names().map(|f| f.0).collect();
        let caveat = match info.name.contains("Paravirtual") {
            true => "; a virtual machine's GPU, which says little about a real Mac's",
            false => "",
        };
        vec![
            format!("adapter: {} ({:?}, {:?}){caveat}", info.name, info.device_type, info.backend),
            format!("driver: {} {}", info.driver, info.driver_info),
            format!("features: {}", features.join(", ")),
            format!(
                "subgroups: {} to {}; kernels work in teams of {lanes}",
                info.subgroup_min_size, info.subgroup_max_size
            ),
            format!("cooperative matrices: {}", tile.map_or("none".into(), |n| format!("{n}x{n}"))),
            format!("workgroup memory: {} KiB", workgroup_bytes >> 10),
            format!("largest buffer: {}", mebibytes(*binding_bytes)),
            format!("memory: {memory}"),
            format!("tuning table: {}", tuning.name),
        ]
    }

    fn status(&self, optional: Optional) -> String {
        let needs_tiles = matches!(
            optional,
            Optional::CooperativeMatmul | Optional::CooperativeAttention | Optional::TileMatvec
        );
        let working = self.working_registry();
        let reason = if !self.registry.allows(optional) {
            "switched off"
        } else if needs_tiles && self.registry.cooperative_tile.is_none() {
            "the device has no cooperative matrices"
        } else if optional == Optional::HalfMatvec && self.registry.tuning.half_matvec.is_empty() {
            "it is not known to be faster on this device"
        } else if !working.allows(optional) {
            "it failed the self-test"
        } else if optional == Optional::TileMatvec && !working.allows(Optional::CooperativeMatmul) {
            "it needs cooperative_matmul"
        } else {
            return format!("{}: on", optional.name());
        };
        format!("{}: off ({reason}); using {}", optional.name(), optional.fallback())
    }
}

/// Each kind of work, and the variants that share it out by row count.
fn kernel_lines(choice: &Choice) -> Vec<String> {
    let plan = &choice.plan;
    let mut variants: BTreeMap<&str, Vec<usize>> = BTreeMap::new();
    for dispatch in plan.programs.iter().flat_map(|it| it.dispatches.iter().chain(&it.pick)) {
        let known = variants.entry(&dispatch.label).or_default();
        if !known.contains(&dispatch.variant) {
            known.push(dispatch.variant);
        }
    }
    let lines = variants.into_iter().flat_map(|(label, ids)| {
        let lines = ids.into_iter().map(|id| format!("  {}", plan.variants[id].summary()));
        std::iter::once(label.to_owned()).chain(lines)
    });
    lines.collect()
}
