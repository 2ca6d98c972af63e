//! Notices command buffers that the GPU dropped or killed, which wgpu reports as done on Metal.
//!
//! Each ends with a dispatch that advances a counter on the device, and the counter comes back
//! with every result. Once it is short it stays short, so nothing later is trusted either.

use super::encode::Bound;
use crate::context::Context;
use crate::plan::{Dispatch, Launch, TALLY_BYTES, TALLY_STRIDE};
use crate::staging::Readback;
use kiln_program::{Error, Result};
use std::sync::atomic::{AtomicU32, Ordering};

pub struct Tally {
    counter: wgpu::Buffer,
    dispatch: Dispatch,
    bound: Bound,
    encoded: AtomicU32,
}

/// What the counter must be, in a read-back that was requested.
#[derive(Clone, Copy)]
pub struct Expected(u32);

impl Tally {
    pub fn new(counter: wgpu::Buffer, dispatch: Dispatch, bound: Bound) -> Self {
        Self { counter, dispatch, bound, encoded: AtomicU32::new(0) }
    }

    /// Metal runs the dispatches of a pass in order, so this goes last in its pass.
    pub fn count_in(&self, pass: &mut wgpu::ComputePass) {
        self.expect();
        self.advance_in(pass);
    }

    /// For a command buffer that may never be submitted. If it is, [`Self::expect`] comes first.
    pub fn advance_in(&self, pass: &mut wgpu::ComputePass) {
        self.bound.encode(pass, &self.dispatch, &Launch { grid: [1; 3], ..Launch::default() });
    }

    pub fn expect(&self) {
        self.encoded.fetch_add(TALLY_STRIDE, Ordering::Relaxed);
    }

    /// For a command buffer with no pass of its own.
    pub fn count(&self, encoder: &mut wgpu::CommandEncoder) {
        self.count_in(&mut encoder.begin_compute_pass(&Default::default()));
    }

    /// Submits a counted command buffer that has copied so many bytes into `readback`.
    pub fn request(
        &self,
        context: &Context,
        mut encoder: wgpu::CommandEncoder,
        readback: &mut Readback,
        bytes: u64,
    ) -> Result<(Expected, wgpu::SubmissionIndex)> {
        encoder.copy_buffer_to_buffer(&self.counter, 0, &readback.buffer, bytes, TALLY_BYTES);
        let submission = context.submit(encoder)?;
        readback.request(bytes + TALLY_BYTES, submission.clone());
        Ok((Expected(self.encoded.load(Ordering::Relaxed)), submission))
    }
}

impl Expected {
    /// Blocks until the results are there, and reads them if every command buffer before them ran.
    pub fn take<T>(
        self,
        context: &Context,
        readback: &mut Readback,
        read: impl FnOnce(&[u8]) -> T,
    ) -> Result<T> {
        let counted = readback.take(context, |bytes| {
            let (results, count) = bytes.split_last_chunk()?;
            (u32::from_ne_bytes(*count) == self.0).then(|| read(results))
        })?;
        counted.ok_or_else(|| {
            let cause = "the GPU dropped or killed a command buffer, so its results are void";
            Error::Device(cause.into())
        })
    }
}
