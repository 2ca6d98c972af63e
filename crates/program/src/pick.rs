//! Choosing a token from a row of logits: what every backend does on its device.
//!
//! Sampling is a race. Each token draws an exponential time from a hash of the key and its id, and
//! the highest `probability / time` among the tokens that pass the filters wins. That is an exact
//! sample, needs no sort or prefix sum, and gives the same token on every backend.

use crate::error::require;
use crate::{Result, TokenId};
use std::sync::Arc;

/// The most edits in one pick. The engine samples on the host beyond that.
pub const MAX_EDITS: usize = 4096;

/// Stands for minus infinity, which Metal's fast math does not keep.
pub const BANNED: f32 = -1e30;

/// Further behind the best than this, a token cannot win the race or move a sum.
pub const HOPELESS_NATS: f32 = 26.0;

/// Picked from a row that has an infinity or a NaN, masked or not. A step that is fed it computes
/// nothing of use.
pub const NOT_FINITE: TokenId = TokenId(u32::MAX);

/// What to do with one output row. The default is greedy.
#[derive(Clone, Debug, Default)]
pub struct Pick {
    /// Applied first. No token occurs twice.
    pub edits: Vec<Edit>,
    /// Bit `t % 32` of word `t / 32` allows token `t`. Covers the vocabulary.
    pub allowed: Option<Arc<[u32]>>,
    /// `None` takes the highest logit, and the lowest id in a tie.
    pub sampling: Option<Sampling>,
    /// Whether the host gets the row, as it was before edits and the mask.
    pub return_logits: bool,
}

/// A positive logit is divided by `penalty` and a negative one multiplied; then `offset` is added.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Edit {
    pub token: TokenId,
    pub penalty: f32,
    pub offset: f32,
}

/// The filters apply in this order, each to what the one before left. Tied tokens stay together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Sampling {
    /// Above 0.
    pub temperature: f32,
    /// A token stays if fewer than this many are more likely. 0 keeps all.
    pub top_k: u32,
    /// A token stays if the more likely ones hold less than this share. The best always stays.
    pub top_p: f32,
    /// A token stays if it is at least this many times as likely as the best.
    pub min_p: f32,
    /// From [`noise_key`].
    pub key: [u32; 2],
}

/// The outcome of one [`crate::Backend::pick`].
#[derive(Clone, Copy, Debug)]
pub struct Picked<'a> {
    /// One for each pick: within the vocabulary, or [`NOT_FINITE`].
    pub tokens: &'a [TokenId],
    /// The rows of the picks that asked for theirs, one after another.
    pub logits: &'a [f32],
}

/// Passes only if the picks stay within a backend's buffers.
pub fn validate(picks: &[Pick], output_rows: usize, vocabulary: usize) -> Result<()> {
    require!(picks.len() == output_rows, InvalidStep, "each output row needs one pick");
    for pick in picks {
        let known = pick.edits.iter().all(|edit| edit.token.index() < vocabulary);
        require!(known && pick.edits.len() <= MAX_EDITS, InvalidStep, "an edit is out of range");
        let covered = pick.allowed.as_ref().is_none_or(|mask| mask.len() * 32 >= vocabulary);
        require!(covered, InvalidStep, "a mask is shorter than the vocabulary");
    }
    Ok(())
}

/// Keys the random stream by seed and position, so that it does not depend on the batch.
pub fn noise_key(seed: u64, position: u64) -> [u32; 2] {
    let key = crate::Random::new(crate::Random::new(seed).bits() ^ position).bits();
    [key as u32, (key >> 32) as u32]
}

/// A token's exponentially distributed time in the race.
pub fn race_time(key: [u32; 2], token: u32) -> f32 {
    -(-race_draw(key, token)).ln_1p()
}

/// Uniform in (0, 1), and finest near 0, where races are won. Never above the token's time.
#[inline]
pub fn race_draw(key: [u32; 2], token: u32) -> f32 {
    let bits = mix(mix(token ^ key[0]).wrapping_add(key[1]));
    ((bits as f32 + 0.5) / 4_294_967_296.0).min(0.999_999_94)
}

/// MurmurHash3's finaliser.
#[inline]
fn mix(mut bits: u32) -> u32 {
    bits = (bits ^ (bits >> 16)).wrapping_mul(0x85eb_ca6b);
    bits = (bits ^ (bits >> 13)).wrapping_mul(0xc2b2_ae35);
    bits ^ (bits >> 16)
}

