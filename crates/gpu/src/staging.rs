//! Buffers that the host can map, made once and used over and over.

use crate::context::Context;
use kiln_program::{Error, Result};
use std::mem::take;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::time::{Duration, Instant};
use wgpu::{Buffer, BufferAsyncError, BufferUsages, MapMode, SubmissionIndex};

/// A request to map a buffer once a submission is done with it.
struct Mapping {
    submission: SubmissionIndex,
    outcome: Receiver<Result<(), BufferAsyncError>>,
}

impl Mapping {
    fn request(buffer: &Buffer, mode: MapMode, bytes: u64, submission: SubmissionIndex) -> Self {
        let (sender, outcome) = channel();
        buffer.map_async(mode, ..bytes, move |result| drop(sender.send(result)));
        Self { submission, outcome }
    }

    fn wait(self, context: &Context) -> Result<()> {
        let mut outcome = self.outcome.try_recv().map_err(|_| RecvTimeoutError::Timeout);
        // Another thread that polls may be the one to finish the mapping.
        while outcome == Err(RecvTimeoutError::Timeout) {
            context.wait(Some(self.submission.clone()))?;
            outcome = self.outcome.recv_timeout(Duration::from_millis(1));
        }
        context.check()?;
        outcome.map_err(unmapped)?.map_err(unmapped)
    }
}

fn unmapped(cause: impl std::fmt::Display) -> Error {
    Error::Device(format!("cannot map a GPU buffer: {cause}"))
}

pub struct UploadRing {
    slots: Vec<(Buffer, Option<Mapping>)>,
    next: usize,
}

impl UploadRing {
    pub fn new(context: &Context, slots: usize, bytes: u64) -> Result<Self> {
        let usage = BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC;
        let slot = |_| Ok((context.buffer("upload", bytes, usage)?, None));
        Ok(Self { slots: (0..slots).map(slot).collect::<Result<_>>()?, next: 0 })
    }

    /// Writes `pieces`, one after another, into the next buffer. [`Self::submitted`] must follow.
    pub fn fill(&mut self, context: &Context, pieces: &[&[u8]]) -> Result<&Buffer> {
        let (buffer, mapping) = &mut self.slots[self.next];
        mapping.take().map_or(Ok(()), |mapping| mapping.wait(context))?;
        let mut view = buffer.get_mapped_range_mut(..).map_err(unmapped)?;
        let mut start = 0;
        for piece in pieces {
            view.slice(start..start + piece.len()).copy_from_slice(piece);
            start += piece.len();
        }
        drop(view);
        buffer.unmap();
        Ok(buffer)
    }

    pub fn submitted(&mut self, submission: SubmissionIndex) {
        let (buffer, mapping) = &mut self.slots[self.next];
        *mapping = Some(Mapping::request(buffer, MapMode::Write, buffer.size(), submission));
        self.next = (self.next + 1) % self.slots.len();
    }
}

pub struct Readback {
    pub buffer: Buffer,
    pending: Option<(Mapping, u64)>,
}

impl Readback {
    pub fn new(context: &Context, bytes: u64) -> Result<Self> {
        let usage = BufferUsages::MAP_READ | BufferUsages::COPY_DST;
        Ok(Self { buffer: context.buffer("read-back", bytes, usage)?, pending: None })
    }

    /// Asks for the first bytes, at least 4, as that submission leaves them.
    pub fn request(&mut self, bytes: u64, submission: SubmissionIndex) {
        let mapping = Mapping::request(&self.buffer, MapMode::Read, bytes, submission);
        self.pending = Some((mapping, bytes));
    }

    /// Sleeps until shortly before the bytes are `due`, and polls for them until shortly after.
    pub fn watch(&self, context: &Context, due: Duration) -> Result<()> {
        const MARGIN: Duration = Duration::from_millis(2);
        let Some((Mapping { submission, .. }, _)) = &self.pending else { return Ok(()) };
        let (deadline, mut sleep) = (Instant::now() + due + MARGIN, due.saturating_sub(MARGIN));
        while !context.wait_at_most(submission, take(&mut sleep))? && Instant::now() < deadline {
            std::thread::yield_now();
        }
        Ok(())
    }

    /// Blocks until the requested bytes are there.
    pub fn take<T>(&mut self, context: &Context, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        let (mapping, bytes) = self.pending.take().ok_or_else(|| unmapped("none was asked for"))?;
        mapping.wait(context)?;
        let result = read(&self.buffer.get_mapped_range(..bytes).map_err(unmapped)?);
        self.buffer.unmap();
        Ok(result)
    }
}
