//! How much memory a model may take.

use crate::system::System;
use kiln_program::DeviceMemory;

/// The most that the process may hold, on the host and the device together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Ceiling {
    pub bytes: u64,
    pub limit: Limit,
}

/// What sets a ceiling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Limit {
    /// The caller.
    Chosen,
    Cgroup,
    /// Metal's recommended working set.
    WorkingSet,
    /// What the machine can spare.
    Available,
    /// The memory of a device that has its own.
    Device,
    AddressSpace,
}

/// What becomes of the memory that a model's weights leave.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sizing {
    /// Its cache takes all that it can use.
    Fill,
    /// Half stays with the machine, and the cache is no larger than is typically filled.
    Typical,
    /// As `Typical`, with little cache beyond one context, so that other models fit beside it.
    Shared,
}

#[derive(Clone, Copy, Debug)]
pub struct Budget {
    pub ceiling: Ceiling,
    pub sizing: Sizing,
    /// What the model may hold on a device with memory of its own.
    pub device_ceiling: Option<u64>,
    /// What the process needs apart from any model.
    pub process: u64,
    /// What other models hold.
    pub beside: u64,
}

/// Of what is said to be free, not all can be had.
pub fn most_of(bytes: u64) -> u64 {
    bytes - bytes / 16
}

impl Ceiling {
    pub(crate) fn new(system: Option<System>, device: DeviceMemory, chosen: Option<u64>) -> Self {
        let (on_device, recommended) = match device {
            DeviceMemory::Dedicated { free } => (most_of(free), None),
            DeviceMemory::Shared { recommended } => (0, recommended),
        };
        let resident = system.map_or(0, |system| system.resident);
        let with = |room: u64| most_of(room).saturating_add(resident + on_device);
        // A chosen ceiling replaces our guess at what the machine can spare, but not a hard limit.
        let spare = system.filter(|_| chosen.is_none()).map(|system| with(system.available));
        let limits = [
            (chosen, Limit::Chosen),
            (system.and_then(|system| system.cgroup_room).map(with), Limit::Cgroup),
            (recommended, Limit::WorkingSet),
            (spare, Limit::Available),
        ];
        let known =
            limits.into_iter().filter_map(|(bytes, limit)| Some(Self { bytes: bytes?, limit }));
        known.min().unwrap_or(Self { bytes: u64::MAX, limit: Limit::AddressSpace })
    }

    /// Before any device is opened.
    pub fn of_machine(chosen: Option<u64>) -> Self {
        Self::new(crate::system::measure(), DeviceMemory::Shared { recommended: None }, chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_tightest_limit_sets_the_ceiling() {
        let ceiling = |cgroup_room, recommended, chosen| {
            let system = Some(System { available: 1600, cgroup_room, resident: 10 });
            let ceiling = Ceiling::new(system, DeviceMemory::Shared { recommended }, chosen);
            (ceiling.bytes, ceiling.limit)
        };
        assert_eq!(ceiling(None, None, None), (1510, Limit::Available));
        assert_eq!(ceiling(Some(160), None, None), (160, Limit::Cgroup));
        assert_eq!(ceiling(None, Some(900), None), (900, Limit::WorkingSet));
        assert_eq!(ceiling(None, None, Some(2000)), (2000, Limit::Chosen));
        assert_eq!(ceiling(Some(160), None, Some(2000)), (160, Limit::Cgroup));
        assert_eq!(ceiling(None, Some(900), Some(2000)), (900, Limit::WorkingSet));
    }
}
