//! How much memory a model may take.

use super::system::{self, System};
use crate::LoadOptions;
use kiln_program::DeviceMemory;

/// Thread stacks, code that has not run yet, prompts on their way in, and the allocator's slack.
const WORKING_BYTES: u64 = 40_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Budget {
    /// The most that the process may hold, on the host and the device together.
    pub ceiling: u64,
    /// What sets the ceiling, to follow "the N GB that".
    pub reason: &'static str,
    /// Whether the user set it, and so wants all of it used.
    pub chosen: bool,
    /// What a device with memory of its own may hold.
    pub device_ceiling: Option<u64>,
    /// What the process needs apart from the model and its engine.
    pub process: u64,
}

impl Budget {
    pub fn measure(device: DeviceMemory, options: &LoadOptions) -> Self {
        Self::new(system::measure(), device, options)
    }

    /// Before any device is opened.
    #[cfg(feature = "internal-tools")]
    pub fn of_host(options: &LoadOptions) -> Self {
        Self::measure(DeviceMemory::Shared { recommended: None }, options)
    }

    fn new(system: Option<System>, device: DeviceMemory, options: &LoadOptions) -> Self {
        let most_of = |bytes: u64| bytes - bytes / 16;
        let (device_ceiling, recommended) = match device {
            DeviceMemory::Dedicated { free } => (Some(most_of(free)), None),
            DeviceMemory::Shared { recommended } => (None, recommended),
        };
        let resident = system.map_or(0, |system| system.resident);
        let with = |room: u64| most_of(room).saturating_add(resident + device_ceiling.unwrap_or(0));
        // A chosen ceiling replaces our guess at what the machine can spare, but not a hard limit.
        let spare = system.filter(|_| options.max_memory.is_none()).map(|s| with(s.available));
        let limits = [
            (options.max_memory, "--max-memory allows"),
            (system.and_then(|system| system.cgroup_room).map(with), "the cgroup's limit leaves"),
            (recommended, "Metal recommends for this Mac's GPU"),
            (spare, "this machine has available"),
        ];
        let known = limits.into_iter().filter_map(|(bytes, reason)| Some((bytes?, reason)));
        let (ceiling, reason) = known.min().unwrap_or((u64::MAX, "can be addressed"));
        Self {
            ceiling,
            reason,
            chosen: options.max_memory.is_some(),
            device_ceiling,
            process: (resident + WORKING_BYTES).saturating_add(options.reserved_memory),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_sets_the_ceiling() {
        let ceiling = |cgroup_room, recommended, max_memory| {
            let system = Some(System { available: 1600, cgroup_room, resident: 10 });
            let options = LoadOptions { max_memory, ..LoadOptions::default() };
            Budget::new(system, DeviceMemory::Shared { recommended }, &options).ceiling
        };
        assert_eq!(ceiling(None, None, None), 1510);
        assert_eq!(ceiling(Some(160), None, None), 160);
        assert_eq!(ceiling(None, Some(900), None), 900);
        assert_eq!(ceiling(None, None, Some(2000)), 2000);
        assert_eq!(ceiling(Some(160), None, Some(2000)), 160);
        assert_eq!(ceiling(None, Some(900), Some(2000)), 900);
    }
}
