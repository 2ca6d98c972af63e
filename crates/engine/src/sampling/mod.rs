//! Chooses one request's tokens: on the device when a [`Pick`] can say how, else on the host.
//!
//! Both add the same Gumbel noise, keyed by the seed and the token's position, so neither the place nor
//! the batch changes the result.

mod filters;
mod history;
mod logprobs;
mod settings;
#[cfg(test)]
mod tests;

pub(crate) use history::common_suffix;
pub use settings::{InvalidSampling, Sampling};

use crate::guard::guarded;
use crate::{LogitsProcessor, Request};
use filters::Candidates;
use history::Penalties;
use kiln_program::TokenId;
use kiln_program::pick::{self, BANNED, Edit, MAX_EDITS, Pick, noise_key};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Any lower temperature is greedy.
const COLDEST: f32 = 1e-5;

/// The part of a request's sampling that needs only a position.
#[derive(Clone, Copy, Debug)]
pub struct GumbelMax {
    seed: u64,
    /// `None` is greedy.
    filters: Option<pick::Sampling>,
}

impl GumbelMax {
    fn new(settings: &Sampling, seed: u64) -> Self {
        let Sampling { temperature, top_p, min_p, .. } = *settings;
        let top_k = settings.top_k.try_into().unwrap_or(0);
        let filters = pick::Sampling { temperature, top_k, top_p, min_p, key: [0; 2] };
        Self { seed, filters: (temperature >= COLDEST).then_some(filters) }
    }

    /// How to choose the token with that index in the sequence.
    pub fn pick(&self, position: usize) -> Pick {
        let sampling = self.filters.map(|f| pick::Sampling { key: self.key(position), ..f });
        Pick { sampling, ..Pick::default() }
    }

    fn key(&self, position: usize) -> [u32; 2] {
        noise_key(self.seed, position as u64)
    }
}

pub(crate) struct Sampler {
    settings: Sampling,
    gumbel_max: GumbelMax,
    uses_filters: bool,
    vocabulary: usize,
    prompt_length: usize,
    min_tokens: usize,
    end_tokens: Vec<TokenId>,
    penalties: Penalties,
    mirostat_limit: f32,
    is_constrained: bool,
    /// For the next token.
    mask: Option<Arc<[u32]>>,
    processor: Option<Box<dyn LogitsProcessor>>,
    /// Worked out for the next token while the device ran, and left for the host to apply.
    prepared: Option<Adjustments>,
}

/// What happens to a row of logits before the temperature, beside the penalties.
struct Adjustments {
    /// Added before the penalties.
    offsets: BTreeMap<TokenId, f32>,
    banned: BTreeSet<TokenId>,
    allowed: Option<Arc<[u32]>>,
}

impl Sampler {
    /// Takes the request's settings, end tokens and processor.
    pub fn new(request: &mut Request, vocabulary: usize) -> Self {
        let mut settings = std::mem::take(&mut request.sampling);
        settings.dry_sequence_breaker_ids.sort_unstable();
        let gumbel_max = GumbelMax::new(&settings, request.seed);
        Self {
            gumbel_max,
            uses_filters: gumbel_max.filters.is_some() && filters::are_needed(&settings),
            vocabulary,
            prompt_length: request.prompt.tokens.len(),
            min_tokens: request.min_tokens,
            end_tokens: std::mem::take(&mut request.end_tokens),
            penalties: Penalties::default(),
            mirostat_limit: 2.0 * settings.mirostat_tau,
            is_constrained: request.constraint.is_some(),
            mask: None,
            processor: request.processor.take(),
            prepared: None,
            settings,
        }
    }

    pub fn gumbel_max(&self) -> GumbelMax {
        self.gumbel_max
    }

    pub fn is_end(&self, token: TokenId) -> bool {
        self.end_tokens.contains(&token)
    }

    /// How the device can choose the token that comes after `history` and so many `drafted` ones.
    /// With `None`, [`Sampler::choose`] must.
    pub fn pick(&mut self, history: &[TokenId], drafted: usize) -> Option<Pick> {
        if drafted > 0 && self.reads_history() {
            return None;
        }
        let position = history.len() + drafted;
        let adjustments = self.adjustments(history, position);
        let on_device = !self.uses_filters && self.processor.is_none();
        let Some(edits) = on_device.then(|| self.edits(&adjustments)).flatten() else {
            if drafted == 0 {
                self.prepared = Some(adjustments);
            }
            return None;
        };
        Some(Pick { edits, allowed: adjustments.allowed, ..self.gumbel_max.pick(position) })
    }

