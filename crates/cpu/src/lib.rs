//! Internal to Kiln: the CPU backend.

use kiln_program::reference::ReferenceDevice;
use kiln_program::{
    Backend, Capacity, Costs, Device, DeviceMemory, Limits, LoadProgress, Network, Result,
};

/// The vector instructions that kernels use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InstructionSet {
    Portable,
}

impl InstructionSet {
    /// Those that this processor has, the fastest last.
    pub fn available() -> Vec<Self> {
        vec![Self::Portable]
    }
}

#[derive(Clone, Copy, Debug)]
pub struct CpuDevice {
    threads: usize,
    instructions: InstructionSet,
}

impl CpuDevice {
    pub fn new(threads: Option<usize>) -> Self {
        Self { threads: threads.unwrap_or(1), instructions: InstructionSet::Portable }
    }

    /// One device for each instruction set that this processor has, the fastest last.
    pub fn for_each_instruction_set(threads: Option<usize>) -> Vec<Self> {
        let device = |instructions| Self { instructions, ..Self::new(threads) };
        InstructionSet::available().into_iter().map(device).collect()
    }

    pub fn threads(&self) -> usize {
        self.threads
    }
}

impl Device for CpuDevice {
    fn description(&self) -> String {
        format!("cpu ({:?}, {} threads)", self.instructions, self.threads)
    }

    fn memory(&self) -> DeviceMemory {
        DeviceMemory::Shared { recommended: None }
    }

    fn costs(&self, network: &Network, limits: &Limits) -> Result<Costs> {
        ReferenceDevice.costs(network, limits)
    }

    fn load(
        &self,
        network: &Network,
        limits: &Limits,
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>> {
        ReferenceDevice.load(network, limits, capacity, progress)
    }
}
