//! Compiles kernel variants, each once.

use crate::context::Context;
use crate::options::Shaders;
use crate::parallel::{self, lock};
use crate::registry::Optional;
use crate::shader::{Access, Templates, Variant};
use kiln_program::LoadProgress;
use std::collections::{BTreeSet, HashMap};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Mutex;

const MOST_THREADS: usize = 16;

#[derive(Clone)]
pub struct Pipeline {
    pub compiled: wgpu::ComputePipeline,
    layout: wgpu::BindGroupLayout,
}

impl Pipeline {
    pub fn bind<'a>(
        &self,
        context: &Context,
        buffers: impl Iterator<Item = &'a wgpu::Buffer>,
    ) -> wgpu::BindGroup {
        let entry = |(binding, buffer): (u32, &'a wgpu::Buffer)| wgpu::BindGroupEntry {
            binding,
            resource: buffer.as_entire_binding(),
        };
        let entries: Vec<_> = (0..).zip(buffers).map(entry).collect();
        let descriptor =
            wgpu::BindGroupDescriptor { label: None, layout: &self.layout, entries: &entries };
        context.device.create_bind_group(&descriptor)
    }
}

/// Kernels that did not compile, or that gave a wrong answer together.
#[derive(Clone, Debug)]
pub struct Fault {
    pub kernels: BTreeSet<&'static str>,
    pub relies_on: BTreeSet<Optional>,
    pub cause: String,
}

impl Fault {
    pub fn of<'a>(variants: impl Iterator<Item = &'a Variant> + Clone, cause: String) -> Self {
        let kernels = variants.clone().map(|variant| variant.kernel).collect();
        let relies_on = variants.flat_map(|variant| &variant.relies_on).copied().collect();
        Self { kernels, relies_on, cause }
    }
}

impl std::fmt::Display for Fault {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let kernels = Vec::from_iter(self.kernels.iter().copied()).join(" + ");
        write!(f, "the GPU kernel {kernels} {}", self.cause)
    }
}

pub struct Pipelines {
    context: Context,
    templates: Templates,
    shaders: Shaders,
    lanes: usize,
    compiled: Mutex<HashMap<Variant, Pipeline>>,
}

impl Pipelines {
    pub fn new(context: Context, templates: Templates, shaders: Shaders, lanes: usize) -> Self {
        Self { context, templates, shaders, lanes, compiled: Mutex::default() }
    }

    /// A pipeline for each variant, in their order.
    pub fn get(
        &self,
        variants: &[Variant],
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Vec<Pipeline>, Fault> {
        let known = |variant: &&Variant| lock(&self.compiled).contains_key(variant);
        let missing: Vec<_> = variants.iter().filter(|variant| !known(variant)).collect();
        let (done, total) = (Mutex::new(0), missing.len());
        let compile = |(): &mut (), &variant: &&Variant| {
            // A fault in the shader compiler is one more reason to take a plainer kernel.
            let compiled = catch_unwind(AssertUnwindSafe(|| self.compile(variant)))
                .unwrap_or_else(|_| Err("the compiler panicked".into()));
            let pipeline = compiled.map_err(|cause| {
                Fault::of(std::iter::once(variant), format!("does not compile: {cause}"))
            })?;
            tracing::debug!("compiled the GPU kernel {}: {}", variant.kernel, variant.summary());
            lock(&self.compiled).insert(variant.clone(), pipeline);
            let mut done = lock(&done);
            *done += 1;
            progress(LoadProgress::Kernels { done: *done, total });
            Ok(())
        };
        parallel::each(&missing, MOST_THREADS, || Ok(()), compile)?;
        let compiled = lock(&self.compiled);
        Ok(variants.iter().map(|variant| compiled[variant].clone()).collect())
    }

    fn compile(&self, variant: &Variant) -> Result<Pipeline, String> {
        let device = &self.context.device;
        let label = Some(variant.kernel);
        let wgsl = self.templates.render(variant)?;
        let source = wgpu::ShaderSource::Wgsl(wgsl.as_str().into());
        let checks = wgpu::ShaderRuntimeChecks::all(self.shaders == Shaders::Checked);
        let module = self.context.attempt(|| {
            // SAFETY: every loop is bounded by a size, and every index comes from a size of the
            // network, which its builder checked, or from a step or pick, which is validated first.
            unsafe {
                device.create_shader_module_trusted(
                    wgpu::ShaderModuleDescriptor { label, source },
                    checks,
                )
            }
        });
        // wgpu's own message leaves out what is wrong.
        let module = module.map_err(|cause| crate::metal::parse(&wgsl).err().unwrap_or(cause))?;
        let pipeline = self.context.attempt(|| {
            let layout = bind_group_layout(device, variant);
            let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
                label,
                bind_group_layouts: &[Some(&layout)],
                immediate_size: 4 * variant.arguments.len() as u32,
            });
            let unzeroed = variant.relies_on.contains(&Optional::UnzeroedMemory);
            let compiled = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
                label,
                layout: Some(&pipeline_layout),
                module: &module,
                entry_point: None,
                compilation_options: wgpu::PipelineCompilationOptions {
                    constants: &[],
                    zero_initialize_workgroup_memory: !unzeroed,
                },
                cache: None,
            });
            Pipeline { compiled, layout }
        })?;
        match pipeline.compiled.get_subgroup_size() {
            Some(size) if size as usize != self.lanes => {
                Err(format!("it got subgroups of {size}, not {}", self.lanes))
            }
            _ => Ok(pipeline),
        }
    }
}

fn bind_group_layout(device: &wgpu::Device, variant: &Variant) -> wgpu::BindGroupLayout {
    let entries = (0..).zip(&variant.bindings).map(|(binding, bound)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer {
            ty: wgpu::BufferBindingType::Storage { read_only: bound.access == Access::Read },
            has_dynamic_offset: false,
            // Saves wgpu a check at each dispatch.
            min_binding_size: wgpu::BufferSize::new(16),
        },
        count: None,
    });
    let entries: Vec<_> = entries.collect();
    device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
        label: None,
        entries: &entries,
    })
}