impl Pick {
    /// Applies the edits and the mask.
    pub fn adjust(&self, logits: &mut [f32]) {
        for edit in &self.edits {
            let logit = &mut logits[edit.token.index()];
            let penalised =
                if *logit > 0.0 { *logit / edit.penalty } else { *logit * edit.penalty };
            *logit = (penalised + edit.offset).clamp(BANNED, -BANNED);
        }
        let words = self.allowed.iter().flat_map(|mask| mask.iter());
        for (word, run) in words.zip(logits.chunks_mut(32)) {
            for (bit, logit) in run.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { BANNED };
            }
        }
    }

    /// What a backend picks from a row of the model's own logits.
    pub fn choose_if_finite(&self, logits: &[f32]) -> TokenId {
        let finite = logits.iter().all(|logit| logit.is_finite());
        if finite { self.choose(&mut logits.to_vec()) } else { NOT_FINITE }
    }

    /// Chooses on the host, and leaves `logits` adjusted.
    pub fn choose(&self, logits: &mut [f32]) -> TokenId {
        self.adjust(logits);
        let best = most_likely(logits);
        self.sampling.map_or(best, |sampling| sampling.choose(logits, best))
    }
}

/// The first of the highest logits.
pub fn most_likely(logits: &[f32]) -> TokenId {
    // Two passes, because a plain maximum is vectorised and one that tracks its index is not.
    let highest = logits.iter().copied().fold(f32::MIN, f32::max);
    TokenId(logits.iter().position(|&logit| logit >= highest).unwrap_or(0) as u32)
}

impl Sampling {
    fn choose(&self, logits: &[f32], best: TokenId) -> TokenId {
        let highest = logits[best.index()];
        let floor = (highest - HOPELESS_NATS * self.temperature).max(0.5 * BANNED);
        let mut runners: Vec<(u32, f32)> =
            (0..).zip(logits.iter().copied()).filter(|&(_, logit)| logit >= floor).collect();
        if (1..runners.len()).contains(&(self.top_k as usize)) {
            let by_logit = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1);
            let cut = runners.select_nth_unstable_by(self.top_k as usize - 1, by_logit).1.1;
            runners.retain(|&(_, logit)| logit >= cut);
        }
        for (_, logit) in &mut runners {
            *logit = ((*logit - highest) / self.temperature).exp();
        }
        let mass = |runners: &[(u32, f32)]| runners.iter().map(|r| f64::from(r.1)).sum::<f64>();
        let nucleus = f64::from(self.top_p) * mass(&runners);
        runners.retain(|&(_, weight)| weight >= self.min_p);

        // A winner outside the nucleus rules out everything as unlikely, and the rest race again.
        while let Some((winner, weight)) = self.race(&runners) {
            runners.retain(|&(_, other)| other > weight);
            if self.top_p >= 1.0 || runners.is_empty() || mass(&runners) < nucleus {
                return TokenId(winner);
            }
        }
        best
    }

    fn race(&self, runners: &[(u32, f32)]) -> Option<(u32, f32)> {
        let (mut leader, mut lead) = (None, 0.0);
        for &(token, weight) in runners {
            // The draw bounds the time, which spares most tokens the logarithm.
            if weight > lead * race_draw(self.key, token) {
                let score = weight / race_time(self.key, token);
                if score > lead {
                    (leader, lead) = (Some((token, weight)), score);
                }
            }
        }
        leader
    }
}

/// Serves [`crate::Backend::pick`] and [`crate::Backend::wait`] for backends whose logits are in
/// host memory.
#[derive(Debug, Default)]
pub struct HostPicks {
    outcomes: [(Vec<TokenId>, Vec<f32>); 2],
    started: usize,
    waited: usize,
}

impl HostPicks {
    /// The most bytes that it holds.
    pub fn bytes(output_rows: usize, vocabulary: usize) -> u64 {
        (2 * output_rows * vocabulary * size_of::<f32>()) as u64
    }

    /// Makes room for the next outcome, and returns its tokens and logits for the caller to fill.
    pub fn start(&mut self) -> Result<&mut (Vec<TokenId>, Vec<f32>)> {
        require!(self.started - self.waited < 2, InvalidStep, "two picks are outstanding");
        let outcome = &mut self.outcomes[self.started % 2];
        self.started += 1;
        outcome.0.clear();
        outcome.1.clear();
        Ok(outcome)
    }

    /// The tokens that [`crate::Token::Picked`] names.
    pub fn latest(&self) -> &[TokenId] {
        &self.outcomes[(self.started + 1) % 2].0
    }

    pub fn wait(&mut self) -> Result<Picked<'_>> {
        require!(self.waited < self.started, InvalidStep, "no pick is outstanding");
        let (tokens, logits) = &self.outcomes[self.waited % 2];
        self.waited += 1;
        Ok(Picked { tokens, logits })
    }
}
