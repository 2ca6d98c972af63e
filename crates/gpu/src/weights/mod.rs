//! Reads weights into their buffers, on several threads and through a little staging memory.

mod formats;
mod layout;

pub use formats::{decoder, is_affine4};
pub use layout::{BAND, Part, RUN};

use crate::context::Context;
use crate::parallel;
use crate::staging::UploadRing;
use kiln_program::{LoadProgress, Result};
use std::sync::Mutex;

const JOB_BYTES: usize = 4 << 20;
const MOST_THREADS: usize = 8;

/// The host memory that loading takes: each thread's staging buffer, its rows as read, and the
/// same laid out.
pub fn host_bytes(parts: &[Part]) -> u64 {
    (parallel::threads(MOST_THREADS) * 3 * staging_bytes(parts)) as u64
}

fn job_rows(part: &Part) -> usize {
    (JOB_BYTES / part.layout.bytes() / BAND * BAND).clamp(BAND, part.matrix_rows())
}

fn staging_bytes(parts: &[Part]) -> usize {
    parts
        .iter()
        .map(|part| job_rows(part) * part.layout.bytes() + part.codebook_bytes())
        .max()
        .unwrap_or(0)
}

/// `count` adds the tally to each command buffer.
pub fn upload(
    context: &Context,
    parts: &[Part],
    buffers: &[&wgpu::Buffer],
    count: &(dyn Fn(&mut wgpu::CommandEncoder) + Sync),
    progress: &(dyn Fn(LoadProgress) + Sync),
) -> Result<()> {
    let mut jobs = Vec::new();
    for (part, &buffer) in parts.iter().zip(buffers) {
        jobs.extend(part.pieces(job_rows(part)).map(|rows| (part, buffer, rows)));
    }
    let (done, total) = (Mutex::new(0), parts.iter().map(Part::bytes).sum());
    let staging_bytes = staging_bytes(parts) as u64;
    let start_thread = || Ok((UploadRing::new(context, 1, staging_bytes)?, Vec::new()));
    parallel::each(&jobs, MOST_THREADS, start_thread, |(ring, bytes), (part, buffer, rows)| {
        part.read(rows.clone(), bytes)?;
        let mut encoder = context.encoder();
        let staged = ring.fill(context, &[bytes])?;
        for (from, to) in part.places(rows.clone()).into_iter().filter(|(from, _)| !from.is_empty())
        {
            let [start, to, length] = [from.start, to, from.len()].map(|bytes| bytes as u64);
            encoder.copy_buffer_to_buffer(staged, start, buffer, to, length);
        }
        count(&mut encoder);
        ring.submitted(context.submit(encoder)?);
        let mut done = parallel::lock(&done);
        *done += bytes.len() as u64;
        progress(LoadProgress::WeightBytes { done: *done, total });
        Ok(())
    })
}
