//! Drafts with a small model, which has a backend and a cache of its own.
//!
//! Only tokens of the reply are committed there. Drafted ones are tentative rows, so a rejected
//! draft needs no undoing, in pages or in recurrent state.

use super::calibration::{Calibration, Guess};
use super::prices::pass_cost;
use super::{BreakEven, Draft, Drafter, Pending};
use crate::cache::{BlockTable, Cache, Layout, Restored, Stored};
use crate::disk::{DiskTier, Outcome};
use crate::{DiskModel, Prompt, RequestId, StartError};
use kiln_program::pick::Pick;
use kiln_program::{
    Backend, Capacity, Limits, MAX_TENTATIVE, Network, PAGE_TOKENS, ProgramId, Result, Sequence,
    Step, Token, TokenId,
};
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

/// What small models of the same family reach. Each request's record corrects it.
const CONFIDENCE: f32 = 0.8;

pub struct ModelDrafter {
    backend: Box<dyn Backend>,
    limits: Limits,
    vocabulary: usize,
    recurrent: bool,
    pass_cost: f32,
    cache: Cache,
    disk: Option<DiskTier>,
    followed: BTreeMap<RequestId, Followed>,
    calibration: Calibration,
}

/// The draft model's copy of one request.
struct Followed {
    content: Prompt,
    prompt_length: usize,
    blocks: BlockTable,
    /// It drafts nothing until the disk has answered, and given what it has.
    awaits_disk: bool,
    /// At what follows its content.
    guesses: Vec<Guess>,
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
        mut backend: Box<dyn Backend>,
        network: &Network,
        limits: Limits,
        capacity: &Capacity,
        target: &Network,
        disk: Option<DiskModel>,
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
        let (recurrent, cache) = (layout.recurrent, Cache::new(layout, capacity, true));
        let disk = disk.map(|disk| DiskTier::open(disk, &mut *backend, network, &limits, &cache));
        Ok(Self {
            disk: disk.transpose()?.flatten(),
            backend,
            limits,
            vocabulary,
            recurrent,
            pass_cost: pass_cost(network.program(ProgramId::DECODER), target),
            cache,
            followed: BTreeMap::new(),
            calibration: Calibration::default(),
        })
    }

    /// Brings the copy of a request up to date, or starts one if the cache has room for it.
    fn follow(&mut self, draft: &Draft) {
        let readable = |&token: &TokenId| TokenId(token.0.min(self.vocabulary as u32 - 1));
        if let Some(Followed { content, guesses, .. }) = self.followed.get_mut(&draft.request) {
            let came = &draft.history[content.tokens.len()..];
            self.calibration.learn(&std::mem::take(guesses), came);
            content.tokens.extend(came.iter().map(readable));
            return;
        }
        let Draft { request, prompt_length, .. } = *draft;
        let mut snapshot_points = draft.content.snapshot_points.clone();
        snapshot_points.extend(draft.content.point_for_a_repeat(prompt_length));
        let tokens = draft.history.iter().map(readable).collect();
        let content =
            Prompt { tokens, snapshot_points, salt: draft.content.salt, ..Prompt::default() };
        let most = content.tokens.len() - 1;
        let mut disk = self.disk.iter_mut();
        let awaits_disk =
            disk.any(|it| it.restorer.look_up(vec![request], &self.cache, &content, most));
        let blocks = self.cache.attach(&content, most);
        let followed =
            Followed { content, prompt_length, blocks, awaits_disk, guesses: Vec::new() };
        self.followed.insert(request, followed);
        let block_tables =
            self.followed.values().map(|f| (&f.blocks, f.content.tokens.len() + PAGE_TOKENS));
        if self.followed.len() > 1 && !self.cache.has_room(block_tables, self.limits.step_rows) {
            self.forget(draft.request);
        }
    }

    /// Trades the request's block table for one that the stored prefix can land in.
    fn begin_restore(&mut self, request: RequestId, stored: Option<Stored>) {
        let (Some(disk), Some(followed)) = (&mut self.disk, self.followed.get_mut(&request)) else {
            return;
        };
        // It may have been forgotten and followed anew since it asked.
        if !followed.awaits_disk {
            return;
        }
        let begun = stored.and_then(|stored| self.cache.begin_restore(&followed.content, stored));
        let Some((blocks, landing)) = begun else { return followed.awaits_disk = false };
        self.cache.release(std::mem::replace(&mut followed.blocks, blocks), &followed.content);
        disk.restorer.restore(request, landing);
    }

    fn finish_restore(&mut self, request: RequestId, restored: Restored) {
        if let Some(Followed { content, blocks, awaits_disk, .. }) = self.followed.get_mut(&request)
        {
            self.cache.finish_restore(blocks, content, restored);
            let resumed = self.cache.attach(content, content.tokens.len() - 1);
            self.cache.release(std::mem::replace(blocks, resumed), content);
            *awaits_disk = false;
        }
    }

    /// Adds the rows that yield a draft's next token, as far as the step has room. When the cache
    /// has none, the request gives up its share. `latest` is a drafted token that is yet to come.
    fn add_rows(&mut self, round: &mut Round, index: usize, draft: &Draft, latest: Option<Token>) {
        let followed = self.followed.get_mut(&draft.request);
        let Some(Followed { content, blocks, awaits_disk: false, .. }) = followed else { return };
        let (step, start) = (&mut round.step, blocks.computed());
        let drafted = draft.tokens.len() + usize::from(latest.is_some());
        let room = self.limits.step_rows - step.tokens.len();
        let goal = content.tokens.len();
        let known =
            &content.tokens[start..self.cache.chunk_end(blocks, goal.min(start + room), goal)];
        let rows = known.len() + drafted;
        let seats = self.limits.sequences.min(self.limits.output_rows);
        if !(1..=room).contains(&rows) || step.sequences.len() == seats {
            return;
        }
        let mut sequence = Sequence::default();
        if !self.cache.reserve(blocks, rows, drafted, &mut sequence) {
            return self.forget(draft.request);
        }
        // Pages still hold the earlier drafted rows, but a state has to run through them again.
        let skipped = if self.recurrent { 0 } else { drafted.saturating_sub(1) };
        let first_row = step.tokens.len();
        let readable = |token: &TokenId| TokenId(token.0.min(self.vocabulary as u32 - 1));
        let tokens = known.iter().chain(&draft.tokens[skipped..]).map(readable);
        step.tokens.extend(tokens.map(Token::Known).chain(latest));
        step.positions.extend((start + skipped..start + rows).map(|token| [token as u32; 3]));
        let rows = first_row..step.tokens.len();
        step.sequences.push(Sequence { rows, context: start + skipped, ..sequence });
        if blocks.computed() == content.tokens.len() {
            step.outputs.push(step.tokens.len() as u32 - 1);
            let pick = draft.gumbel_max.pick(content.tokens.len() + drafted);
            round.picks.push(Pick { return_logits: draft.break_even.is_some(), ..pick });
            round.drafts.push(index);
        }
    }

    /// Takes in the picks that extend those drafts, as far as they are likely enough to pay.
    fn judge(&mut self, extended: &[usize], drafts: &mut [Draft]) -> Result<()> {
        let picked = self.backend.wait()?;
        let rows = picked.tokens.iter().zip(picked.logits.chunks(self.vocabulary));
        for (&index, (&token, logits)) in extended.iter().zip(rows) {
            let Draft { request, tokens, wanted, break_even, .. } = &mut drafts[index];
            let followed = self.followed.get_mut(request).zip(*break_even);
            let Some((Followed { guesses, .. }, BreakEven { rows, pass })) = followed else {
                continue;
            };
            guesses.push(Guess::new(token, logits));
            let chance: f32 = guesses.iter().map(|&it| self.calibration.chance(it)).product();
            let is_kept = chance > rows[tokens.len()];
            tokens.extend(is_kept.then_some(token));
            // Only a likely token will be kept, so the next pass pays if such a one would.
            if !is_kept || rows.get(tokens.len()).is_none_or(|row| chance < row + pass) {
                *wanted = tokens.len();
            }
        }
        Ok(())
    }
}

