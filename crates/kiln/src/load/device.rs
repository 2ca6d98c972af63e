//! Opens the device that the options name.

use crate::{Device as Choice, Error, LoadOptions, Result};
use kiln_cpu::CpuDevice;
use kiln_gpu::{Adapters, GpuDevice, GpuOptions};
use kiln_program::reference::ReferenceDevice;
use kiln_program::{Device, DeviceMemory};

/// Enough rows for a prefill to be bound by arithmetic, and few enough that a step is short.
pub(crate) const PREFILL_ROWS: usize = 512;

/// A device, and the size of step that suits it.
pub(crate) struct Processor {
    pub device: Box<dyn Device>,
    pub prefill_rows: usize,
    /// Whether `auto` chose it, and may still move to the CPU.
    pub provisional: bool,
    /// Why `auto` moved to the CPU.
    pub fallback: Option<String>,
}

impl Processor {
    pub fn open(options: &LoadOptions) -> Result<Self> {
        let (device, prefill_rows): (Box<dyn Device>, _) = match options.device {
            Choice::Cpu => return Ok(Self::cpu(options)),
            Choice::Reference => (Box::new(ReferenceDevice), PREFILL_ROWS),
            Choice::Auto | Choice::Gpu => match open_gpu(options) {
                Ok(gpu) => {
                    let dedicated = matches!(gpu.memory(), DeviceMemory::Dedicated { .. });
                    (Box::new(gpu), if dedicated { 4 * PREFILL_ROWS } else { PREFILL_ROWS })
                }
                Err(kiln_program::Error::Unsupported(cause)) if options.device == Choice::Auto => {
                    return Ok(Self::cpu_because(&cause, options));
                }
                Err(error) => return Err(Error::load(error)),
            },
        };
        Ok(Self {
            device,
            prefill_rows,
            provisional: options.device == Choice::Auto,
            fallback: None,
        })
    }

    pub fn cpu(options: &LoadOptions) -> Self {
        let device = Box::new(CpuDevice::new(options.threads));
        Self { device, prefill_rows: PREFILL_ROWS, provisional: false, fallback: None }
    }

    pub fn cpu_because(cause: &str, options: &LoadOptions) -> Self {
        let notice = format!("using the CPU, because {cause}");
        // Every Mac has a GPU, and many other machines have none.
        if cfg!(target_os = "macos") || !cause.starts_with("no hardware GPU") {
            tracing::warn!("{notice}");
        } else {
            tracing::info!("{notice}");
        }
        Self { fallback: Some(notice), ..Self::cpu(options) }
    }
}

pub(crate) fn open_gpu(options: &LoadOptions) -> kiln_program::Result<GpuDevice> {
    let software = options.device == Choice::Gpu;
    GpuDevice::open(&GpuOptions {
        adapters: if software { Adapters::AlsoSoftware } else { Adapters::Hardware },
        disabled_kernels: options.disabled_kernels.clone(),
        ..GpuOptions::default()
    })
}