    /// Chooses the token after `history` on the host.
    pub fn choose(&mut self, history: &[TokenId], logits: &[f32]) -> Result<TokenId, String> {
        let (mut logits, position) = (self.adjusted(history, logits)?, history.len());
        if !self.uses_filters {
            return Ok(self.gumbel_max.pick(position).choose(&mut logits));
        }
        let (settings, key) = (&self.settings, self.gumbel_max.key(position));
        let mut candidates = Candidates::filtered(&logits, settings, key);
        if settings.mirostat_mode != 0 {
            candidates.limit_surprise(self.mirostat_limit);
        }
        let (token, probability) = candidates.gumbel_max(key);
        let surprise = -probability.log2() as f32;
        self.mirostat_limit -= settings.mirostat_eta * (surprise - settings.mirostat_tau);
        Ok(token)
    }

    /// Takes the constraint's mask for the next token, and pads it to the vocabulary.
    pub fn set_mask(&mut self, mask: Option<Arc<[u32]>>) -> Result<(), String> {
        self.mask = None;
        let Some(mask) = mask else { return Ok(()) };
        let first = (0..).step_by(32).zip(mask.iter()).find(|&(_, &word)| word != 0);
        if first.is_none_or(|(base, word)| base + word.trailing_zeros() as usize >= self.vocabulary)
        {
            return Err("the constraint allows no token".into());
        }
        let words = self.vocabulary.div_ceil(32);
        let padded = || mask.iter().copied().chain(std::iter::repeat(0)).take(words).collect();
        self.mask = Some(if mask.len() == words { mask.clone() } else { padded() });
        Ok(())
    }

    fn reads_history(&self) -> bool {
        Penalties::apply_to(&self.settings)
            || self.settings.dry_multiplier > 0.0
            || self.settings.no_repeat_ngram_size > 0
            || self.is_constrained
    }

    /// The logits as they reach the temperature.
    fn adjusted(&mut self, history: &[TokenId], logits: &[f32]) -> Result<Vec<f32>, String> {
        let Adjustments { offsets, banned, allowed } = match self.prepared.take() {
            Some(prepared) => prepared,
            None => self.adjustments(history, history.len()),
        };
        let mut logits = logits.to_vec();
        offsets.iter().for_each(|(token, offset)| logits[token.index()] += offset);
        let edits = self.penalties.edits().to_vec();
        Pick { edits, allowed, ..Pick::default() }.adjust(&mut logits);
        banned.iter().for_each(|token| logits[token.index()] = BANNED);
        if let Some(processor) = &mut self.processor {
            guarded(|| processor.process(&history[self.prompt_length..], &mut logits))?;
        }
        Ok(logits)
    }

    fn adjustments(&mut self, history: &[TokenId], position: usize) -> Adjustments {
        let allowed = self.mask.clone();
        let settings = &self.settings;
        if Penalties::apply_to(settings) {
            self.penalties.update(settings, history, self.prompt_length);
        }
        let mut offsets = BTreeMap::new();
        for &(token, bias) in &settings.logit_bias {
            *offsets.entry(TokenId(token)).or_default() += bias;
        }
        if settings.dry_multiplier > 0.0 {
            for (token, penalty) in history::dry_penalties(settings, history) {
                *offsets.entry(token).or_default() -= penalty;
            }
        }
        let mut banned = BTreeSet::new();
        if position - self.prompt_length < self.min_tokens {
            banned.extend(&self.end_tokens);
        }
        if settings.no_repeat_ngram_size > 0 {
            banned.extend(history::repeating_tokens(settings.no_repeat_ngram_size, history));
        }
        // Bans give way rather than leave nothing to choose.
        let allows =
            |t: usize| allowed.as_ref().is_none_or(|mask| mask[t / 32] >> (t % 32) & 1 == 1);
        let is_open = |t: usize| allows(t) && !banned.contains(&TokenId(t as u32));
        if !banned.is_empty() && !(0..self.vocabulary).any(is_open) {
            banned.clear();
        }
        Adjustments { offsets, banned, allowed }
    }

    /// The adjustments and penalties as one edit for each token, if a pick can hold them.
    fn edits(&self, adjustments: &Adjustments) -> Option<Vec<Edit>> {
        let Adjustments { offsets, banned, .. } = adjustments;
        let mut edits = self.penalties.edits().to_vec();
        let offsets = offsets.iter().filter(|(token, _)| !banned.contains(token));
        for (&token, &offset) in offsets.chain(banned.iter().map(|token| (token, &BANNED))) {
            match self.penalties.edit_of(token).map(|index| &mut edits[index]) {
                None => edits.push(Edit { token, penalty: 1.0, offset }),
                Some(edit) if edit.penalty == 1.0 || offset == BANNED => edit.offset += offset,
                // An edit adds its offset after the penalty, and this one comes before.
                Some(_) => return None,
            }
        }
        (edits.len() <= MAX_EDITS).then_some(edits)
    }
}
