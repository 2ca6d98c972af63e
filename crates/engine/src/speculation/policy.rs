//! Decides how long each request's draft should be, from its record and the load.

use super::prices::Prices;
use super::{Draft, Drafter};
use crate::scheduler::{Scheduler, Task};
use crate::{GumbelMax, RequestId};
use kiln_program::{Backend, MAX_TENTATIVE, Network, Result};
use std::collections::BTreeMap;

/// How a request's drafts have done, against what the drafter promised.
#[derive(Clone, Copy, Debug, Default)]
struct Record {
    accepted: f32,
    promised: f32,
    /// The drafter's confidence in the latest draft, and the history's length when last checked.
    confidence: f32,
    length: usize,
}

impl Record {
    /// What is left of the record after each token. It fades so that drafting is tried again.
    const FADE: f32 = 0.98;
    /// How many tokens' worth of evidence the drafter's word counts for.
    const PRIOR: f32 = 2.0;
    const SUREST: f32 = 0.97;

    fn chance(&mut self, confidence: f32, length: usize) -> f32 {
        let fade = Self::FADE.powi((length - self.length) as i32);
        (self.accepted, self.promised) = (self.accepted * fade, self.promised * fade);
        (self.confidence, self.length) = (confidence, length);
        let trust = (self.accepted + Self::PRIOR) / (self.promised + Self::PRIOR);
        (confidence * trust).min(Self::SUREST)
    }
}

pub(crate) struct Speculation {
    drafter: Box<dyn Drafter>,
    prices: Prices,
    vocabulary: usize,
    records: BTreeMap<RequestId, Record>,
}

impl Speculation {
    pub fn new(drafter: Box<dyn Drafter>, network: &Network, runs_ahead: bool) -> Self {
        let (prices, vocabulary) = (Prices::new(network, runs_ahead), network.vocabulary());
        Self { drafter, prices, vocabulary, records: BTreeMap::new() }
    }

    /// Whether some task would draft, judging by the tokens known so far. Until then, steps can
    /// go on overlapping.
    pub fn is_promising(&mut self, scheduler: &Scheduler) -> bool {
        scheduler.decoding().any(|task| self.length(task, scheduler.running()) > 0)
    }

    /// Drafts for the next step. No step may be unsettled.
    pub fn propose(
        &mut self,
        scheduler: &mut Scheduler,
        target: &mut dyn Backend,
        gumbel_max_of: impl Fn(RequestId) -> GumbelMax,
    ) -> Result<()> {
        let mut drafts = Vec::new();
        for task in scheduler.decoding() {
            let (request, wanted) = (task.id, self.length(task, scheduler.running()));
            if wanted > 0 {
                let (history, gumbel_max) = (task.tokens(), gumbel_max_of(request));
                drafts.push(Draft {
                    request,
                    history,
                    content: task.content(),
                    prompt_length: task.prompt_length(),
                    gumbel_max,
                    wanted,
                    tokens: Vec::new(),
                });
            }
        }
        if drafts.is_empty() {
            return Ok(());
        }
        self.drafter.draft(target, &mut drafts)?;
        let checked = |Draft { request, wanted, mut tokens, .. }| {
            let known = tokens.iter().take_while(|token| token.index() < self.vocabulary).count();
            tokens.truncate(known.min(wanted));
            (request, tokens)
        };
        for (request, tokens) in drafts.into_iter().map(checked).collect::<Vec<_>>() {
            scheduler.propose(request, tokens);
        }
        Ok(())
    }

    pub fn record(&mut self, request: RequestId, drafted: usize, accepted: usize) {
        if let Some(record) = self.records.get_mut(&request) {
            // The tokens after the first miss were never put to the test.
            record.promised += record.confidence * drafted.min(accepted + 1) as f32;
            record.accepted += accepted as f32;
        }
    }

    pub fn drafter(&mut self) -> &mut dyn Drafter {
        &mut *self.drafter
    }

    pub fn forget(&mut self, request: RequestId) {
        self.records.remove(&request);
        self.drafter.forget(request);
    }

    /// A drafted token is worth its row if it adds tokens faster than the step makes them anyway.
    fn length(&mut self, task: &Task, load: usize) -> usize {
        let confidence = self.drafter.confidence(task.id, task.tokens());
        let most = MAX_TENTATIVE.min(task.tokens_left().saturating_sub(1));
        if let Some(length) = self.drafter.fixed_length() {
            return length.min(most);
        }
        let record = self.records.entry(task.id).or_default();
        let chance = record.chance(confidence, task.tokens().len());

        let (Prices { row, stall }, load) = (self.prices, load as f32);
        let step_rate = load / (1.0 + row * (load - 1.0));
        let break_even = row * step_rate + self.drafter.token_cost();
        let gains = (1..=most).map(|depth| chance.powi(depth as i32) - break_even);
        let gains = gains.take_while(|&gain| gain > 0.0);
        if gains.clone().sum::<f32>() > stall * step_rate { gains.count() } else { 0 }
    }
}
