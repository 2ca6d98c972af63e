//! The samplers that look at earlier tokens: penalties, DRY and the n-gram ban.

use super::Sampling;
use kiln_program::TokenId;
use kiln_program::pick::Edit;
use std::collections::HashMap;

/// DRY measures no repeat beyond this. Its penalty is a ban long before.
const LONGEST_REPEAT: usize = 64;

/// Keeps a DRY penalty finite, and short of a ban.
const HEAVIEST_PENALTY: f32 = 1e20;

/// The repetition, frequency and presence penalties, kept up to date token by token.
#[derive(Debug, Default)]
pub(super) struct Penalties {
    edits: Vec<Edit>,
    /// For each token, its edit and how often the reply has it.
    seen: HashMap<TokenId, (usize, u32)>,
    counted: usize,
}

impl Penalties {
    pub fn apply_to(settings: &Sampling) -> bool {
        settings.repetition_penalty != 1.0
            || settings.frequency_penalty != 0.0
            || settings.presence_penalty != 0.0
    }

    /// Counts the tokens that `history` has gained.
    pub fn update(&mut self, settings: &Sampling, history: &[TokenId], prompt_length: usize) {
        let penalty = settings.repetition_penalty;
        let first = if penalty == 1.0 { self.counted.max(prompt_length) } else { self.counted };
        for (index, &token) in history.iter().enumerate().skip(first) {
            let (edit, count) = self.seen.entry(token).or_insert_with(|| {
                self.edits.push(Edit { token, penalty, offset: 0.0 });
                (self.edits.len() - 1, 0)
            });
            if index >= prompt_length {
                *count += 1;
                self.edits[*edit].offset =
                    -settings.presence_penalty - settings.frequency_penalty * *count as f32;
            }
        }
        self.counted = history.len();
    }

    pub fn edits(&self) -> &[Edit] {
        &self.edits
    }

    /// Which of the edits is that token's.
    pub fn edit_of(&self, token: TokenId) -> Option<usize> {
        self.seen.get(&token).map(|&(edit, _)| edit)
    }
}

/// What DRY subtracts from each token that would extend a repeat. The breakers must be sorted.
pub(super) fn dry_penalties(settings: &Sampling, history: &[TokenId]) -> HashMap<TokenId, f32> {
    let range = if settings.dry_range == 0 { history.len() } else { settings.dry_range };
    let history = &history[history.len().saturating_sub(range)..];
    let breaks =
        |token: &TokenId| settings.dry_sequence_breaker_ids.binary_search(&token.0).is_ok();
    let tail = history.iter().rev().take(LONGEST_REPEAT).take_while(|token| !breaks(token));
    let tail = &history[history.len() - tail.count()..];

    let mut penalties = HashMap::new();
    for (end, next) in history.iter().enumerate() {
        let length = common_suffix(&history[..end], tail);
        if length >= settings.dry_allowed_length.max(1) && !breaks(next) {
            let excess = (length - settings.dry_allowed_length) as i32;
            let penalty = settings.dry_multiplier * settings.dry_base.powi(excess);
            let heaviest = penalties.entry(*next).or_insert(0.0);
            *heaviest = penalty.clamp(*heaviest, HEAVIEST_PENALTY);
        }
    }
    penalties
}

/// The tokens that would complete a run of `size`, at least 1, that `history` already has.
///
/// This is Knuth, Morris and Pratt's search, so its time does not grow with `size`.
pub(super) fn repeating_tokens(size: usize, history: &[TokenId]) -> Vec<TokenId> {
    let Some(start) = history.len().checked_sub(size - 1) else { return Vec::new() };
    let run = &history[start..];
    if run.is_empty() {
        return history.to_vec();
    }
    // For each length of a start of the run, the longest shorter start that it ends with.
    let mut borders = vec![0; run.len() + 1];
    let grow = |borders: &[usize], mut matched: usize, token: &TokenId| {
        while matched > 0 && run.get(matched) != Some(token) {
            matched = borders[matched];
        }
        matched + usize::from(run[matched] == *token)
    };
    for (index, token) in run.iter().enumerate().skip(1) {
        borders[index + 1] = grow(&borders, borders[index], token);
    }
    let mut matched = 0;
    let follower = |pair: &[TokenId]| {
        matched = grow(&borders, matched, &pair[0]);
        (matched == run.len()).then_some(pair[1])
    };
    history.windows(2).filter_map(follower).collect()
}

/// How many tokens both end with.
pub(crate) fn common_suffix(left: &[TokenId], right: &[TokenId]) -> usize {
    left.iter().rev().zip(right.iter().rev()).take_while(|(a, b)| a == b).count()
}
