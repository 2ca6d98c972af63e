//! What the `kiln` command needs beyond the public API. Internal, and free to change.

mod bench;
mod doctor;
mod perplexity;

pub use crate::load::fetch;
pub use crate::memory::format_bytes;
pub use bench::{Bench, Measurement, Workloads};
pub use doctor::{Diagnosis, diagnose, write_metal_source};
pub use kiln_checkpoint::{Mode as QuantizationMode, Quantization};
pub use kiln_models::hub;
pub use kiln_program::{MAX_TENTATIVE as MOST_DRAFTED, OpProfile, Peak};
pub use perplexity::{Perplexity, perplexity};

use crate::memory::Budget;
use crate::{Error, LoadOptions, Progress, Result};
use kiln_checkpoint::Package;
use std::ops::ControlFlow;
use std::path::Path;

/// Writes an MLX checkpoint. `written` gets the bytes done and their total, and may call it off.
pub fn quantize(
    folder: &Path,
    out: &Path,
    quantization: Quantization,
    written: &dyn Fn(u64, u64) -> ControlFlow<()>,
) -> Result<()> {
    let package = Package::open(folder).map_err(Error::load)?;
    kiln_models::quantize(&package, out, quantization, &|at| written(at.done, at.total))
        .map_err(Error::load)
}

/// The most host memory that the process may take.
pub fn host_ceiling(options: &LoadOptions) -> u64 {
    Budget::of_host(options).ceiling
}

/// Whether `name` is a lone config file, which stands for that shape with random weights.
pub fn is_shape(name: &str) -> bool {
    Path::new(name).is_file()
}

fn checkpoint_or_shape(name: &str, progress: &dyn Fn(Progress)) -> Result<Package> {
    if is_shape(name) {
        Package::random(name.as_ref())
    } else {
        Package::open(&fetch(name, progress)?)
    }
    .map_err(Error::load)
}
