//! One device and one memory ceiling for any number of models.

use crate::load::Workload;
use crate::{HostOptions, LoadError, LoadOptions, LoadPlan, Model, Progress};
use kiln_runtime::{DeviceOptions, Footprint, Sizing};
use std::fmt;
use std::sync::Arc;

type Result<T> = std::result::Result<T, LoadError>;

/// Owns the device and the memory. Its models take turns on the device, and each holds its whole
/// plan under the ceiling from before its weights are read until it is dropped or shut down.
/// Clones share it.
///
/// Of a model's [`LoadOptions`], the fields that [`HostOptions`] also has are the host's to decide.
///
/// ```no_run
/// use kiln::{Host, HostOptions, LoadOptions};
///
/// let mut options = HostOptions::default();
/// options.max_memory = Some(2_000_000_000);
/// let host = Host::new(&options)?;
/// let chat = host.load("HuggingFaceTB/SmolLM2-135M-Instruct", &LoadOptions::default())?;
/// let speech = host.load("openai/whisper-tiny", &LoadOptions::default())?;
/// # Ok::<(), kiln::LoadError>(())
/// ```
#[derive(Clone)]
pub struct Host(Arc<kiln_runtime::Host>);

impl Host {
    /// Opens the device. Each model is sized to leave room for others.
    pub fn new(options: &HostOptions) -> Result<Self> {
        Self::open(options, Sizing::Shared, |_| 0)
    }

    /// A host as [`Model::load`] makes it, on which a model is sized to be the only one.
    pub fn for_one_model(options: &LoadOptions) -> Result<Self> {
        let sizing = if options.max_memory.is_some() { Sizing::Fill } else { Sizing::Typical };
        Self::open(&options.into(), sizing, options.reserved_under)
    }

    fn open(options: &HostOptions, sizing: Sizing, under: fn(u64) -> u64) -> Result<Self> {
        options.check()?;
        let options = kiln_runtime::HostOptions {
            device: DeviceOptions::from(options),
            ceiling: options.max_memory,
            request_bytes: options.reserved_memory,
            request_bytes_under: under,
            sizing,
        };
        Ok(Self(Arc::new(kiln_runtime::Host::open(options)?)))
    }

    /// Loads a folder or a hub name, which is downloaded if need be, into the memory that is free.
    pub fn load(&self, name: &str, options: &LoadOptions) -> Result<Model> {
        self.load_with_progress(name, options, &|_| {})
    }

    /// As [`Host::load`], calling `progress` as the work advances.
    pub fn load_with_progress(
        &self,
        name: &str,
        options: &LoadOptions,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Model> {
        self.load_for(name, options, Workload::serving(options), progress)
    }

    /// How a model would be loaded if `beside` were the only others. It is downloaded if need be.
    pub fn plan(&self, name: &str, options: &LoadOptions, beside: &[Model]) -> Result<LoadPlan> {
        self.plan_for(name, options, Workload::serving(options), &|| footprint(beside), &|_| {})
    }

    /// Whether the plan's memory would be free once the models `without` are unloaded.
    pub fn has_room(&self, plan: &LoadPlan, without: &[Model]) -> bool {
        let (loaded, freed) = (self.0.loaded(), footprint(without));
        let bytes = loaded.bytes.saturating_sub(freed.bytes);
        let on_device = loaded.on_device.saturating_sub(freed.on_device);
        self.0.has_room(&plan.plan, Footprint { bytes, on_device })
    }

    /// Follows the plan, or if its memory is not free, a smaller one. Loads run one at a time.
    pub fn load_planned(
        &self,
        plan: LoadPlan,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Model> {
        let _loading = self.0.one_load_at_a_time();
        plan.start(&self.0, progress)
    }

    /// The most bytes that the process may hold. Unless [`HostOptions::max_memory`] sets it, it
    /// follows what the rest of the machine takes.
    pub fn ceiling(&self) -> u64 {
        self.0.ceiling().bytes
    }

    /// The bytes that the loaded models of this process have been granted, used or not.
    pub fn model_bytes(&self) -> u64 {
        self.0.loaded().bytes
    }

    /// The most bytes that the process holds with the models that it has now.
    pub fn planned_bytes(&self) -> u64 {
        self.0.planned_bytes()
    }

    /// What it runs on, in words.
    pub fn device(&self) -> String {
        self.0.processor().device.description()
    }

    /// Fails, with the cause, once the device has.
    pub fn health(&self) -> crate::Result<()> {
        Ok(self.0.health()?)
    }

    #[doc(hidden)]
    pub fn runtime(&self) -> &kiln_runtime::Host {
        &self.0
    }

    #[doc(hidden)]
    pub fn load_for(
        &self,
        name: &str,
        options: &LoadOptions,
        workload: Workload,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> Result<Model> {
        let plan = self.plan_for(name, options, workload, &|| self.0.loaded(), progress)?;
        self.load_planned(plan, progress)
    }

    /// `beside` is asked after any download, during which models may come and go.
    fn plan_for(
        &self,
        name: &str,
        options: &LoadOptions,
        workload: Workload,
        beside: &dyn Fn() -> Footprint,
        progress: &dyn Fn(Progress),
    ) -> Result<LoadPlan> {
        options.check()?;
        self.screen(name, options)?;
        LoadPlan::new(&self.0, name, options, workload, beside, progress)
    }
}

fn footprint(models: &[Model]) -> Footprint {
    models.iter().map(|model| model.memory_plan().breakdown.footprint).sum()
}

impl Model {
    /// Loads a folder, or a hub name (`owner/name`, optionally with `@revision`), which is
    /// downloaded if Hugging Face's cache lacks it. This is short for [`Host::load`] on
    /// [`Host::for_one_model`].
    pub fn load(name: &str, options: &LoadOptions) -> crate::Result<Self> {
        Self::load_with_progress(name, options, &|_| {})
    }

    /// As [`Model::load`], calling `progress` as the work advances.
    pub fn load_with_progress(
        name: &str,
        options: &LoadOptions,
        progress: &(dyn Fn(Progress) + Sync),
    ) -> crate::Result<Self> {
        Ok(Host::for_one_model(options)?.load_with_progress(name, options, progress)?)
    }

    /// The host that it runs on.
    pub fn host(&self) -> Host {
        Host(self.0.host.clone())
    }
}

impl fmt::Debug for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Host").field(&self.device()).finish()
    }
}
