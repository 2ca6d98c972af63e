//! Drafts by finding the latest tokens earlier in the sequence, and copying what followed.

use super::{Draft, Drafter};
use crate::RequestId;
use crate::sampling::common_suffix;
use kiln_program::{Backend, Result, TokenId};
use std::collections::BTreeMap;

/// A match is measured up to this length, beyond which it gains no credit.
const LONGEST_MATCH: usize = 24;

/// How many earlier places of the last two tokens are tried, newest first.
const CANDIDATES: usize = 32;

const BUCKET_BITS: u32 = 14;

#[derive(Debug, Default)]
pub struct NgramDrafter {
    indexes: BTreeMap<RequestId, Index>,
}

/// Hash chains over the pairs of tokens in one history. A place is the index just after a pair,
/// so 0 ends a chain.
#[derive(Debug)]
struct Index {
    newest: Vec<u32>,
    /// For each place, the one before it in its chain.
    earlier: Vec<u32>,
    /// The latest match, and how long the history was then.
    best: Match,
    length: usize,
}

#[derive(Clone, Copy, Debug, Default)]
struct Match {
    /// Where its continuation starts.
    place: usize,
    length: usize,
}

impl NgramDrafter {
    fn find(&mut self, request: RequestId, history: &[TokenId]) -> Match {
        let index = self.indexes.entry(request).or_insert_with(|| Index {
            newest: vec![0; 1 << BUCKET_BITS],
            earlier: vec![0; 2],
            best: Match::default(),
            length: 0,
        });
        if history.len() > index.length.max(2) {
            index.update(history);
        }
        index.best
    }
}

impl Index {
    fn update(&mut self, history: &[TokenId]) {
        for place in self.earlier.len()..history.len() {
            let newest = &mut self.newest[bucket(&history[..place])];
            self.earlier.push(std::mem::replace(newest, place as u32));
        }
        let tail = &history[history.len().saturating_sub(LONGEST_MATCH)..];
        let measure =
            |place: usize| Match { place, length: common_suffix(&history[..place], tail) };
        // Staying with the passage being copied settles ties, and outlasts a crowded chain.
        let followed =
            (self.best.length > 0).then(|| self.best.place + history.len() - self.length);
        let mut best = followed.map(measure).unwrap_or_default();
        let newest = self.newest[bucket(history)] as usize;
        let chain =
            std::iter::successors(Some(newest), |&place| Some(self.earlier[place] as usize));
        for found in chain.take_while(|&place| place > 0).take(CANDIDATES).map(measure) {
            if found.length > best.length {
                best = found;
            }
        }
        (self.best, self.length) = (best, history.len());
    }
}

/// Hashes the last two tokens.
fn bucket(tokens: &[TokenId]) -> usize {
    let pair = u64::from(tokens[tokens.len() - 2].0) << 32 | u64::from(tokens[tokens.len() - 1].0);
    (pair.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - BUCKET_BITS)) as usize
}

impl Drafter for NgramDrafter {
    fn confidence(&mut self, request: RequestId, history: &[TokenId]) -> f32 {
        match self.find(request, history).length {
            0 | 1 => 0.0,
            // Two tokens match by chance all the time; a dozen mean that text is being copied.
            length => (length - 1) as f32 / (length + 1) as f32,
        }
    }

    fn draft(&mut self, _: &mut dyn Backend, drafts: &mut [Draft]) -> Result<()> {
        for draft in drafts {
            let found = self.find(draft.request, draft.history);
            if found.length > 0 {
                // A match that runs into the present is a loop, which goes round again.
                draft.tokens.extend(draft.history[found.place..].iter().cycle().take(draft.wanted));
            }
        }
        Ok(())
    }

    fn forget(&mut self, request: RequestId) {
        self.indexes.remove(&request);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The match's length and the token after it, with the history fed in steps of that size.
    fn found(history: &[u32], step: usize) -> (usize, u32) {
        let tokens: Vec<_> = history.iter().copied().map(TokenId).collect();
        let mut drafter = NgramDrafter::default();
        for end in (1..tokens.len()).step_by(step) {
            drafter.find(RequestId(0), &tokens[..end]);
        }
        let best = drafter.find(RequestId(0), &tokens);
        (best.length, history[best.place])
    }

    #[test]
    fn the_longest_match_wins_however_the_history_grew() {
        for step in 1..12 {
            assert_eq!(found(&[1, 2, 3, 7, 0, 2, 3, 8, 1, 2, 3], step), (3, 7));
            assert!(found(&[1, 2, 3, 4, 5, 6], step).0 < 2);
        }
    }

    #[test]
    fn a_passage_is_followed_through_a_common_pair() {
        let crowd = (0..2 * CANDIDATES as u32).flat_map(|index| [1, 2, 100 + index]);
        let history: Vec<_> =
            [5, 6, 7, 1, 2, 8].into_iter().chain(crowd).chain([5, 6, 7, 1, 2]).collect();
        assert_eq!(found(&history, 1), (5, 8));
    }
}
