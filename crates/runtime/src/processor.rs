//! Opens the device that the options name.

use kiln_cpu::CpuDevice;
use kiln_gpu::{Adapters, GpuDevice, GpuOptions};
use kiln_program::reference::ReferenceDevice;
use kiln_program::{Device, DeviceMemory, Error, Result};
use std::sync::Arc;

/// Enough rows for a prefill to be bound by arithmetic, and few enough that a step is short.
pub const PREFILL_ROWS: usize = 512;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum DeviceKind {
    /// A hardware GPU whose kernels pass their self-test, or else the CPU.
    #[default]
    Auto,
    Gpu,
    Cpu,
    Reference,
}

#[derive(Clone, Debug, Default)]
pub struct DeviceOptions {
    pub kind: DeviceKind,
    pub threads: Option<usize>,
    pub disabled_kernels: Vec<String>,
}

/// A device, and the size of step that suits it.
#[derive(Clone)]
pub struct Processor {
    pub device: Arc<dyn Device>,
    pub prefill_rows: usize,
    /// As it was before anything was loaded.
    pub(crate) memory: DeviceMemory,
    /// Whether `Auto` chose it, and may still move to the CPU.
    pub provisional: bool,
    /// Why `Auto` moved to the CPU.
    fallback: Option<String>,
}

impl Processor {
    pub fn open(options: &DeviceOptions) -> Result<Self> {
        let provisional = options.kind == DeviceKind::Auto;
        match options.kind {
            DeviceKind::Cpu => Ok(Self::cpu(options)),
            DeviceKind::Reference => Ok(Self::new(ReferenceDevice)),
            DeviceKind::Auto | DeviceKind::Gpu => match open_gpu(options) {
                Ok(gpu) => Ok(Self { provisional, ..Self::new(gpu) }),
                Err(Error::Unsupported(cause)) if provisional => {
                    Ok(Self::cpu(options).because(&cause))
                }
                Err(error) => Err(error),
            },
        }
    }

    pub fn cpu(options: &DeviceOptions) -> Self {
        Self::new(CpuDevice::new(options.threads))
    }

    fn new(device: impl Device + 'static) -> Self {
        let memory = device.memory();
        let prefill_rows = prefill_rows(memory);
        Self { device: Arc::new(device), prefill_rows, memory, provisional: false, fallback: None }
    }

    /// This CPU, in the place of a GPU.
    pub(crate) fn because(self, cause: &str) -> Self {
        let notice = format!("using the CPU, because {cause}");
        // Every Mac has a GPU, and many other machines have none.
        if cfg!(target_os = "macos") || !cause.starts_with("no hardware GPU") {
            tracing::warn!("{notice}");
        } else {
            tracing::info!("{notice}");
        }
        Self { fallback: Some(notice), ..self }
    }

    /// Why it runs slower than it might. A sentence for each.
    pub fn fallbacks(&self) -> Vec<String> {
        self.fallback.iter().cloned().chain(self.device.fallbacks()).collect()
    }
}

/// A card with memory of its own needs more rows to be busy.
pub fn prefill_rows(memory: DeviceMemory) -> usize {
    if matches!(memory, DeviceMemory::Dedicated { .. }) { 4 * PREFILL_ROWS } else { PREFILL_ROWS }
}

pub fn open_gpu(options: &DeviceOptions) -> Result<GpuDevice> {
    let software = options.kind == DeviceKind::Gpu;
    GpuDevice::open(&GpuOptions {
        adapters: if software { Adapters::AlsoSoftware } else { Adapters::Hardware },
        disabled_kernels: options.disabled_kernels.clone(),
        tuned: crate::home::tuning(),
        ..GpuOptions::default()
    })
}
