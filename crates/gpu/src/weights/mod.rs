//! Reads weights into their buffers, on several threads and through a little staging memory.

mod layout;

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
    parts.iter().map(|part| job_rows(part) * part.layout.bytes()).max().unwrap_or(0)
}

pub fn upload(
    context: &Context,
    parts: &[Part],
    buffers: &[&wgpu::Buffer],
    progress: &(dyn Fn(LoadProgress) + Sync),
) -> Result<()> {
    let mut jobs = Vec::new();
    for (part, &buffer) in parts.iter().zip(buffers) {
        for matrix in (0..part.rows()).step_by(part.matrix_rows()) {
            let (end, step) = (matrix + part.matrix_rows(), job_rows(part));
            let starts = (matrix..end).step_by(step);
            jobs.extend(starts.map(|start| (part, buffer, start..end.min(start + step))));
        }
    }
    let (done, total) = (Mutex::new(0), parts.iter().map(Part::bytes).sum());
    let staging_bytes = staging_bytes(parts) as u64;
    let start_thread = || Ok((UploadRing::new(context, 1, staging_bytes)?, Vec::new()));
    parallel::each(&jobs, MOST_THREADS, start_thread, |(ring, bytes), (part, buffer, rows)| {
        part.read(rows.clone(), bytes)?;
        let words = |count: usize| 4 * count as u64;
        let (code_words, scale_words) = (part.layout.code_words(), part.layout.scale_words);
        let (code_bytes, scale_bytes) =
            (words(rows.len() * code_words), words(rows.len() * scale_words));
        let mut encoder = context.encoder();
        let staged = ring.fill(context, &[bytes])?;
        encoder.copy_buffer_to_buffer(
            staged,
            0,
            buffer,
            words(rows.start * code_words),
            code_bytes,
        );
        let scales = words(part.scales_start() + rows.start * scale_words);
        encoder.copy_buffer_to_buffer(staged, code_bytes, buffer, scales, scale_bytes);
        ring.submitted(context.submit(encoder)?);
        let mut done = parallel::lock(&done);
        *done += bytes.len() as u64;
        progress(LoadProgress::WeightBytes { done: *done, total });
        Ok(())
    })
}
