//! Dispatches that are ready to run, and how they go into command buffers.

use super::profile::Profiler;
use crate::plan::{Dispatch, Filling, Launch, STEP_ARGUMENTS};
use crate::tables::StepShape;

/// Room for the arguments of any kernel. Vulkan promises no more.
pub const MOST_ARGUMENTS: usize = 32;

pub struct Bound {
    pub dispatch: Dispatch,
    pub pipeline: wgpu::ComputePipeline,
    pub bind_group: wgpu::BindGroup,
}

impl Bound {
    fn encode(&self, pass: &mut wgpu::ComputePass, launch: &Launch) {
        let mut room = [0; MOST_ARGUMENTS];
        let arguments = &mut room[..self.dispatch.arguments.len()];
        arguments.copy_from_slice(&self.dispatch.arguments);
        let own = [launch.rows, launch.table, launch.splits, launch.span, launch.stores.into()];
        arguments[..STEP_ARGUMENTS.len()].copy_from_slice(&own.map(|count| count as u32));
        let [x, y, z] = launch.grid.map(|groups| groups as u32);
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.set_immediates(0, bytemuck::cast_slice(arguments));
        pass.dispatch_workgroups(x, y, z);
    }
}

/// Lists the dispatches that a step needs, by index.
pub fn select(program: &[Bound], shape: &StepShape, selected: &mut Vec<(usize, Launch)>) {
    let mut filled: Vec<Filling> = Vec::new();
    selected.clear();
    for (index, Bound { dispatch, .. }) in program.iter().enumerate() {
        let Some(launch) = (dispatch.launcher)(shape) else { continue };
        if let Some(filling) = dispatch.fills {
            if filled.contains(&filling) {
                continue;
            }
            filled.retain(|other| other.0 != filling.0);
            filled.push(filling);
        }
        selected.push((index, launch));
    }
}

/// Encodes launches in one pass, or while profiling in one pass each.
pub fn encode<'a>(
    encoder: &mut wgpu::CommandEncoder,
    launches: impl Iterator<Item = (&'a Bound, Launch)>,
    profiler: Option<&mut Profiler>,
) {
    let Some(profiler) = profiler else {
        let mut pass = encoder.begin_compute_pass(&Default::default());
        return launches.for_each(|(bound, launch)| bound.encode(&mut pass, &launch));
    };
    for (bound, launch) in launches {
        let timestamp_writes = Some(profiler.time(&bound.dispatch.label, launch));
        let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
        bound.encode(&mut encoder.begin_compute_pass(&descriptor), &launch);
    }
}
