//! Which tokens Whisper may write next.

use super::Tokens;
use kiln_engine::LogitsProcessor;
use kiln_program::TokenId;
use std::sync::{Arc, OnceLock};

/// The text of a window starts within this many timestamps, which is a second.
const LATEST_START: usize = 50;

const BANNED: f32 = f32::NEG_INFINITY;

/// A token between the start token and the text.
#[derive(Clone, Copy, Debug)]
pub enum Opening {
    Fixed(TokenId),
    LikeliestLanguage,
}

/// The prompt ends with the start token, whose logits tell the language and whether anybody speaks.
/// Forcing the opening from there gets both in the request that also gets the text.
pub struct Rules {
    pub tokens: Arc<Tokens>,
    pub opening: Vec<Opening>,
    pub timed: bool,
    pub no_speech_probability: Arc<OnceLock<f32>>,
}

impl LogitsProcessor for Rules {
    fn process(&mut self, generated: &[TokenId], logits: &mut [f32]) {
        let tokens = &*self.tokens;
        if generated.is_empty() {
            let probability = (logits[tokens.no_speech()] - log_sum_exp(logits)).exp();
            self.no_speech_probability.get_or_init(|| probability);
        }
        if let Some(opening) = self.opening.get(generated.len()) {
            let languages = tokens.languages.iter().map(|(_, token)| *token);
            let forced = match *opening {
                Opening::Fixed(token) => Some(token),
                Opening::LikeliestLanguage => {
                    languages.max_by(|a, b| logits[a.index()].total_cmp(&logits[b.index()]))
                }
            };
            logits.fill(BANNED);
            return forced.into_iter().for_each(|token| logits[token.index()] = 0.0);
        }
        let written = &generated[self.opening.len()..];
        let at_first = tokens.suppressed_first.iter().filter(|_| written.is_empty());
        tokens.suppressed.iter().chain(at_first).for_each(|&token| logits[token] = BANNED);
        let (others, timestamps) = logits.split_at_mut(tokens.first_timestamp());
        let (words, controls) = others.split_at_mut(tokens.end.index() + 1);
        controls.fill(BANNED);
        if self.timed {
            keep_time(written, tokens.first_timestamp(), words, timestamps);
        } else {
            timestamps.fill(BANNED);
        }
    }
}

/// Each segment lies between two timestamps, and time only moves on. The last of `words` ends all.
fn keep_time(written: &[TokenId], first: usize, words: &mut [f32], timestamps: &mut [f32]) {
    let time_of = |token: &TokenId| token.index().checked_sub(first);
    let latest = written.iter().rev().find_map(time_of).unwrap_or(0);
    let mut recent = written.iter().rev().map(|token| time_of(token).is_some());
    let (count, text) = (timestamps.len(), words.len() - 1);
    let (allowed, banned_words) = match (recent.next(), recent.next()) {
        (None, _) => (0..count.min(LATEST_START + 1), words.len()),
        (Some(true), None | Some(true)) => (0..0, 0),
        (Some(true), Some(false)) => (latest..count, text),
        (Some(false), _) => (latest + 1..count, 0),
    };
    timestamps[..allowed.start].fill(BANNED);
    timestamps[allowed.end..].fill(BANNED);
    words[..banned_words].fill(BANNED);
    // The belief that a segment ends is spread over many near times.
    let any_timestamp = log_sum_exp(timestamps);
    if any_timestamp > BANNED && words.iter().all(|&logit| logit < any_timestamp) {
        words.fill(BANNED);
    }
}

fn log_sum_exp(logits: &[f32]) -> f32 {
    match logits.iter().copied().fold(BANNED, f32::max) {
        BANNED => BANNED,
        best => best + logits.iter().map(|logit| (logit - best).exp()).sum::<f32>().ln(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Language;

    /// Text is 0 to 2, the end 3, the languages 4 and 5, and the timestamps 8 to 67.
    fn rules(opening: Vec<Opening>, timed: bool) -> Rules {
        let tokens = Tokens {
            end: TokenId(3),
            languages: Language::all().zip([4, 5].map(TokenId)).collect(),
            no_timestamps: TokenId(7),
            suppressed: vec![1],
            suppressed_first: vec![2, 3],
            ..Tokens::default()
        };
        Rules { tokens: tokens.into(), opening, timed, no_speech_probability: Arc::default() }
    }

    /// Words have a logit of 0, and timestamps the given one.
    fn allowed(rules: &mut Rules, generated: &[u32], timestamp: f32) -> Vec<usize> {
        let mut logits =
            [vec![0.0, 0.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0], vec![timestamp; 60]].concat();
        rules.process(&generated.iter().copied().map(TokenId).collect::<Vec<_>>(), &mut logits);
        (0..logits.len()).filter(|&token| logits[token] > BANNED).collect()
    }

    #[test]
    fn the_opening_is_forced_and_untimed_text_has_no_timestamps() {
        let rules = &mut rules(vec![Opening::LikeliestLanguage, Opening::Fixed(TokenId(7))], false);
        assert_eq!(allowed(rules, &[], BANNED), [5]);
        let probability = rules.no_speech_probability.get().unwrap();
        assert!((probability - 1.0 / (7.0 + 1f32.exp())).abs() < 1e-6);
        assert_eq!(allowed(rules, &[5], 9.0), [7]);
        assert_eq!(allowed(rules, &[5, 7], 9.0), [0]);
        assert_eq!(allowed(rules, &[5, 7, 0], 9.0), [0, 2, 3]);
    }

    #[test]
    fn timestamps_come_in_pairs_and_in_order() {
        let rules = &mut rules(Vec::new(), true);
        assert_eq!(allowed(rules, &[], -9.0), (8..=58).collect::<Vec<_>>());
        assert_eq!(allowed(rules, &[8], 9.0), [0, 2, 3]);
        assert_eq!(allowed(rules, &[65, 0], -9.0), [0, 2, 3, 66, 67]);
        assert_eq!(allowed(rules, &[8, 0, 66], -9.0), [3, 66, 67]);
        assert_eq!(allowed(rules, &[8, 0, 66, 66], 9.0), [0, 2, 3]);
        assert_eq!(allowed(rules, &[67, 0], 9.0), [0, 2, 3]);
        // Each is less likely than a word, but together they are more.
        assert_eq!(allowed(rules, &[65, 0], -0.5), [66, 67]);
    }
}
