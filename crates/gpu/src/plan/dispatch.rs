//! A kernel with its buffers and arguments, and how a step launches it.

use super::call::{MOST_ARGUMENTS, Resource, STEP_ARGUMENTS};
use crate::tables::StepShape;
use kiln_program::Value;

/// A dispatch as one step needs it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Launch {
    pub grid: [usize; 3],
    pub rows: usize,
    pub table: usize,
    pub splits: usize,
    pub span: usize,
    /// Whether attention also writes the cache.
    pub stores: bool,
    /// For a kernel that can run a slice of its grid: where that starts on the first axis.
    pub first_group: Option<usize>,
    pub bytes: usize,
    pub flops: usize,
}

impl Launch {
    /// All of it that reaches the device.
    pub fn without_costs(self) -> Self {
        Self { bytes: 0, flops: 0, ..self }
    }

    /// About so many launches that do its work together, if its kernel allows that.
    pub fn slices(self, count: usize) -> impl Iterator<Item = Self> {
        let [groups, y, z] = self.grid;
        let step = groups.div_ceil(self.first_group.map_or(1, |_| count)).max(1);
        (0..groups).step_by(step).map(move |first| {
            let own = step.min(groups - first);
            Self {
                grid: [own, y, z],
                first_group: Some(first),
                bytes: self.bytes * own / groups,
                flops: self.flops * own / groups,
                ..self
            }
        })
    }
}

/// Sizes a dispatch for a step, or skips it: each op plans a kernel for every row count.
pub type Launcher = Box<dyn Fn(&StepShape) -> Option<Launch> + Send + Sync>;

/// What a dispatch leaves in a scratch buffer: a value, cut into runs of some length. The dispatch
/// is skipped if the buffer already holds that.
pub type Filling = (Resource, Value, usize);

pub struct Dispatch {
    /// Its line in a profile.
    pub label: String,
    pub variant: usize,
    pub resources: Vec<Resource>,
    pub arguments: Vec<u32>,
    pub fills: Option<Filling>,
    pub launcher: Launcher,
}

impl Dispatch {
    /// The kernel's immediates.
    pub fn arguments_for<'a>(
        &self,
        launch: &Launch,
        room: &'a mut [u32; MOST_ARGUMENTS],
    ) -> &'a [u32] {
        let Launch { rows, table, splits, span, stores, first_group, .. } = *launch;
        let own = [rows, table, splits, span, stores.into(), first_group.unwrap_or(0)];
        let arguments = &mut room[..self.arguments.len()];
        arguments.copy_from_slice(&self.arguments);
        arguments[..STEP_ARGUMENTS.len()].copy_from_slice(&own.map(|count| count as u32));
        arguments
    }
}
