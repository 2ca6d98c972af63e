//! Reads the phrases out of a window's tokens, and decides where the next window starts.

use super::{TICK, Tokens};
use crate::window::Window;
use kiln_media::audio::RATE;
use std::ops::Range;

/// So much sound after the last phrase is listened to again. A window also advances this far.
const LEAST_SPEECH: usize = RATE;

/// Text between two timestamps.
#[derive(Debug, PartialEq)]
pub(super) struct Phrase {
    /// Which of the window's tokens are its text.
    pub tokens: Range<usize>,
    pub samples: Range<usize>,
}

/// The phrases that are whole, and how many of the window's samples they settle.
pub(super) fn split(ids: &[u32], tokens: &Tokens, window: &Window) -> (Vec<Phrase>, usize) {
    let length = window.samples.len();
    let (mut phrases, open) = closed_phrases(ids, tokens.first_timestamp(), length);
    let Some(heard) = phrases.last().map(|last| last.samples.end) else {
        return (Vec::from_iter(open), length);
    };
    // Whisper sometimes ends its text well before the speech does.
    let rest = window.loudness.sound(heard..length).filter(|rest| rest.len() >= LEAST_SPEECH);
    if rest.is_some() && !window.loudness.is_steady(heard..length) {
        return (phrases, heard.max(LEAST_SPEECH));
    }
    phrases.extend(open);
    (phrases, length)
}

/// Also returns any text that no timestamp closes. What is timed past the audio is made up.
fn closed_phrases(ids: &[u32], first: usize, length: usize) -> (Vec<Phrase>, Option<Phrase>) {
    let (mut phrases, mut first_token, mut start) = (Vec::new(), 0, 0);
    for (index, &id) in ids.iter().enumerate() {
        let Some(ticks) = (id as usize).checked_sub(first) else { continue };
        let time = (ticks * TICK).min(length);
        if first_token < index && start < length {
            phrases.push(Phrase { tokens: first_token..index, samples: start..time });
        }
        (first_token, start) = (index + 1, time);
    }
    let open = Phrase { tokens: first_token..ids.len(), samples: start..length };
    (phrases, Some(open).filter(|open| !open.tokens.is_empty() && !open.samples.is_empty()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timestamps_part_the_phrases() {
        let phrase = |tokens, ticks: Range<usize>| Phrase {
            tokens,
            samples: ticks.start * TICK..ticks.end * TICK,
        };
        let split = |ids: &[u32]| closed_phrases(ids, 100, 50 * TICK);
        assert_eq!(split(&[1, 2]), (vec![], Some(phrase(0..2, 0..50))));
        assert_eq!(
            split(&[102, 1, 2, 110, 115, 3]),
            (vec![phrase(1..3, 2..10)], Some(phrase(5..6, 15..50)))
        );
        assert_eq!(split(&[100, 1, 160, 160, 2, 170, 170]), (vec![phrase(1..2, 0..50)], None));
    }
}
