//! Times each dispatch with the device's timestamps.

use crate::context::Context;
use crate::plan::Launch;
use crate::staging::Readback;
use kiln_program::{OpProfile, Result};
use std::collections::BTreeMap;
use wgpu::BufferUsages;

/// The dispatches that are timed before the host reads their timestamps.
const BATCH: usize = 1024;
const BATCH_BYTES: u64 = 2 * BATCH as u64 * wgpu::QUERY_SIZE as u64;

pub struct Profiler {
    queries: wgpu::QuerySet,
    resolved: wgpu::Buffer,
    readback: Readback,
    pending: Vec<(String, Launch)>,
    totals: BTreeMap<String, OpProfile>,
}

impl Profiler {
    /// `None` if the device has no timestamps. On Metal a failure here loses the device, so this is
    /// made only when a profile is asked for.
    pub fn new(context: &Context) -> Result<Option<Self>> {
        if !context.device.features().contains(wgpu::Features::TIMESTAMP_QUERY) {
            return Ok(None);
        }
        let (ty, count) = (wgpu::QueryType::Timestamp, 2 * BATCH as u32);
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty, count };
        let Ok(queries) = context.attempt(|| context.device.create_query_set(&descriptor)) else {
            return Ok(None);
        };
        let usage = BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC;
        Ok(Some(Self {
            queries,
            resolved: context.buffer("timestamps", BATCH_BYTES, usage)?,
            readback: Readback::new(context, BATCH_BYTES)?,
            pending: Vec::new(),
            totals: BTreeMap::new(),
        }))
    }

    /// How many more dispatches can be timed before [`Self::collect`].
    pub fn room(&self) -> usize {
        BATCH - self.pending.len()
    }

    /// For a pass that holds just that dispatch: Metal has no timestamps within a pass.
    pub fn time(&mut self, label: &str, launch: Launch) -> wgpu::ComputePassTimestampWrites<'_> {
        let first = 2 * self.pending.len() as u32;
        self.pending.push((label.into(), launch));
        wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        }
    }

    /// Waits for the submitted dispatches, and adds up their times.
    pub fn collect(&mut self, context: &Context) -> Result<()> {
        let count = 2 * self.pending.len() as u32;
        if count == 0 {
            return Ok(());
        }
        let bytes = u64::from(count * wgpu::QUERY_SIZE);
        let mut encoder = context.encoder();
        encoder.resolve_query_set(&self.queries, 0..count, &self.resolved, 0);
        encoder.copy_buffer_to_buffer(&self.resolved, 0, &self.readback.buffer, 0, bytes);
        self.readback.request(bytes, context.submit(encoder)?);
        let ticks: Vec<[u64; 2]> = self.readback.take(context, bytemuck::pod_collect_to_vec)?;
        let tick = f64::from(context.queue.get_timestamp_period()) * 1e-9;
        for ((name, launch), [start, end]) in self.pending.drain(..).zip(ticks) {
            let fresh = |name: &String| OpProfile { name: name.clone(), ..OpProfile::default() };
            let total = self.totals.entry(name).or_insert_with_key(fresh);
            total.calls += 1;
            total.seconds += end.saturating_sub(start) as f64 * tick;
            total.bytes += launch.bytes as u64;
            total.flops += launch.flops as u64;
        }
        Ok(())
    }

    pub fn finish(self) -> Vec<OpProfile> {
        self.totals.into_values().collect()
    }
}
