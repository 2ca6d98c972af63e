//! The GPU backend: one set of WGSL kernels, run through wgpu on Metal and Vulkan.

use kiln_program::{
    Backend, Capacity, Costs, Device, DeviceMemory, Error, Limits, LoadProgress, Network, Result,
};
use std::{fmt, path::Path};

#[derive(Clone, Debug, Default)]
pub struct GpuOptions {
    pub adapters: Adapters,
    /// Names of optional kernels to do without.
    pub disabled_kernels: Vec<String>,
    pub shaders: Shaders,
    pub geometry: Geometry,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Adapters {
    #[default]
    Hardware,
    AlsoSoftware,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Shaders {
    #[default]
    Unchecked,
    Checked,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Geometry {
    #[default]
    Native,
    MetalStandIn,
}

pub struct GpuDevice;

pub struct Report;

impl Report {
    pub fn failed(&self) -> bool {
        true
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        missing().fmt(f)
    }
}

fn missing() -> Error {
    Error::Unsupported("this build has no GPU kernels".into())
}

impl GpuDevice {
    pub fn open(_: &GpuOptions) -> Result<Self> {
        Err(missing())
    }

    pub fn doctor(&self, _: Option<(&Network, &Limits)>) -> Result<Report> {
        Err(missing())
    }
}

pub fn write_metal_source(_: &Path, _: Option<(&Network, &Limits)>) -> Result<usize> {
    Err(missing())
}

impl Device for GpuDevice {
    fn description(&self) -> String {
        "gpu".into()
    }

    fn memory(&self) -> DeviceMemory {
        DeviceMemory::Shared { recommended: None }
    }

    fn costs(&self, _: &Network, _: &Limits) -> Result<Costs> {
        Err(missing())
    }

    fn load(
        &self,
        _: &Network,
        _: &Limits,
        _: &Capacity,
        _: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>> {
        Err(missing())
    }
}
