//! Tests that need an adapter say so and pass without one, unless `KILN_REQUIRE_GPU` is set.

mod conformance;
mod coverage;
mod failures;
mod metal;
mod networks;
mod planted;
mod transfers;

use crate::context::Context;
use crate::parallel::lock;
use crate::shader::{SOURCES, Templates};
use crate::{Adapters, GpuDevice, GpuOptions, SelfTest, Shaders};
use kiln_program::Error;
use std::io::Write;
use std::sync::Mutex;

/// With bounds checks, and with no fallback that could hide a fault. `KILN_TUNING` may hold a
/// tuning table to try.
fn options() -> GpuOptions {
    GpuOptions {
        adapters: Adapters::AlsoSoftware,
        shaders: Shaders::Checked,
        self_test: SelfTest::Skip,
        tuning: std::env::var("KILN_TUNING").ok(),
        ..GpuOptions::default()
    }
}

fn open(options: &GpuOptions) -> Option<GpuDevice> {
    open_with(options, Templates::default())
}

fn open_with(options: &GpuOptions, templates: Templates) -> Option<GpuDevice> {
    // NVIDIA's Vulkan driver can deadlock when threads open and close devices at the same time, so
    // they are opened in turn and never closed.
    static OPENED: Mutex<Vec<Context>> = Mutex::new(Vec::new());
    let mut opened = lock(&OPENED);
    let device = GpuDevice::with_templates(options, templates);
    opened.extend(device.iter().map(|device| device.context.clone()));
    match device {
        Err(Error::Unsupported(cause)) if std::env::var_os("KILN_REQUIRE_GPU").is_none() => {
            skipped(&cause);
            None
        }
        device => Some(device.unwrap()),
    }
}

/// The kernels with pieces of text replaced: the file, what it has, and what it gets instead.
fn edited(edits: &[(&str, &str, &str)]) -> Templates {
    let mut sources: Vec<_> = SOURCES.iter().map(|&(name, text)| (name, text.to_owned())).collect();
    for &(file, right, wrong) in edits {
        let (_, text) = sources.iter_mut().find(|(name, _)| *name == file).expect(file);
        assert!(text.contains(right), "{file} no longer has `{right}`");
        *text = text.replace(right, wrong);
    }
    Templates::new(sources)
}

/// The file names of the kernels that models use, without their extension.
fn model_kernels() -> impl Iterator<Item = &'static str> {
    let kernels = SOURCES.iter().filter_map(|(name, _)| name.strip_suffix(".wgsl"));
    kernels.filter(|name| !name.contains('/') && !name.starts_with("peak"))
}

fn is_software(device: &GpuDevice) -> bool {
    device.context.adapter.get_info().device_type == wgpu::DeviceType::Cpu
}

/// Writes past the test harness, which hides what a passing test prints.
fn skipped(cause: &str) {
    let thread = std::thread::current();
    writeln!(std::io::stderr(), "skipped {}: {cause}", thread.name().unwrap_or("a test")).unwrap();
}
