//! Measures the device's bandwidth and its rate of multiplying tiles.

use crate::context::Context;
use crate::pipelines::Pipelines;
use crate::plan::{Call, Resource};
use crate::registry::{Optional, Registry};
use kiln_program::{Error, Peak, Result};
use std::time::{Duration, Instant};

/// Far more than any cache holds.
const COPY_BYTES: u64 = 512 << 20;
/// Long enough for the clocks to rise, and for a submission's own cost to vanish.
const LEAST_TIME: Duration = Duration::from_millis(100);
const ROUNDS: usize = 256;

pub fn measure(context: &Context, pipelines: &Pipelines, registry: &Registry) -> Result<Peak> {
    let threads = registry.tuning.threads;
    let groups = (COPY_BYTES.min(registry.binding_bytes) as usize / (128 * threads)).min(32768);
    let quads = groups * 4 * threads;
    let data = context.storage("measuring bandwidth", 32 * quads as u64)?;
    let rate = |call: Call, groups| dispatches_per_second(context, pipelines, call, &data, groups);

    let (side, multipliers) = (registry.tiles(Optional::CooperativeMatmul).side, 8 * threads);
    let flops = multipliers * threads / registry.lanes * ROUNDS * 8 * 2 * side.pow(3);
    let [multiply, copy] = calls(registry, quads);
    Ok(Peak {
        flops_per_second: flops as f64 * rate(multiply, multipliers)?,
        bytes_per_second: (32 * quads) as f64 * rate(copy, groups)?,
    })
}

/// The kernels that multiply, and that copy so many quads.
pub fn calls(registry: &Registry, quads: usize) -> [Call; 2] {
    let call = |kernel| Call::new(kernel, registry.tuning.threads, registry);
    let multiply = call("peak_multiply")
        .tiles(registry.tiles(Optional::CooperativeMatmul), registry)
        .writes("data", "f32", Resource::Partials)
        .argument("rounds", ROUNDS);
    let copy = call("peak_copy").writes("data", "vec4<u32>", Resource::Partials);
    [multiply, copy.argument("quads", quads)]
}

fn dispatches_per_second(
    context: &Context,
    pipelines: &Pipelines,
    call: Call,
    data: &wgpu::Buffer,
    groups: usize,
) -> Result<f64> {
    let compiled = pipelines.get(&[call.variant], &|_| {});
    let pipeline = &compiled.map_err(|fault| Error::Unsupported(fault.to_string()))?[0];
    let bind_group = pipeline.bind(context, std::iter::once(data));
    let mut count = 1;
    loop {
        let mut encoder = context.encoder();
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline.compiled);
        pass.set_bind_group(0, &bind_group, &[]);
        pass.set_immediates(0, bytemuck::cast_slice(&call.arguments));
        (0..count).for_each(|_| pass.dispatch_workgroups(groups as u32, 1, 1));
        drop(pass);
        let submission = context.submit(encoder)?;
        let start = Instant::now();
        context.wait(Some(submission))?;
        // The first round may include compiling, or clearing the buffer.
        if count > 1 && start.elapsed() >= LEAST_TIME {
            return Ok(f64::from(count) / start.elapsed().as_secs_f64());
        }
        count *= 2;
    }
}
