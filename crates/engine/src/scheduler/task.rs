//! One request, as the scheduler sees it.

use crate::cache::{BlockTable, Cache, Encoded, Stored};
use crate::{Prompt, RequestId};
use kiln_program::{NO_ROW, PAGE_TOKENS, Step, Token, TokenId};
use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;

/// What the caller wants to know of each row of the prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Observe {
    Nothing,
    KeptValues,
    Logits,
}

pub(crate) struct Task {
    pub id: RequestId,
    /// The first of the requests that came with it, which share their seats.
    pub(super) group: RequestId,
    /// Its place in the queue.
    pub(super) turn: u64,
    /// It computes nothing for now, and keeps its seat if it has one.
    pub(super) is_held: bool,
    /// It gives up its seat, and takes none.
    pub(super) is_paused: bool,
    /// More of its prompt than the cache had, which can be restored.
    pub(super) stored: Option<Stored>,
    /// The prompt, whose tokens grow with the reply.
    pub(super) content: Prompt,
    prompt_length: usize,
    /// The length at which the reply ends.
    full_length: usize,
    observe: Observe,
    /// The rows of the prompt that need not run again for the caller's sake.
    pub(super) observed: usize,
    /// Tokens that submitted steps will pick, and the index of the newest among its step's picks.
    pub(super) awaited: usize,
    pub(super) pick: u32,
}

impl Task {
    pub fn new(
        id: RequestId,
        group: RequestId,
        content: Prompt,
        max_tokens: usize,
        observe: Observe,
    ) -> Self {
        let prompt_length = content.tokens.len();
        Self {
            id,
            group,
            turn: 0,
            is_held: false,
            is_paused: false,
            stored: None,
            content,
            prompt_length,
            full_length: prompt_length + max_tokens,
            observe,
            observed: if observe == Observe::Nothing { prompt_length } else { 0 },
            awaited: 0,
            pick: 0,
        }
    }

    /// The prompt, and the reply so far.
    pub fn tokens(&self) -> &[TokenId] {
        &self.content.tokens
    }

    pub fn content(&self) -> &Prompt {
        &self.content
    }

    pub fn prompt_length(&self) -> usize {
        self.prompt_length
    }

    /// How many more tokens the reply may have.
    pub fn tokens_left(&self) -> usize {
        self.full_length - self.tokens().len()
    }

    /// How many tokens can be computed now. The last one of a reply never is.
    pub(super) fn goal(&self) -> usize {
        (self.tokens().len() + self.awaited).min(self.full_length - 1).max(self.prompt_length)
    }

    /// Whether a span that ends there picks the next token.
    pub(super) fn generates_at(&self, end: usize) -> bool {
        end == self.tokens().len() + self.awaited && end < self.full_length
    }

    /// The most tokens that may come from the prefix cache.
    pub fn most_cached(&self) -> usize {
        if self.observed < self.prompt_length { self.observed } else { self.tokens().len() - 1 }
    }

    pub(super) fn stored_tokens(&self) -> usize {
        self.stored.as_ref().map_or(0, |stored| stored.0.len() * PAGE_TOKENS)
    }

    /// The tokens of a span that the caller has yet to hear of.
    pub(super) fn unobserved(&self, span: &Range<usize>) -> Range<usize> {
        let start = self.observed.clamp(span.start, span.end);
        start..self.prompt_length.clamp(start, span.end)
    }

    /// Those of them whose logits score the next token of the prompt.
    pub(super) fn unscored(&self, span: &Range<usize>) -> Range<usize> {
        let Range { start, end } = self.unobserved(span);
        let end = if self.observe == Observe::Logits { end } else { start };
        start..(self.prompt_length - 1).clamp(start, end)
    }

    pub(super) fn position(&self, token: usize) -> [u32; 3] {
        let Some(positions) = &self.content.positions else { return [token as u32; 3] };
        let generated = || [positions.next + (token - self.prompt_length) as u32; 3];
        positions.prompt.get(token).copied().unwrap_or_else(generated)
    }
}

/// A task that has been admitted.
pub(super) struct Running {
    pub task: Task,
    pub blocks: BlockTable,
    pub source: Option<Arc<Encoded>>,
    /// The next media spans, by index, whose rows are in the media store.
    pub media: VecDeque<(usize, Arc<Encoded>)>,
    /// Guesses at the tokens after the last known one, for the next step to check.
    pub draft: Vec<Token>,
    /// Its rows in the step being planned, beside the draft.
    pub rows: usize,
    /// The output row of its last computed token, if the latest step had that.
    pub last_output: Option<u32>,
    /// Its block table is being filled from a lower tier.
    pub is_restoring: bool,
}

impl Running {
    pub fn new(task: Task, blocks: BlockTable, source: Option<Arc<Encoded>>) -> Self {
        Self {
            task,
            blocks,
            source,
            media: VecDeque::new(),
            draft: Vec::new(),
            rows: 0,
            last_output: None,
            is_restoring: false,
        }
    }

    /// The tokens that it could compute now.
    pub fn gap(&self) -> usize {
        if self.task.is_held || self.is_restoring {
            0
        } else {
            self.task.goal().saturating_sub(self.blocks.computed())
        }
    }

    pub fn is_decoding(&self) -> bool {
        self.gap() == 1 && self.blocks.computed() >= self.task.prompt_length
    }

    pub fn is_prefilling(&self) -> bool {
        self.gap() > 0 && !self.is_decoding()
    }

    /// The first media span that lies ahead and is not in the store.
    pub fn next_span(&self) -> usize {
        let first = self.task.content.spans_in(self.blocks.computed()..usize::MAX).start;
        self.media.back().map_or(first, |(index, _)| index + 1)
    }

    pub fn release(self, cache: &mut Cache) -> Task {
        cache.release(self.blocks, &self.task.content);
        self.task
    }

    /// Appends those tokens, and then the draft, to the step's rows.
    pub fn write_rows(&self, tokens: Range<usize>, step: &mut Step) {
        let Self { task, draft, .. } = self;
        let first_row = step.tokens.len();
        let token = |index| task.tokens().get(index).copied();
        let own =
            tokens.clone().map(|index| token(index).map_or(Token::Picked(task.pick), Token::Known));
        step.tokens.extend(own.chain(draft.iter().copied()));
        step.positions.extend((tokens.start..tokens.end + draft.len()).map(|t| task.position(t)));
        for (index, encoded) in &self.media {
            let span = &task.content.media[*index].tokens;
            for token in span.start.max(tokens.start)..span.end.min(tokens.end) {
                step.media_rows.resize(first_row + token - tokens.start, NO_ROW);
                step.media_rows.push(encoded.places[token - span.start]);
            }
        }
    }
}
