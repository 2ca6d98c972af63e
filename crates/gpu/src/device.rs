//! A GPU with nothing loaded: it plans a network, and finds kernels for it that work.

use crate::backend::Gpu;
use crate::context::Context;
use crate::options::{GpuOptions, SelfTest};
use crate::parallel::lock;
use crate::pipelines::{Fault, Pipeline, Pipelines};
use crate::plan::{Job, Plan};
use crate::registry::{Optional, Registry, Tuning};
use crate::selftest::{self, Failure, Loaded, Passed};
use crate::shader::Templates;
use crate::tune::store::Key;
use crate::{hardware, peak};
use kiln_program::{
    Backend, Capacity, Costs, Device, DeviceMemory, Error, Limits, LoadProgress, Network, Peak,
    Result,
};
use std::path::PathBuf;
use std::sync::{Mutex, Once};
use std::time::Instant;

pub struct GpuDevice {
    pub(crate) context: Context,
    /// With the built-in table, and before any fallback.
    pub(crate) registry: Registry,
    /// It replaces that table until a kernel fails.
    tuned: Mutex<Option<Tuning>>,
    pub(crate) pipelines: Pipelines,
    self_test: SelfTest,
    /// The optional kernels that were given up, and why.
    pub(crate) fallbacks: Mutex<Vec<(Optional, Fault)>>,
}

/// Kernels that work, and the plan that uses them.
pub(crate) struct Choice {
    pub registry: Registry,
    pub plan: Plan,
    pipelines: Vec<Pipeline>,
    pub passed: Vec<Passed>,
}

impl GpuDevice {
    /// Fails with [`Error::Unsupported`] if there is no suitable adapter.
    pub fn open(options: &GpuOptions) -> Result<Self> {
        Self::with_templates(options, Templates::default())
    }

    pub(crate) fn with_templates(options: &GpuOptions, templates: Templates) -> Result<Self> {
        let names = options.disabled_kernels.iter();
        let disabled = names.map(|name| Optional::named(name)).collect::<Result<_>>()?;
        let context = Context::open(options.adapters)?;
        let mut registry = Registry { disabled, ..hardware::registry(&context, options.geometry)? };
        if let Some(json) = &options.tuning {
            registry.tuning = registry.tuning.with_overrides(json, registry.lanes)?;
        }
        let read = |folder: &PathBuf| Key::of(&context).read(folder, registry.lanes);
        Ok(Self {
            tuned: Mutex::new(options.tuned.as_ref().and_then(read)),
            pipelines: Pipelines::new(context.clone(), templates, options.shaders, registry.lanes),
            context,
            registry,
            self_test: options.self_test,
            fallbacks: Mutex::default(),
        })
    }

    /// The registry without the kernels that have failed.
    pub(crate) fn working_registry(&self) -> Registry {
        let mut registry = self.registry.clone();
        registry.tuning = lock(&self.tuned).clone().unwrap_or(registry.tuning);
        registry.disabled.extend(lock(&self.fallbacks).iter().map(|(optional, _)| optional));
        registry
    }

    /// Returns whether there was a tuned table to give up.
    fn give_up_tuned(&self, cause: &dyn std::fmt::Display) -> bool {
        let tuned = lock(&self.tuned).take();
        tuned.inspect(|_| tracing::warn!("using the built-in tuning table: {cause}")).is_some()
    }

    pub(crate) fn load_probe(&self, job: Job, plan: Plan, capacity: &Capacity) -> Loaded {
        let pipelines = self.pipelines.get(&plan.variants, &|_| {})?;
        Ok(Box::new(Gpu::load(&self.context, job, plan, &pipelines, capacity, &|_| {})?))
    }

