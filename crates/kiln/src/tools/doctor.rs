//! A report of the machine and its kernels, fit for a bug report.

use crate::load::{self, Processor, Workload};
use crate::memory::{Budget, format_bytes};
use crate::{Device, Error, LoadOptions, Progress, Result};
use kiln_program::{Limits, Network};
use std::env::consts::{ARCH, OS};
use std::path::Path;

pub struct Diagnosis {
    pub report: String,
    /// Whether a kernel failed its self-test.
    pub failed: bool,
}

/// Tests the kernels that `model` would use, or with none a typical set.
pub fn diagnose(
    model: Option<&str>,
    options: &LoadOptions,
    progress: &dyn Fn(Progress),
) -> Result<Diagnosis> {
    let subject = subject(model, options, progress)?;
    let budget = Budget::of_host(options);
    let mut lines = vec![
        format!("kiln {} on {OS} {ARCH}", env!("CARGO_PKG_VERSION")),
        format!("memory: {} is what {}", format_bytes(budget.ceiling), budget.reason),
        Processor::cpu(options).device.description(),
    ];
    if let (Some(name), Some((network, _))) = (model, &subject) {
        let weights = format_bytes(network.matrices().iter().map(|matrix| matrix.bytes()).sum());
        lines.push(format!("model: {name}, with {weights} of weights"));
    }
    let mut failed = false;
    if matches!(options.device, Device::Auto | Device::Gpu) {
        match load::open_gpu(options) {
            Ok(gpu) => {
                let subject = subject.as_ref().map(|(network, limits)| (network, limits));
                let report = gpu.doctor(subject).map_err(Error::load)?;
                failed = report.failed();
                lines.push(report.to_string());
            }
            Err(kiln_program::Error::Unsupported(cause)) if options.device == Device::Auto => {
                lines.push(format!("gpu: {cause}; models run on the CPU"));
            }
            Err(error) => return Err(Error::load(error)),
        }
    }
    Ok(Diagnosis { report: lines.join("\n"), failed })
}

/// Writes those kernels as a Mac would compile them, and returns how many files that took.
pub fn write_metal_source(
    folder: &Path,
    model: Option<&str>,
    options: &LoadOptions,
    progress: &dyn Fn(Progress),
) -> Result<usize> {
    let subject = subject(model, options, progress)?;
    let subject = subject.as_ref().map(|(network, limits)| (network, limits));
    kiln_gpu::write_metal_source(folder, subject).map_err(Error::load)
}

fn subject(
    model: Option<&str>,
    options: &LoadOptions,
    progress: &dyn Fn(Progress),
) -> Result<Option<(Network, Limits)>> {
    let Some(name) = model else { return Ok(None) };
    let built = load::build(&super::checkpoint_or_shape(name, progress)?, options)?;
    let limits = Workload::serving(options).limits(&built, options, load::PREFILL_ROWS);
    Ok(Some((built.network, limits)))
}
