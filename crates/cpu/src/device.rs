//! The processor, and the choice of its instructions and threads.

use crate::backend::CpuBackend;
use crate::kernels::Kernels;
use crate::plan::Plan;
use crate::simd::{Simd, portable::Portable};
use crate::threads::Pool;
use kiln_program::{
    Backend, Capacity, Costs, Device, DeviceMemory, Limits, LoadProgress, Network, Peak, Result,
};
use std::sync::{Arc, OnceLock};

#[derive(Clone)]
pub struct CpuDevice {
    instructions: &'static str,
    kernels: Arc<dyn Kernels>,
    threads: usize,
    /// Started by the first load, and shared by all.
    pool: OnceLock<Arc<Pool>>,
}

impl CpuDevice {
    /// Uses the best instructions that the processor has. Without a thread count, it takes one for
    /// each performance core, within any affinity mask or cgroup quota.
    pub fn new(threads: Option<usize>) -> Self {
        Self::for_each_instruction_set(threads).pop().expect("portable kernels run anywhere")
    }

    /// One device for each instruction set that this processor has, the fastest last.
    pub fn for_each_instruction_set(threads: Option<usize>) -> Vec<Self> {
        fn named(
            name: &'static str,
            simd: Option<impl Simd>,
        ) -> Option<(&'static str, Arc<dyn Kernels>)> {
            Some((name, Arc::new(simd?)))
        }
        #[cfg(target_arch = "aarch64")]
        use crate::simd::neon::{DOTPROD, I8MM, Neon, PLAIN};
        let sets = [
            named("portable", Some(Portable)),
            #[cfg(target_arch = "x86_64")]
            named("AVX2", crate::simd::avx2::Avx2::detect()),
            #[cfg(target_arch = "x86_64")]
            named("AVX2 with AVX-512", crate::simd::avx2::Avx2::detect_with_avx512()),
            #[cfg(target_arch = "aarch64")]
            named("NEON", Neon::<PLAIN>::detect()),
            #[cfg(target_arch = "aarch64")]
            named("NEON with dotprod", Neon::<DOTPROD>::detect()),
            #[cfg(target_arch = "aarch64")]
            named("NEON with i8mm", Neon::<I8MM>::detect()),
        ];
        let threads = threads.unwrap_or_else(crate::cores::default_threads).max(1);
        let device = |(instructions, kernels)| Self {
            instructions,
            kernels,
            threads,
            pool: OnceLock::new(),
        };
        sets.into_iter().flatten().map(device).collect()
    }

    pub fn threads(&self) -> usize {
        self.threads
    }
}

impl Device for CpuDevice {
    fn description(&self) -> String {
        let plural = if self.threads == 1 { "" } else { "s" };
        format!("cpu ({}, {} thread{plural})", self.instructions, self.threads)
    }

    fn memory(&self) -> DeviceMemory {
        DeviceMemory::Shared { recommended: None }
    }

    fn costs(&self, network: &Network, limits: &Limits) -> Result<Costs> {
        Ok(Plan::new(network, limits).costs(network, limits, self.threads))
    }

    fn load(
        &self,
        network: &Network,
        limits: &Limits,
        capacity: &Capacity,
        progress: &(dyn Fn(LoadProgress) + Sync),
    ) -> Result<Box<dyn Backend>> {
        let pool = self.pool.get().cloned().map_or_else(|| Pool::new(self.threads), Ok)?;
        let processor = (self.kernels.clone(), self.pool.get_or_init(|| pool).clone());
        Ok(Box::new(CpuBackend::load(processor, network, limits, capacity, progress)?))
    }

    fn peak(&self) -> Option<Peak> {
        crate::profile::measure_peak(&*self.kernels, self.threads).ok()
    }
}