impl Drafter for ModelDrafter {
    fn confidence(&mut self, _: RequestId, history: &[TokenId]) -> f32 {
        if history.len() + MAX_TENTATIVE <= self.limits.context { CONFIDENCE } else { 0.0 }
    }

    fn pass_cost(&self) -> f32 {
        self.pass_cost
    }

    /// Looking at each token would stall a device that runs ahead.
    fn stops_itself(&self) -> bool {
        !self.backend.runs_ahead()
    }

    /// A long prompt is read one chunk a call, and has no draft until then.
    fn draft(&mut self, _: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()> {
        drafts.iter().for_each(|draft| self.follow(draft));
        let mut pending = Pending::default();
        for depth in 0..MAX_TENTATIVE {
            let mut round = Round::default();
            for (index, draft) in drafts.iter().enumerate() {
                let latest = pending.token_of(index);
                if draft.tokens.len() + usize::from(latest.is_some()) == depth
                    && depth < draft.wanted
                {
                    self.add_rows(&mut round, index, draft, latest);
                }
            }
            if round.step.sequences.is_empty() {
                break;
            }
            self.backend.forward(ProgramId::DECODER, &round.step)?;
            self.backend.pick(&round.picks)?;
            if drafts.iter().all(|draft| draft.break_even.is_some()) {
                self.judge(&round.drafts, drafts)?;
            } else {
                pending.advance(Some(round.drafts), &mut *self.backend, drafts)?;
            }
            for Followed { content, blocks, .. } in self.followed.values_mut() {
                self.cache.publish(blocks, content);
            }
        }
        pending.advance(None, &mut *self.backend, drafts)?;
        // Its threads must not spin while the model's run.
        self.backend.rest();
        Ok(())
    }

    fn forget(&mut self, request: RequestId) {
        let Some(Followed { content, prompt_length, blocks, .. }) = self.followed.remove(&request)
        else {
            return;
        };
        self.cache.release(blocks, &content);
        if let Some(disk) = &mut self.disk {
            disk.restorer.retain(|other| other != request);
            disk.saver.note(&self.cache, &content, prompt_length);
        }
    }

    fn tend(&mut self, is_busy: bool) -> Result<()> {
        /// For restores, out of each of the model's steps.
        const SHARE: Duration = Duration::from_millis(2);
        let (Some(disk), Some(transfers)) = (&mut self.disk, self.backend.transfers()) else {
            return Ok(());
        };
        disk.saver.advance(&self.cache, transfers, is_busy)?;
        for outcome in disk.restorer.advance(transfers, SHARE)? {
            match outcome {
                Outcome::Found(request, stored) => self.begin_restore(request, stored),
                Outcome::Restored(request, restored) => self.finish_restore(request, restored),
            }
        }
        Ok(())
    }

    fn next_turn(&self) -> Option<Instant> {
        self.disk.as_ref()?.next_turn()
    }

    fn flush(&mut self) -> Result<()> {
        self.disk.as_mut().map_or(Ok(()), |disk| disk.flush(&self.cache, &mut *self.backend))
    }
}
