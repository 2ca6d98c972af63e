//! What the `kiln` command needs beyond the public API. Internal, and free to change.

mod bench;
mod doctor;
mod perplexity;
mod tune;

pub use bench::{Bench, Measurement, Workloads};
pub use doctor::{Diagnosis, diagnose, write_metal_source};
pub use kiln::internal::fetch;
pub use kiln_checkpoint::hub::{CachedModel, Store};
pub use kiln_checkpoint::{Mode as QuantizationMode, Quantization};
pub use kiln_models::drafters::find_published;
pub use kiln_models::hub;
pub use kiln_program::{MAX_TENTATIVE as MOST_DRAFTED, OpProfile, Peak};
pub use kiln_runtime::{format_bytes, home};
pub use perplexity::{Perplexity, perplexity};
pub use tune::tune;

use kiln::{Error, HostOptions, LoadOptions, Progress, Result};
use kiln_checkpoint::Package;
use kiln_models::drafters::MtpHead;
use kiln_runtime::{Ceiling, DeviceOptions};
use std::ops::ControlFlow;
use std::path::Path;

/// Writes an MLX checkpoint. `written` gets the bytes done and their total, and may call it off.
pub fn quantize(
    folder: &Path,
    out: &Path,
    quantization: Quantization,
    written: &dyn Fn(u64, u64) -> ControlFlow<()>,
) -> Result<()> {
    let package = Package::open(folder).map_err(load_error)?;
    kiln_models::quantize(&package, out, quantization, &|at| written(at.done, at.total))
        .map_err(load_error)
}

pub fn has_mtp_head(model: &Path) -> bool {
    let head = Package::open(model).and_then(|package| MtpHead::of(&package));
    matches!(head, Ok(MtpHead::Inside | MtpHead::Beside(_)))
}

/// The most host memory that the process may take.
pub fn host_ceiling(options: &LoadOptions) -> u64 {
    Ceiling::of_machine(options.max_memory).bytes
}

/// Whether `name` is a lone config file, which stands for that shape with random weights.
pub fn is_shape(name: &str) -> bool {
    Path::new(name).is_file() && !kiln_checkpoint::gguf::is_gguf(name.as_ref())
}

fn checkpoint_or_shape(name: &str, progress: &dyn Fn(Progress)) -> Result<Package> {
    if is_shape(name) {
        Package::random(name.as_ref())
    } else {
        Package::open(&fetch(name, progress)?)
    }
    .map_err(load_error)
}

/// A config that is built in, as a file that lasts as long as the result.
fn shape_file(config: &str) -> Result<tempfile::NamedTempFile> {
    let file = tempfile::NamedTempFile::new().map_err(load_error)?;
    std::fs::write(&file, config).map_err(load_error)?;
    Ok(file)
}

fn device_options(options: &LoadOptions) -> DeviceOptions {
    DeviceOptions::from(&HostOptions::from(options))
}

fn load_error(cause: impl ToString) -> Error {
    Error::Load(cause.to_string())
}
