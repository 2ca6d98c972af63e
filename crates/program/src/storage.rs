//! Lets buffers whose lives do not overlap share memory.

use crate::{BufferId, Node, Program};

/// What one kernel, of one op or of several fused ones, reads and writes.
#[derive(Clone, Debug, Default)]
pub struct BufferUse {
    pub reads: Vec<BufferId>,
    pub writes: Vec<BufferId>,
}

impl From<&Node> for BufferUse {
    fn from(node: &Node) -> Self {
        Self {
            reads: node.op.inputs().iter().map(|value| value.buffer).collect(),
            writes: node.output.iter().map(|value| value.buffer).collect(),
        }
    }
}

/// A few allocations, and which one each buffer lives in. A kernel never writes to an allocation
/// that it also reads.
#[derive(Clone, Debug, Default)]
pub struct Storage {
    /// The size of each allocation, in the unit that `size_of` gave.
    pub sizes: Vec<usize>,
    /// For each buffer, its allocation; none if no kernel touches it.
    pub homes: Vec<Option<usize>>,
}

impl Storage {
    pub fn plan(
        program: &Program,
        uses: &[BufferUse],
        size_of: impl Fn(BufferId) -> usize,
    ) -> Self {
        let mut last_use = vec![0; program.buffers.len()];
        for (time, kernel) in uses.iter().enumerate() {
            for buffer in kernel.reads.iter().chain(&kernel.writes) {
                last_use[buffer.index()] = time;
            }
        }
        for value in program.kept.iter().chain(&program.logits) {
            last_use[value.buffer.index()] = usize::MAX;
        }

        let mut storage = Self { sizes: Vec::new(), homes: vec![None; program.buffers.len()] };
        let mut busy_until: Vec<usize> = Vec::new();
        let inputs = program.inputs.iter().map(|input| (0, input.buffer));
        let outputs = uses
            .iter()
            .enumerate()
            .flat_map(|(time, kernel)| kernel.writes.iter().map(move |&buffer| (time, buffer)));
        for (time, buffer) in inputs.chain(outputs) {
            if storage.homes[buffer.index()].is_some() {
                continue;
            }
            let size = size_of(buffer);
            let free = (0..busy_until.len()).filter(|&home| busy_until[home] < time);
            let closest = free.min_by_key(|&home| storage.sizes[home].abs_diff(size));
            let home = closest.unwrap_or_else(|| {
                storage.sizes.push(0);
                busy_until.push(0);
                busy_until.len() - 1
            });
            storage.sizes[home] = storage.sizes[home].max(size);
            busy_until[home] = last_use[buffer.index()];
            storage.homes[buffer.index()] = Some(home);
        }
        storage
    }
}
