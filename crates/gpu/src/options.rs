//! What a user can choose about the GPU backend.

use std::path::PathBuf;

#[derive(Clone, Debug, Default)]
pub struct GpuOptions {
    pub adapters: Adapters,
    /// Names of optional kernels to do without.
    pub disabled_kernels: Vec<String>,
    pub shaders: Shaders,
    pub geometry: Geometry,
    pub self_test: SelfTest,
    /// A JSON object whose fields replace those of the device's tuning table.
    pub tuning: Option<String>,
    /// The folder in which tuning leaves its tables.
    pub tuned: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Adapters {
    #[default]
    Hardware,
    AlsoSoftware,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Shaders {
    /// The host validates every index instead.
    #[default]
    Unchecked,
    /// With bounds checks, which cost speed.
    Checked,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Geometry {
    #[default]
    Native,
    /// Apple's tuning table and limits, with plain 8x8 tiles, on any device with subgroups of 32.
    MetalStandIn,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum SelfTest {
    /// Check the kernels at load, and replace those that fail.
    #[default]
    Run,
    /// Keep the first choice of kernels, so that tests and timings are of those.
    Skip,
}
