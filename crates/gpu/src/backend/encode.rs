//! Dispatches that are ready to run, and how they go into command buffers.

use super::ahead::Launches;
use super::profile::Profiler;
use super::tally::Tally;
use crate::context::Context;
use crate::plan::{Dispatch, Launch, MOST_ARGUMENTS};

/// A dispatch's pipeline and buffers.
pub struct Bound {
    pub pipeline: wgpu::ComputePipeline,
    pub bind_group: wgpu::BindGroup,
}

impl Bound {
    pub fn encode(&self, pass: &mut wgpu::ComputePass, dispatch: &Dispatch, launch: &Launch) {
        let mut room = [0; MOST_ARGUMENTS];
        let [x, y, z] = launch.grid.map(|groups| groups as u32);
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.set_immediates(0, bytemuck::cast_slice(dispatch.arguments_for(launch, &mut room)));
        pass.dispatch_workgroups(x, y, z);
    }
}

/// A program's launches as a command buffer of their own, which the tally does not expect yet.
pub fn encode_whole(
    context: &Context,
    (dispatches, bound): (&[Dispatch], &[Bound]),
    launches: &Launches,
    tally: &Tally,
) -> wgpu::CommandBuffer {
    let mut encoder = context.encoder();
    let mut pass = encoder.begin_compute_pass(&Default::default());
    launches.iter().for_each(|(at, it)| bound[*at].encode(&mut pass, &dispatches[*at], it));
    tally.advance_in(&mut pass);
    drop(pass);
    encoder.finish()
}

/// Encodes launches in one pass, or while profiling in one pass each, and then the tally.
pub fn encode<'a>(
    encoder: &mut wgpu::CommandEncoder,
    mut launches: impl Iterator<Item = (&'a Dispatch, &'a Bound, Launch)>,
    profiler: Option<&mut Profiler>,
    tally: &Tally,
) {
    if let Some(profiler) = profiler {
        for (dispatch, bound, launch) in &mut launches {
            let timestamp_writes = Some(profiler.time(&dispatch.label, launch));
            let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
            bound.encode(&mut encoder.begin_compute_pass(&descriptor), dispatch, &launch);
        }
    }
    let mut pass = encoder.begin_compute_pass(&Default::default());
    launches.for_each(|(dispatch, bound, launch)| bound.encode(&mut pass, dispatch, &launch));
    tally.count_in(&mut pass);
}
