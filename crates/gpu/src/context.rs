//! The wgpu device, and what becomes of its errors.

use crate::options::Adapters;
use kiln_program::{Error, Result};
use pollster::block_on;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use wgpu::{BufferUsages, DeviceType, ErrorFilter, Features};

const REQUIRED: Features = Features::SHADER_F16
    .union(Features::SUBGROUP)
    .union(Features::SUBGROUP_BARRIER)
    .union(Features::IMMEDIATES);
const WANTED: Features = Features::EXPERIMENTAL_COOPERATIVE_MATRIX
    .union(Features::COMPUTE_PIPELINE_SUBGROUP_SIZE)
    .union(Features::TIMESTAMP_QUERY);

#[derive(Clone)]
pub struct Context {
    pub adapter: wgpu::Adapter,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    /// The first thing that went wrong. Nothing is trusted after it.
    failure: Arc<OnceLock<String>>,
}

impl Context {
    pub fn open(adapters: Adapters) -> Result<Self> {
        let adapter = best_adapter(adapters)?;
        let name = adapter.get_info().name;
        let missing = REQUIRED - adapter.features();
        if !missing.is_empty() {
            return Err(Error::Unsupported(format!("the GPU {name} lacks {missing}")));
        }
        let descriptor = wgpu::DeviceDescriptor {
            required_features: REQUIRED | (WANTED & adapter.features()),
            required_limits: adapter.limits(),
            // SAFETY: the one experimental feature in use is cooperative matrices. The kernels keep
            // to the adapter's tile sizes, and the self-test checks them before any request.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (device, queue) = block_on(adapter.request_device(&descriptor))
            .map_err(|error| Error::Unsupported(format!("cannot open the GPU {name}: {error}")))?;

        let failure = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (failure.clone(), failure.clone());
        device.set_device_lost_callback(move |reason, message| {
            on_loss.get_or_init(|| format!("the GPU was lost ({reason:?}) {message}"));
        });
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| format!("the GPU failed: {error}"));
        }));
        Ok(Self { adapter, device, queue, failure })
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(Error::Device(cause.trim().into())))
    }

    /// Runs `make`, and returns its errors instead of failing the device with them.
    pub fn attempt<T>(&self, make: impl FnOnce() -> T) -> Result<T, String> {
        let filters = [ErrorFilter::Validation, ErrorFilter::OutOfMemory, ErrorFilter::Internal];
        let scopes = filters.map(|filter| self.device.push_error_scope(filter));
        let made = make();
        let errors: Vec<_> = scopes.into_iter().rev().filter_map(|s| block_on(s.pop())).collect();
        errors.first().map_or(Ok(made), |error| Err(error.to_string()))
    }

    /// A buffer of zeros. One for uploads starts mapped.
    pub fn buffer(&self, label: &str, bytes: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let descriptor = wgpu::BufferDescriptor {
            label: Some(label),
            size: bytes.max(1).next_multiple_of(16),
            usage,
            mapped_at_creation: usage.contains(BufferUsages::MAP_WRITE),
        };
        self.attempt(|| self.device.create_buffer(&descriptor)).map_err(|cause| {
            Error::Device(format!("the GPU cannot allocate {bytes} bytes for {label}: {cause}"))
        })
    }

    pub fn storage(&self, label: &str, bytes: u64) -> Result<wgpu::Buffer> {
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        self.buffer(label, bytes, usage)
    }

    pub fn encoder(&self) -> wgpu::CommandEncoder {
        self.device.create_command_encoder(&Default::default())
    }

    pub fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<wgpu::SubmissionIndex> {
        self.submit_all([encoder.finish()])
    }

    pub fn submit_all(
        &self,
        commands: impl IntoIterator<Item = wgpu::CommandBuffer>,
    ) -> Result<wgpu::SubmissionIndex> {
        let submission = self.queue.submit(commands);
        self.check()?;
        submission.ok_or_else(|| Error::Device("the GPU refused a command buffer".into()))
    }

    /// Blocks until that submission is done, or with none until all are.
    pub fn wait(&self, submission_index: Option<wgpu::SubmissionIndex>) -> Result<()> {
        self.poll(wgpu::PollType::Wait { submission_index, timeout: None }).map(drop)
    }

    /// Whether that submission gets done within the time.
    pub fn wait_at_most(&self, submission: &wgpu::SubmissionIndex, time: Duration) -> Result<bool> {
        let (submission_index, timeout) = (Some(submission.clone()), Some(time));
        Ok(self.poll(wgpu::PollType::Wait { submission_index, timeout })?.wait_finished())
    }

    fn poll(&self, how: wgpu::PollType) -> Result<wgpu::PollStatus> {
        self.check()?;
        // wgpu panics if the device is lost while it waits.
        let cause = match catch_unwind(AssertUnwindSafe(|| self.device.poll(how))) {
            Ok(Ok(status)) => return self.check().map(|()| status),
            Ok(Err(wgpu::PollError::Timeout)) => return Ok(wgpu::PollStatus::Poll),
            Ok(Err(error)) => error.to_string(),
            Err(panic) => panic.downcast_ref::<String>().cloned().unwrap_or_default(),
        };
        let first = self.failure.get_or_init(|| format!("the GPU was lost: {cause}"));
        Err(Error::Device(first.trim().into()))
    }
}

fn best_adapter(adapters: Adapters) -> Result<wgpu::Adapter> {
    let backends = wgpu::Backends::METAL | wgpu::Backends::VULKAN;
    // NVIDIA's Vulkan driver fails once a process has opened and closed it some thirty times.
    static INSTANCE: OnceLock<wgpu::Instance> = OnceLock::new();
    let instance = INSTANCE.get_or_init(|| {
        wgpu::Instance::new(wgpu::InstanceDescriptor {
            backends,
            flags: wgpu::InstanceFlags::empty().with_env(),
            ..wgpu::InstanceDescriptor::new_without_display_handle()
        })
    });
    let rank = |adapter: &wgpu::Adapter| match adapter.get_info().device_type {
        DeviceType::DiscreteGpu => Some(0),
        DeviceType::IntegratedGpu => Some(1),
        DeviceType::VirtualGpu | DeviceType::Other => Some(2),
        DeviceType::Cpu => (adapters == Adapters::AlsoSoftware).then_some(3),
    };
    let found = block_on(instance.enumerate_adapters(backends));
    found.into_iter().filter(|adapter| rank(adapter).is_some()).min_by_key(rank).ok_or_else(|| {
        let kind = if adapters == Adapters::Hardware { "hardware GPU" } else { "GPU" };
        Error::Unsupported(format!("no {kind} was found through Metal or Vulkan"))
    })
}
