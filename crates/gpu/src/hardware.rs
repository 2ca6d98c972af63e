//! What an adapter offers: its geometry, and its memory.

use crate::context::Context;
use crate::options::Geometry;
use crate::registry::{PART_BYTES, Registry, Tuning};
use kiln_program::{DeviceMemory, Error, Result};
use wgpu::CooperativeScalarType::{F16, F32};
use wgpu::{DeviceType, Features};

const NVIDIA: u32 = 0x10de;

pub fn registry(context: &Context, geometry: Geometry) -> Result<Registry> {
    let (info, limits) = (context.adapter.get_info(), context.device.limits());
    // Metal reports a range for all its devices. Each pipeline is asked again once it is compiled.
    let (least, most) = match info.backend {
        wgpu::Backend::Metal => (32, 32),
        _ => (info.subgroup_min_size as usize, info.subgroup_max_size as usize),
    };
    if least < 8 {
        let what = format!("the GPU {} has subgroups of {least}, and 8 are needed", info.name);
        return Err(Error::Unsupported(what));
    }
    let lanes = least.min(32);
    let whole_subgroups = most == lanes;
    let mut tuning = match info.device_type {
        DeviceType::Cpu => Tuning::software(),
        _ if info.vendor == NVIDIA => Tuning::nvidia(),
        _ => Tuning::apple(),
    };
    let most_threads = 1 << limits.max_compute_invocations_per_workgroup.ilog2();
    tuning.wide_threads = tuning.wide_threads.min(most_threads);
    let cooperative_tile = cooperative_tile(context).filter(|_| whole_subgroups);
    // Mesa 22 has no cooperative matrices, and ends a thread's loops after 65,535 trips in all.
    // Storing vectors takes a tenth of the trips.
    tuning.vector_tiles |= tuning.rolled_loops && cooperative_tile.is_none();
    let native = Registry {
        lanes,
        whole_subgroups,
        cooperative_tile,
        workgroup_bytes: limits.max_compute_workgroup_storage_size as usize,
        // Kernels count words in 32 bits.
        binding_bytes: (limits.max_storage_buffer_binding_size.min(limits.max_buffer_size))
            .min(4 << 30)
            / 256
            * 256,
        part_bytes: PART_BYTES,
        tuning,
        disabled: Default::default(),
    };
    match geometry {
        Geometry::Native => Ok(native),
        Geometry::MetalStandIn if lanes == 32 => Ok(Registry {
            whole_subgroups,
            cooperative_tile: None,
            binding_bytes: native.binding_bytes,
            ..Registry::metal()
        }),
        Geometry::MetalStandIn => Err(Error::Unsupported(format!(
            "Metal's geometry needs subgroups of 32, and {} has {lanes}",
            info.name
        ))),
    }
}

fn cooperative_tile(context: &Context) -> Option<usize> {
    let offered = context.adapter.cooperative_matrix_properties();
    let square = |side: &u32| {
        offered.iter().any(|tile| {
            [tile.m_size, tile.n_size, tile.k_size] == [*side; 3]
                && (tile.ab_type, tile.cr_type) == (F16, F32)
        })
    };
    let enabled = context.device.features().contains(Features::EXPERIMENTAL_COOPERATIVE_MATRIX);
    [16, 8].into_iter().find(square).filter(|_| enabled).map(|side| side as usize)
}

#[cfg(target_vendor = "apple")]
pub fn memory(context: &Context) -> DeviceMemory {
    use objc2_metal::MTLDevice;
    // SAFETY: the handle is only asked for a number, and is not kept.
    let device = unsafe { context.device.as_hal::<wgpu::hal::api::Metal>() };
    let recommended = device.map(|device| device.raw_device().recommendedMaxWorkingSetSize());
    DeviceMemory::Shared { recommended }
}

#[cfg(not(target_vendor = "apple"))]
pub fn memory(context: &Context) -> DeviceMemory {
    use ash::vk;
    // SAFETY: the handle is only asked about its memory, and is not kept.
    let adapter = unsafe { context.adapter.as_hal::<wgpu::hal::api::Vulkan>() };
    let discrete = context.adapter.get_info().device_type == DeviceType::DiscreteGpu;
    let Some(adapter) = adapter.filter(|_| discrete) else {
        return DeviceMemory::Shared { recommended: None };
    };
    let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
    let (instance, device) = (adapter.shared_instance(), adapter.raw_physical_device());
    // SAFETY: the device belongs to that instance, and has subgroups and so Vulkan 1.1. A driver
    // that knows no budgets leaves them at zero.
    unsafe {
        instance.raw_instance().get_physical_device_memory_properties2(device, &mut properties);
    }
    let heaps = properties.memory_properties;
    let free = |(index, heap): (usize, &vk::MemoryHeap)| {
        let own = heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL);
        own.then(|| match budget.heap_budget[index] {
            0 => heap.size,
            bytes => bytes.saturating_sub(budget.heap_usage[index]),
        })
    };
    let most = heaps.memory_heaps_as_slice().iter().enumerate().filter_map(free).max();
    DeviceMemory::Dedicated { free: most.unwrap_or(0) }
}
