//! The text that wgpu gives Apple's compiler, made with no device.

use crate::plan::{Job, Plan};
use crate::registry::{Optional, Registry};
use crate::sample;
use crate::shader::{Access, Templates, Variant};
use kiln_program::{Error, Limits, Network, Result};
use naga::back::msl;
use naga::proc::{BoundsCheckPolicies, BoundsCheckPolicy};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use naga::{ResourceBinding, ShaderStage};
use std::path::Path;

/// That of macOS 15. Others change only the comment on the source's first line.
pub const LANGUAGE_VERSION: (u8, u8) = (3, 2);
const ENTRY_POINT: &str = "main";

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
        let source = source(&templates, variant).map_err(|cause| {
            Error::Unsupported(format!("the kernel {kernel} does not translate to Metal: {cause}"))
        })?;
        let file = folder.join(format!("{kernel}_{index}.metal"));
        std::fs::write(file, source).map_err(unwritable)?;
    }
    Ok(plan.variants.len())
}

pub fn source(templates: &Templates, variant: &Variant) -> Result<String, String> {
    translate(&parse(&templates.render(variant)?)?, variant, LANGUAGE_VERSION)
}

/// A valid module. wgpu keeps the functions that nothing calls, so they must compile too.
pub fn parse(wgsl: &str) -> Result<(naga::Module, ModuleInfo), String> {
    let module = naga::front::wgsl::parse_str(wgsl).map_err(|e| e.emit_to_string(wgsl))?;
    let capabilities = msl::supported_capabilities() - Capabilities::FLOAT64;
    let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
    info.map(|info| (module, info)).map_err(|error| error.emit_to_string(wgsl))
}

/// Does what `load_shader` of wgpu-hal's Metal backend does with a shader that has no runtime checks.
/// A test fails when wgpu's version changes, until this has been compared with it again.
pub fn translate(
    (module, info): &(naga::Module, ModuleInfo),
    variant: &Variant,
    lang_version: (u8, u8),
) -> Result<String, String> {
    let entry_point = Some((ShaderStage::Compute, ENTRY_POINT));
    let (module, info) = naga::back::pipeline_constants::process_overrides(
        module,
        info,
        entry_point,
        &Default::default(),
    )
    .map_err(|error| error.to_string())?;
    let unchecked = BoundsCheckPolicy::Unchecked;
    // Every field is named, so that a new one stops the build.
    let options = msl::Options {
        lang_version,
        per_entry_point_map: [(ENTRY_POINT.to_owned(), resources(variant))].into(),
        inline_samplers: Vec::new(),
        spirv_cross_compatibility: false,
        fake_missing_bindings: false,
        bounds_check_policies: BoundsCheckPolicies {
            index: unchecked,
            buffer: unchecked,
            image_load: unchecked,
            binding_array: unchecked,
        },
        zero_initialize_workgroup_memory: !variant.relies_on.contains(&Optional::UnzeroedMemory),
        force_loop_bounding: false,
        task_dispatch_limits: None,
        mesh_shader_primitive_indices_clamp: false,
        emit_int_div_checks: false,
        ray_query_initialization_tracking: false,
    };
    let pipeline = msl::PipelineOptions {
        entry_point: Some((ShaderStage::Compute, ENTRY_POINT.to_owned())),
        allow_and_force_point_size: false,
        vertex_pulling_transform: true,
        vertex_buffer_mappings: Vec::new(),
        binding_array_length_map: Default::default(),
    };
    let written = msl::write_string(&module, &info, &options, &pipeline);
    let (source, translated) = written.map_err(|error| error.to_string())?;
    let mut entry_points = translated.entry_point_names.into_iter();
    entry_points.find_map(|name| name.err()).map_or(Ok(source), |error| Err(error.to_string()))
}

/// wgpu's slots: the immediates, the bindings in their order, and then the sizes of those.
fn resources(variant: &Variant) -> msl::EntryPointResources {
    let targets = (0..).zip(&variant.bindings).map(|(binding, bound)| {
        let (buffer, mutable) = (Some(1 + binding as msl::Slot), bound.access == Access::Write);
        let target = msl::BindTarget { buffer, mutable, ..Default::default() };
        (ResourceBinding { group: 0, binding }, target)
    });
    msl::EntryPointResources {
        resources: targets.collect(),
        immediates_buffer: Some(0),
        sizes_buffer: Some(1 + variant.bindings.len() as msl::Slot),
    }
}
