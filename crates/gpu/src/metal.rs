//! The kernels as they are built for Apple's chips, which needs no device.

use crate::plan::{Job, Plan};
use crate::registry::Registry;
use crate::sample;
use crate::shader::Templates;
use kiln_program::{Error, Limits, Network, Result};
use naga::back::msl;
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use std::path::Path;

/// Writes the Metal source of each kernel of a network, or of a small built-in one, into `folder`.
/// Returns the number of files.
pub fn write_metal_source(folder: &Path, model: Option<(&Network, &Limits)>) -> Result<usize> {
    let sample = sample::sample()?;
    let (network, limits) = model.unwrap_or((&sample.0, &sample.1));
    let plan = Plan::new(Job::new(network, limits, &Registry::metal()))?;
    let unwritable = |error| Error::Device(format!("cannot write {}: {error}", folder.display()));
    std::fs::create_dir_all(folder).map_err(unwritable)?;
    let templates = Templates::default();
    for (index, variant) in plan.variants.iter().enumerate() {
        let kernel = variant.kernel;
        let source = templates.render(variant).and_then(|wgsl| translate(&parse(&wgsl)?));
        let source = source.map_err(|cause| {
            Error::Unsupported(format!("the kernel {kernel} does not translate to Metal: {cause}"))
        })?;
        let text = format!("// {kernel}: {}\n{source}", variant.summary());
        std::fs::write(folder.join(format!("{kernel}_{index}.metal")), text).map_err(unwritable)?;
    }
    Ok(plan.variants.len())
}

/// A valid module, with only what its entry point uses.
pub fn parse(wgsl: &str) -> Result<(naga::Module, ModuleInfo), String> {
    let mut module = naga::front::wgsl::parse_str(wgsl).map_err(|e| e.emit_to_string(wgsl))?;
    let capabilities = msl::supported_capabilities() - Capabilities::FLOAT64;
    let validate = |module: &naga::Module| {
        let mut validator = Validator::new(ValidationFlags::all(), capabilities);
        validator.validate(module).map_err(|error| error.emit_to_string(wgsl))
    };
    validate(&module)?;
    naga::compact::compact(&mut module, naga::compact::KeepUnused::No);
    validate(&module).map(|info| (module, info))
}

pub fn translate((module, info): &(naga::Module, ModuleInfo)) -> Result<String, String> {
    let options = msl::Options {
        lang_version: (3, 0),
        zero_initialize_workgroup_memory: false,
        force_loop_bounding: false,
        ..msl::Options::default()
    };
    let written = msl::write_string(module, info, &options, &msl::PipelineOptions::default());
    let (source, translated) = written.map_err(|error| error.to_string())?;
    let mut entry_points = translated.entry_point_names.into_iter();
    entry_points.find_map(|name| name.err()).map_or(Ok(source), |error| Err(error.to_string()))
}
