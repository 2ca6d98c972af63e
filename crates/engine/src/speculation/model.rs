//! Drafts with a small model, which has a backend and a cache of its own.
//!
//! Only tokens of the reply are committed there. Drafted ones are tentative rows, so a rejected
//! draft needs no undoing, in pages or in recurrent state.

use super::{Draft, Drafter};
use crate::cache::{Cache, Layout, Lease};
use crate::{Prompt, RequestId, StartError};
use kiln_program::pick::Pick;
use kiln_program::{
    Backend, Capacity, Limits, MAX_TENTATIVE, Network, PAGE_TOKENS, ProgramId, Result, Sequence,
    Step, Token, TokenId,
};
use std::collections::BTreeMap;

/// What small models of the same family reach. Each request's record corrects it.
const CONFIDENCE: f32 = 0.8;

/// A model that was asked for is tried even if its size says that it cannot pay.
const HIGHEST_COST: f32 = 0.2;

pub struct ModelDrafter {
    backend: Box<dyn Backend>,
    limits: Limits,
    vocabulary: usize,
    recurrent: bool,
    token_cost: f32,
    cache: Cache,
    followed: BTreeMap<RequestId, Followed>,
}

/// The draft model's copy of one request.
struct Followed {
    content: Prompt,
    lease: Lease,
}

/// A step of the draft model, and for each of its picks the index of the draft that it extends.
#[derive(Default)]
struct Round {
    step: Step,
    picks: Vec<Pick>,
    drafts: Vec<usize>,
}

impl ModelDrafter {
    /// Takes over a backend that was loaded with this network, these limits and this capacity.
    /// The caller compares the tokenizers; the networks may differ by the padding of their tables.
    pub fn new(
        backend: Box<dyn Backend>,
        network: &Network,
        limits: Limits,
        capacity: &Capacity,
        target: &Network,
    ) -> Result<Self, StartError> {
        let (vocabulary, target_vocabulary) = (network.vocabulary(), target.vocabulary());
        if vocabulary.abs_diff(target_vocabulary) > target_vocabulary / 100 {
            return Err(StartError::DraftVocabulary {
                draft: vocabulary,
                target: target_vocabulary,
            });
        }
        StartError::check(network, &limits, capacity, true)?;
        let layout = Layout::new(network, &limits);
        if layout.sources(capacity).is_some() {
            return Err(StartError::DraftSource);
        }
        let bytes = |of: &Network| of.matrices().iter().map(|m| m.bytes()).sum::<u64>() as f32;
        Ok(Self {
            backend,
            limits,
            vocabulary,
            recurrent: layout.recurrent,
            token_cost: (bytes(network) / bytes(target)).min(HIGHEST_COST),
            cache: Cache::new(layout, capacity, true),
            followed: BTreeMap::new(),
        })
    }

    /// Brings the copy of a request up to date, or starts one if the cache has room for it.
    fn follow(&mut self, draft: &Draft) {
        let readable = |&token: &TokenId| TokenId(token.0.min(self.vocabulary as u32 - 1));
        if let Some(Followed { content, .. }) = self.followed.get_mut(&draft.request) {
            content.tokens.extend(draft.history[content.tokens.len()..].iter().map(readable));
            return;
        }
        let content = Prompt::from(draft.history.iter().map(readable).collect::<Vec<_>>());
        let lease = self.cache.attach(&content, content.tokens.len() - 1);
        self.followed.insert(draft.request, Followed { content, lease });
        let leases =
            self.followed.values().map(|f| (&f.lease, f.content.tokens.len() + PAGE_TOKENS));
        if self.followed.len() > 1 && !self.cache.has_room(leases, self.limits.step_rows) {
            self.forget(draft.request);
        }
    }

    /// Adds the rows that yield a draft's next token, as far as the step has room. When the cache
    /// has none, the request gives up its share.
    fn add_rows(&mut self, round: &mut Round, index: usize, draft: &Draft) {
        let Some(Followed { content, lease }) = self.followed.get_mut(&draft.request) else {
            return;
        };
        let (step, start, drafted) = (&mut round.step, lease.computed(), draft.tokens.len());
        let room = self.limits.step_rows - step.tokens.len();
        let known = &content.tokens[start..content.tokens.len().min(start + room)];
        let rows = known.len() + drafted;
        let seats = self.limits.sequences.min(self.limits.output_rows);
        if !(1..=room).contains(&rows) || step.sequences.len() == seats {
            return;
        }
        let mut sequence = Sequence::default();
        if !self.cache.reserve(lease, rows, drafted, &mut sequence) {
            return self.forget(draft.request);
        }
        // Pages still hold the earlier drafted rows, but a state has to run through them again.
        let skipped = if self.recurrent { 0 } else { drafted.saturating_sub(1) };
        let first_row = step.tokens.len();
        step.tokens.extend(known.iter().chain(&draft.tokens[skipped..]).map(|&t| Token::Known(t)));
        step.positions.extend((start + skipped..start + rows).map(|token| [token as u32; 3]));
        let rows = first_row..step.tokens.len();
        step.sequences.push(Sequence { rows, context: start + skipped, ..sequence });
        if lease.computed() == content.tokens.len() {
            step.outputs.push(step.tokens.len() as u32 - 1);
            round.picks.push(draft.race.pick(content.tokens.len() + drafted));
            round.drafts.push(index);
        }
    }
}

impl Drafter for ModelDrafter {
    fn confidence(&mut self, _: RequestId, history: &[TokenId]) -> f32 {
        if history.len() + MAX_TENTATIVE <= self.limits.context { CONFIDENCE } else { 0.0 }
    }

    fn token_cost(&self) -> f32 {
        self.token_cost
    }

    /// A long prompt is read one chunk a call, and has no draft until then.
    fn draft(&mut self, _: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()> {
        drafts.iter().for_each(|draft| self.follow(draft));
        for depth in 0..MAX_TENTATIVE {
            let mut round = Round::default();
            for (index, draft) in drafts.iter().enumerate() {
                if draft.tokens.len() == depth && depth < draft.wanted {
                    self.add_rows(&mut round, index, draft);
                }
            }
            if round.step.sequences.is_empty() {
                break;
            }
            self.backend.forward(ProgramId::DECODER, &round.step)?;
            self.backend.pick(&round.picks)?;
            for (&index, &token) in round.drafts.iter().zip(self.backend.wait()?.tokens) {
                drafts[index].tokens.push(token);
            }
            for Followed { content, lease } in self.followed.values_mut() {
                self.cache.publish(lease, content);
            }
        }
        // Its threads must not spin while the model's run.
        self.backend.rest();
        Ok(())
    }

    fn forget(&mut self, request: RequestId) {
        if let Some(Followed { content, lease }) = self.followed.remove(&request) {
            self.cache.release(lease, &content);
        }
    }
}
