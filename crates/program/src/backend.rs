//! The seam between the engine and the kernels.

use crate::pick::{Pick, Picked};
use crate::transfer::Transfers;
use crate::{KvFormat, Network, ProgramId, Result, Step, Value};

/// The largest decoder step, from which a backend sizes its activations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Limits {
    pub step_rows: usize,
    pub output_rows: usize,
    pub sequences: usize,
    /// The longest sequence.
    pub context: usize,
    pub kv_format: KvFormat,
    /// Whether slots need room for tentative rows.
    pub drafts: bool,
}

/// How much the caches hold. The engine deals in these ids, and the backend owns the bytes.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Capacity {
    /// For each pool.
    pub pages: Vec<usize>,
    pub slots: usize,
    pub media_rows: usize,
}

/// The bytes that a backend would take, known before it takes any.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Costs {
    pub weights: u64,
    /// Activations and all other scratch on the device.
    pub activations: u64,
    /// Host memory beside that, at its peak: staging, read-back, the driver.
    pub host: u64,
    /// For each pool, one page across all of its caches.
    pub page: Vec<u64>,
    /// One slot across all states.
    pub slot: u64,
    pub media_row: u64,
    /// The most that the device can address, whatever memory is free.
    pub max: Capacity,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceMemory {
    /// The device uses the host's memory, and may recommend a limit of its own.
    Shared { recommended: Option<u64> },
    /// The device has memory of its own, of which so much is free.
    Dedicated { free: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LoadProgress {
    Kernels { done: usize, total: usize },
    WeightBytes { done: u64, total: u64 },
}

/// A processor with nothing loaded.
pub trait Device: Send + Sync {
    /// One line for people, such as `cpu (AVX2, 8 threads)`.
    fn description(&self) -> String;

    fn memory(&self) -> DeviceMemory;

    /// Fails if the network needs something that this device lacks.
    fn costs(&self, network: &Network, limits: &Limits) -> Result<Costs>;

    /// Reads the weights, and allocates everything that any step will need.
    fn load(
        &self,
        network: &Network,
        limits: &Limits,
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>>;

    /// Blocks until the work of all its backends is done, and the memory of dropped ones is free.
    fn synchronize(&self) -> Result<()> {
        Ok(())
    }

    /// A sentence for each kernel that failed on this device, and what runs in its place.
    fn fallbacks(&self) -> Vec<String> {
        Vec::new()
    }

    /// Measures the device's limits, to set a profile against.
    fn peak(&self) -> Option<Peak> {
        None
    }
}

/// A loaded network. Work runs in the order of the calls.
///
/// The engine keeps a device busy with `forward(n + 1)`, `wait(n)`, `pick(n + 1)`: the host reads
/// token `n`, and prepares masks and penalties from it, while the next forward pass runs.
pub trait Backend: Send {
    /// Whether work goes on after a call returns, so that submitting ahead gains time.
    fn runs_ahead(&self) -> bool {
        false
    }

    /// Validates and starts a step.
    fn forward(&mut self, program: ProgramId, step: &Step) -> Result<()>;

    /// Starts choosing a token for each output row, possibly none, of the step that was just
    /// submitted. Where [`Network::picks_after`] says so, one call comes before any other step. At
    /// most two calls are not yet waited for.
    fn pick(&mut self, picks: &[Pick]) -> Result<()>;

    /// Blocks until the oldest outstanding [`Backend::pick`] is done.
    fn wait(&mut self) -> Result<Picked<'_>>;

    /// Blocks until all work is done, and returns the rows of one of [`crate::Program::kept`] from
    /// the latest step, which must have been of that program.
    fn read(&mut self, program: ProgramId, value: Value) -> Result<Vec<f32>>;

    /// The way to its pages and slots, if it has one.
    fn transfers(&mut self) -> Option<&mut dyn Transfers> {
        None
    }

    /// Says that no step will come soon, so that threads stop spinning.
    fn rest(&mut self) {}

    /// Starts timing each op, which slows steps down.
    fn start_profile(&mut self) {}

    /// Stops timing, and returns the totals for each kernel.
    fn finish_profile(&mut self) -> Vec<OpProfile> {
        Vec::new()
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct OpProfile {
    pub name: String,
    pub calls: u64,
    pub seconds: f64,
    /// The fewest bytes that the calls had to move.
    pub bytes: u64,
    pub flops: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Peak {
    pub bytes_per_second: f64,
    pub flops_per_second: f64,
}
