//! Refuses, on the caller's thread, any request that could make a decoder step invalid.

use crate::cache::Layout;
use crate::{Prompt, Refusal, Request};
use kiln_program::op::{EmbedIndex, Op};
use kiln_program::{Capacity, Limits, Network, ProgramId};

#[derive(Debug)]
pub(crate) struct Rules {
    limits: Limits,
    vocabulary: usize,
    /// How many positions the decoder's tables hold.
    positions: usize,
    programs: usize,
    media_rows: usize,
    reads_source: bool,
    pub uses_snapshots: bool,
}

/// Refuses the prompt, with a formatted message, unless the condition holds.
macro_rules! require {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(Refusal::BadPrompt(format!($($message)+)));
        }
    };
}

impl Rules {
    pub fn new(network: &Network, limits: &Limits, capacity: &Capacity) -> Self {
        let (mut vocabulary, mut positions) = (network.vocabulary(), u32::MAX as usize);
        for node in &network.program(ProgramId::DECODER).nodes {
            if let Op::Embed(op) = &node.op {
                let by_token = op.index == EmbedIndex::Token;
                let entries = if by_token { &mut vocabulary } else { &mut positions };
                *entries = op.table.rows().min(*entries);
            }
        }
        Self {
            limits: *limits,
            vocabulary,
            positions,
            programs: network.programs.len(),
            media_rows: capacity.media_rows - network.hidden_rows(limits),
            reads_source: Layout::new(network, limits).sources(capacity).is_some(),
            uses_snapshots: Layout::new(network, limits).needs_snapshots(),
        }
    }

    pub fn check(&self, request: &Request) -> Result<(), Refusal> {
        let Request { prompt, sampling, .. } = request;
        let (tokens, context) = (prompt.tokens.len(), self.limits.context);
        require!(tokens > 0, "the prompt is empty");
        if tokens + request.max_tokens.min(1) > context {
            return Err(Refusal::TooLong { tokens, context });
        }
        sampling.validate()?;
        self.known("prompt", prompt.tokens.iter().map(|token| token.0))?;
        self.known("end_tokens", request.end_tokens.iter().map(|token| token.0))?;
        self.known("logit_bias", sampling.logit_bias.iter().map(|&(token, _)| token))?;
        self.known("dry_sequence_breaker_ids", sampling.dry_sequence_breaker_ids.iter().copied())?;
        let inside = prompt.snapshot_points.iter().all(|&point| point <= tokens);
        require!(inside, "a snapshot point is past the prompt");
        let two_way = prompt.media.iter().any(|span| span.two_way);
        require!(!two_way || request.prompt_logprobs.is_none(), "two-way media cannot be scored");
        self.check_positions(prompt, request.max_tokens.min(context - tokens))?;
        self.check_media(prompt)
    }

    fn known(
        &self,
        field: &'static str,
        mut tokens: impl Iterator<Item = u32>,
    ) -> Result<(), Refusal> {
        let vocabulary = self.vocabulary;
        let unknown = tokens.find(|&token| token as usize >= vocabulary);
        unknown.map_or(Ok(()), |token| Err(Refusal::BadToken { field, token, vocabulary }))
    }

    fn check_positions(&self, prompt: &Prompt, reply: usize) -> Result<(), Refusal> {
        let mut end = prompt.tokens.len() + reply;
        if let Some(positions) = &prompt.positions {
            let complete = positions.prompt.len() == prompt.tokens.len();
            require!(complete, "each token of the prompt needs one position");
            let ends = positions.prompt.iter().flatten().map(|&position| position as usize + 1);
            end = ends.fold(positions.next as usize + reply, usize::max);
        }
        require!(end <= self.positions, "the model has only {} positions", self.positions);
        Ok(())
    }

    fn check_media(&self, prompt: &Prompt) -> Result<(), Refusal> {
        require!(prompt.source.is_some() || !self.reads_source, "this model needs audio to read");
        require!(prompt.source.is_none() || self.reads_source, "this model reads no source");
        let mut previous_end = 0;
        for span in &prompt.media {
            let (tokens, rows) = (&span.tokens, span.tokens.len());
            let placed = previous_end <= tokens.start && tokens.end <= prompt.tokens.len();
            require!(placed && rows > 0, "the media span at {tokens:?} is out of place");
            let most = if span.two_way { self.limits.step_rows } else { usize::MAX };
            let most = most.min(self.media_rows);
            require!(rows <= most, "a media span has {rows} tokens, and at most {most} fit");
            require!(!span.jobs.is_empty(), "the media span at {tokens:?} has no encoder job");
            previous_end = tokens.end;
        }
        let jobs = prompt.media.iter().flat_map(|span| &span.jobs);
        let mut jobs = jobs.chain(prompt.source.iter().map(|source| &source.job));
        let encoders = 1..self.programs;
        require!(jobs.all(|job| encoders.contains(&job.program.index())), "a job names no encoder");
        Ok(())
    }
}
