//! The host's side of choosing tokens: requests go up, and tokens and some logits come back.

use super::tally::{Expected, Tally};
use crate::context::Context;
use crate::plan::{PICKS_IN_FLIGHT, REQUEST_WORDS, TALLY_BYTES};
use crate::staging::{Readback, UploadRing};
use kiln_program::pick::{Pick, Picked};
use kiln_program::{Error, NO_ROW, Network, ProgramId, Result, TokenId};
use std::collections::VecDeque;
use std::time::{Duration, Instant};

pub struct Picks {
    vocabulary: usize,
    uploads: UploadRing,
    idle: Vec<Readback>,
    outstanding: VecDeque<Outstanding>,
    words: Vec<u32>,
    tokens: Vec<TokenId>,
    logits: Vec<f32>,
    /// How many tokens the latest pick leaves on the device.
    pub latest: usize,
    /// Whether a step was submitted after the latest pick.
    pub followed: bool,
    /// For each program.
    latest_waits: Vec<Duration>,
}

struct Outstanding {
    program: ProgramId,
    count: usize,
    /// Missing if it has no rows.
    awaited: Option<(Readback, Expected)>,
}

/// The device's buffers that a pick uses.
pub struct PickBuffers<'a> {
    pub requests: &'a wgpu::Buffer,
    pub picked: &'a wgpu::Buffer,
    pub logits: &'a wgpu::Buffer,
    pub tally: &'a Tally,
}

impl Picks {
    pub fn new(context: &Context, network: &Network, [request, outcome]: [u64; 2]) -> Result<Self> {
        let readbacks = (0..PICKS_IN_FLIGHT).map(|_| Readback::new(context, outcome + TALLY_BYTES));
        Ok(Self {
            vocabulary: network.vocabulary(),
            uploads: UploadRing::new(context, PICKS_IN_FLIGHT, request)?,
            idle: readbacks.collect::<Result<_>>()?,
            outstanding: VecDeque::new(),
            words: Vec::new(),
            tokens: Vec::new(),
            logits: Vec::new(),
            latest: 0,
            followed: false,
            latest_waits: vec![Duration::ZERO; network.programs.len()],
        })
    }

    pub fn check_room(&self, picks: &[Pick]) -> Result<()> {
        let invalid = |what: &str| Err(Error::InvalidStep(what.into()));
        if self.outstanding.len() == PICKS_IN_FLIGHT {
            return invalid("two picks are outstanding");
        }
        if picks.iter().any(|pick| pick.edits.len() > self.vocabulary) {
            return invalid("a token is edited twice");
        }
        Ok(())
    }

    /// Whose tokens are yet to be waited for, the oldest first.
    pub fn outstanding(&self) -> impl Iterator<Item = ProgramId> {
        self.outstanding.iter().map(|pick| pick.program)
    }

    /// Records a pick of no rows, which needs nothing from the device.
    pub fn skip(&mut self, program: ProgramId) {
        self.outstanding.push_back(Outstanding { program, count: 0, awaited: None });
        self.latest = 0;
    }

    /// Submits the requests, then the kernel that `encode` adds, then the copies back.
    pub fn start(
        &mut self,
        context: &Context,
        program: ProgramId,
        picks: &[Pick],
        buffers: PickBuffers,
        encode: impl FnOnce(&mut wgpu::CommandEncoder),
    ) -> Result<()> {
        write_requests(picks, self.vocabulary, &mut self.words);
        let mut encoder = context.encoder();
        let requests: &[u8] = bytemuck::cast_slice(&self.words);
        let staged = self.uploads.fill(context, &[requests])?;
        encoder.copy_buffer_to_buffer(staged, 0, buffers.requests, 0, requests.len() as u64);
        encode(&mut encoder);

        let lost = || Error::Device("an earlier pick failed".into());
        let mut readback = self.idle.pop().ok_or_else(lost)?;
        let (mut end, row_bytes) = (4 * picks.len() as u64, 4 * self.vocabulary as u64);
        encoder.copy_buffer_to_buffer(buffers.picked, 0, &readback.buffer, 0, end);
        for (row, _) in (0..).zip(picks).filter(|(_, pick)| pick.return_logits) {
            let start = row * row_bytes;
            encoder.copy_buffer_to_buffer(buffers.logits, start, &readback.buffer, end, row_bytes);
            end += row_bytes;
        }
        let (expected, submission) = buffers.tally.request(context, encoder, &mut readback, end)?;
        self.uploads.submitted(submission);
        let (count, awaited) = (picks.len(), Some((readback, expected)));
        self.outstanding.push_back(Outstanding { program, count, awaited });
        (self.latest, self.followed) = (count, false);
        Ok(())
    }

    pub fn wait(&mut self, context: &Context) -> Result<Picked<'_>> {
        let none = || Error::InvalidStep("no pick is outstanding".into());
        let Outstanding { program, count, awaited } =
            self.outstanding.pop_front().ok_or_else(none)?;
        self.tokens.clear();
        self.logits.clear();
        if let Some((mut readback, expected)) = awaited {
            let start = Instant::now();
            // A thread that sleeps takes some 0.3 ms more to give an idle device its next step.
            if !self.followed {
                readback.watch(context, self.latest_waits[program.index()])?;
            }
            expected.take(context, &mut readback, |bytes| {
                let (tokens, logits) = bytes.split_at(4 * count);
                self.tokens.extend(bytemuck::cast_slice(tokens).iter().copied().map(TokenId));
                self.logits.extend_from_slice(bytemuck::cast_slice(logits));
            })?;
            self.latest_waits[program.index()] = start.elapsed();
            self.idle.push(readback);
        }
        context.check()?;
        Ok(Picked { tokens: &self.tokens, logits: &self.logits })
    }
}

/// For each row: where its mask starts, where its edits start and end, and its sampling, with a
/// temperature of 0 for none. The masks and edits follow.
pub fn write_requests(picks: &[Pick], vocabulary: usize, words: &mut Vec<u32>) {
    words.clear();
    words.resize(REQUEST_WORDS * picks.len(), 0);
    for (row, pick) in picks.iter().enumerate() {
        let mask = pick.allowed.as_ref().map_or(NO_ROW, |_| words.len() as u32);
        let allowed = pick.allowed.iter().flat_map(|mask| &mask[..vocabulary.div_ceil(32)]);
        words.extend(allowed);
        let first_edit = words.len() as u32;
        for edit in &pick.edits {
            words.extend([edit.token.0, edit.penalty.to_bits(), edit.offset.to_bits()]);
        }
        let places = [mask, first_edit, words.len() as u32];
        let sampling = pick.sampling.map_or([0; 6], |s| {
            let [temperature, top_p, min_p] = [s.temperature, s.top_p, s.min_p].map(f32::to_bits);
            [temperature, s.top_k, top_p, min_p, s.key[0], s.key[1]]
        });
        let request = &mut words[row * REQUEST_WORDS..][..REQUEST_WORDS];
        request[..3].copy_from_slice(&places);
        request[3..].copy_from_slice(&sampling);
    }
}
