//! Finds the fastest kernel sizes for this GPU, and keeps them.

use crate::load_error;
use kiln::internal::{Workload, build};
use kiln::{Device, LoadOptions, Progress, Result};
use kiln_gpu::tune::{Order, Outcome};
use kiln_program::{Device as _, DeviceMemory};
use kiln_runtime::{home, open_gpu, prefill_rows};
use std::time::Duration;

/// On the first layers of `model`, or with none of a shape that has every common kind of layer.
/// `tried` gets what is being tried, how many came before it, and their count.
pub fn tune(
    model: Option<&str>,
    options: &LoadOptions,
    patience: Duration,
    progress: &dyn Fn(Progress),
    tried: &dyn Fn(&'static str, usize, usize),
) -> Result<Outcome> {
    if !matches!(options.device, Device::Auto | Device::Gpu) {
        return Err(load_error("only a GPU's kernels are tuned; leave out --device"));
    }
    let gpu = open_gpu(&crate::device_options(options)).map_err(load_error)?;
    let folder =
        home::tuning().ok_or_else(|| load_error("there is no home folder; set KILN_HOME"))?;
    let common = crate::shape_file(include_str!("../../../shapes/hybrid-35b-a3b.json"))?;
    let common = common.path().to_string_lossy();
    let name = model.unwrap_or(&common);
    let mut options = options.clone();
    options.text_only = true;
    let built = build(&crate::checkpoint_or_shape(name, progress)?, &options)?;
    if built.speech.is_some() {
        return Err(load_error(format!("{name} is a speech model; tune with a text model")));
    }
    let rows = options.prefill_tokens.unwrap_or(prefill_rows(gpu.memory()));
    let limits = &Workload::serving(&options).limits(&built, &options, rows);
    let free_bytes = match gpu.memory() {
        DeviceMemory::Dedicated { free } => free,
        DeviceMemory::Shared { .. } => crate::host_ceiling(&options),
    };
    let order = Order { network: &built.network, limits, folder: &folder, patience, free_bytes };
    gpu.tune(&order, tried).map_err(load_error)
}
