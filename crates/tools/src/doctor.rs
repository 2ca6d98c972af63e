//! A report of the machine and its kernels, fit for a bug report.

use super::{Bench, Workloads};
use kiln::internal::{Workload, build, describe_ceiling};
use kiln::{Device, LoadOptions, Progress, Result, Sampling};
use kiln_program::{Limits, Network};
use kiln_runtime::{Ceiling, PREFILL_ROWS, Processor, format_bytes, open_gpu};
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
    let device = crate::device_options(options);
    let mut lines = vec![
        format!("kiln {} on {OS} {ARCH}", env!("CARGO_PKG_VERSION")),
        format!("memory: {}", describe_ceiling(Ceiling::of_machine(options.max_memory))),
        Processor::cpu(&device).device.description(),
    ];
    if let (Some(name), Some((network, _))) = (model, &subject) {
        let weights = format_bytes(network.matrices().iter().map(|matrix| matrix.bytes()).sum());
        lines.push(format!("model: {name}, with {weights} of weights"));
    }
    let (mut failed, mut verdict) = (false, "the CPU was chosen, so no GPU was tested");
    if matches!(options.device, Device::Auto | Device::Gpu) {
        match open_gpu(&device) {
            Ok(gpu) => {
                let subject = subject.as_ref().map(|(network, limits)| (network, limits));
                let report = gpu.doctor(subject).map_err(crate::load_error)?;
                failed = report.failed();
                verdict = match (failed, report.usable()) {
                    (false, _) => "the GPU passed every check",
                    (true, true) => "the GPU is right only on plainer kernels, so it is slower",
                    (true, false) => "the GPU gives wrong results, so `auto` uses the CPU",
                };
                lines.push(report.to_string().trim_end().into());
            }
            Err(kiln_program::Error::Unsupported(cause)) if options.device == Device::Auto => {
                lines.push(format!("gpu: {cause}"));
                verdict = "there is no usable GPU, so models run on the CPU";
            }
            Err(error) => return Err(crate::load_error(error)),
        }
    }
    let speed = speed(options).unwrap_or_else(|error| format!("not measured: {error}"));
    lines.extend([format!("speed: {speed}"), format!("verdict: {verdict}")]);
    Ok(Diagnosis { report: lines.join("\n"), failed })
}

/// Always on the same small shape, so that reports can be compared.
fn speed(options: &LoadOptions) -> Result<String> {
    let shape = crate::shape_file(include_str!("../../../shapes/dense-0.6b.json"))?;
    // A software adapter would take minutes, and the reference backend longer.
    let device = if options.device == Device::Cpu { Device::Cpu } else { Device::Auto };
    let mut options = options.clone();
    (options.device, options.max_context) = (device, None);
    let (prefill, decode, mut sampling) = (256, 32, Sampling::default());
    sampling.temperature = 0.0;
    let work = Workloads {
        prefill,
        decode,
        depth: 0,
        streams: 1,
        wrong_drafts: None,
        acceptance: None,
        sampling,
        repetitions: 1,
        profile: false,
    };
    let mut bench = Bench::load(&shape.path().to_string_lossy(), &options, work, &|_| {})?;
    let [reads, writes] =
        [bench.prefill()?, bench.decode()?].map(|run| run.map_or(0.0, |run| run.tokens_per_second));
    Ok(format!(
        "{reads:.0} tokens/s in a prefill of {prefill}, and {writes:.0} in decoding, for dense-0.6b \
         with random weights on {}",
        bench.device()
    ))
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
    kiln_gpu::write_metal_source(folder, subject).map_err(crate::load_error)
}

fn subject(
    model: Option<&str>,
    options: &LoadOptions,
    progress: &dyn Fn(Progress),
) -> Result<Option<(Network, Limits)>> {
    let Some(name) = model else { return Ok(None) };
    let built = build(&super::checkpoint_or_shape(name, progress)?, options)?;
    let limits = Workload::serving(options).limits(&built, options, PREFILL_ROWS);
    Ok(Some((built.network, limits)))
}