    /// Compiles and checks the kernels, and gives up optional ones until all pass.
    pub(crate) fn choose(
        &self,
        network: &Network,
        limits: &Limits,
        self_test: SelfTest,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Choice> {
        loop {
            let registry = self.working_registry();
            let job = Job::new(network, limits, &registry);
            let plan = match Plan::new(job) {
                Err(error) if self.give_up_tuned(&error) => continue,
                plan => plan?,
            };
            let attempt = || {
                let pipelines = self.pipelines.get(&plan.variants, progress)?;
                let load =
                    |job: Job, plan, capacity: &Capacity| self.load_probe(job, plan, capacity);
                let start = Instant::now();
                let passed = match self_test {
                    SelfTest::Run => selftest::run(job, &plan, &load)?,
                    SelfTest::Skip => Vec::new(),
                };
                tracing::debug!("the self-test took {:.2?}", start.elapsed());
                Ok((pipelines, passed))
            };
            let fault = match attempt() {
                Ok((pipelines, passed)) => return Ok(Choice { registry, plan, pipelines, passed }),
                Err(Failure::Kernels(fault)) => fault,
                Err(Failure::Other(error)) => return Err(error),
            };
            self.context.check()?;
            if self.give_up_tuned(&fault) {
                continue;
            }
            let Some(&optional) = fault.relies_on.first().filter(|_| self_test == SelfTest::Run)
            else {
                return Err(Error::Unsupported(format!("{fault}, and has no plainer variant")));
            };
            tracing::warn!("{}", notice(optional, &fault));
            lock(&self.fallbacks).push((optional, fault));
        }
    }
}

fn notice(optional: Optional, fault: &Fault) -> String {
    format!("{fault}; using {} instead", optional.fallback())
}

impl Device for GpuDevice {
    fn description(&self) -> String {
        let info = self.context.adapter.get_info();
        format!("gpu ({}, {:?})", info.name, info.backend)
    }

    fn memory(&self) -> DeviceMemory {
        hardware::memory(&self.context)
    }

    fn costs(&self, network: &Network, limits: &Limits) -> Result<Costs> {
        let costs = |registry: &Registry| {
            let job = Job::new(network, limits, registry);
            Plan::new(job).map(|plan| plan.costs(job))
        };
        // The self-test may yet take the table and fusions away, and their ops then need buffers of their own.
        let mut registry = self.working_registry();
        let first = costs(&registry).or_else(|_| costs(&self.registry))?;
        registry.tuning = self.registry.tuning.clone();
        registry.disabled.extend([
            Optional::FusedNorm,
            Optional::FusedCombine,
            Optional::FusedDelta,
        ]);
        Ok(Costs { activations: first.activations.max(costs(&registry)?.activations), ..first })
    }

    fn load(
        &self,
        network: &Network,
        limits: &Limits,
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>> {
        let Choice { registry, plan, pipelines, .. } =
            self.choose(network, limits, self.self_test, progress)?;
        let tiles = |optional| match registry.tiles(optional) {
            tiles if tiles.cooperative.is_some() => format!("{0}x{0} cooperative", tiles.side),
            _ => "plain".into(),
        };
        tracing::info!(
            "GPU kernels: {} variants, {} tuning, matmul on {} tiles, attention on {} tiles",
            plan.variants.len(),
            registry.tuning.name,
            tiles(Optional::CooperativeMatmul),
            tiles(Optional::CooperativeAttention),
        );
        if lock(&self.tuned).is_none() {
            static MENTION: Once = Once::new();
            MENTION
                .call_once(|| tracing::info!("`kiln tune` finds the fastest kernels for this GPU"));
        }
        let job = Job::new(network, limits, &registry);
        Ok(Box::new(Gpu::load(&self.context, job, plan, &pipelines, capacity, progress)?))
    }

    fn synchronize(&self) -> Result<()> {
        self.context.wait(None)
    }

    fn fallbacks(&self) -> Vec<String> {
        lock(&self.fallbacks).iter().map(|(optional, fault)| notice(*optional, fault)).collect()
    }

    fn peak(&self) -> Option<Peak> {
        peak::measure(&self.context, &self.pipelines, &self.working_registry())
            .inspect_err(|error| tracing::warn!("cannot measure the GPU's limits: {error}"))
            .ok()
    }
}
