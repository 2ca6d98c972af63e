//! Where a window of audio is quiet and where it is loud. All places are in samples.

use super::RATE;
use std::ops::Range;

/// The power is taken over each 20 ms.
const BLOCK: usize = RATE / 50;

/// 80 dB below full scale: the dither of 16-bit audio lies under it.
const SILENCE: f32 = 1e-8;

/// What is 40 dB below the loudest block of a window counts as a pause.
const PAUSE_SHARE: f32 = 1e-4;

/// A cut is judged by the 0.4 s around it, which is longer than a gap within a word.
const CUT_BLOCKS: usize = 20;

/// Within a tenth of a second, speech rises more than 4 dB over its median level. Hiss does not.
const SYLLABLE_BLOCKS: usize = 5;
const STEADY_RISE: f32 = 2.5;

pub struct Loudness {
    powers: Vec<f32>,
    pause: f32,
}

impl Loudness {
    pub fn of(samples: &[f32]) -> Self {
        // A variance, as a constant offset makes no sound.
        let power = |block: &[f32]| {
            let mean = block.iter().sum::<f32>() / block.len() as f32;
            block.iter().map(|sample| (sample - mean).powi(2)).sum::<f32>() / block.len() as f32
        };
        let powers: Vec<_> = samples.chunks(BLOCK).map(power).collect();
        let loudest = powers.iter().copied().fold(0.0, f32::max);
        Self { powers, pause: SILENCE.max(loudest * PAUSE_SHARE) }
    }

    /// That part of `range` which runs from its first sound to its last.
    pub fn sound(&self, range: Range<usize>) -> Option<Range<usize>> {
        let is_loud = |&power: &f32| power > self.pause;
        let (blocks, start) = (self.within(&range), range.start / BLOCK);
        let first = start + blocks.iter().position(is_loud)?;
        let last = start + blocks.iter().rposition(is_loud)?;
        Some(range.start.max(first * BLOCK)..range.end.min((last + 1) * BLOCK))
    }

    /// Whether the range keeps one level, as silence, hiss and hum do.
    pub fn is_steady(&self, range: Range<usize>) -> bool {
        let syllables = self.within(&range).chunks_exact(SYLLABLE_BLOCKS);
        let mut levels: Vec<_> = syllables.map(|blocks| self.level(blocks)).collect();
        levels.sort_by(f32::total_cmp);
        levels.last().is_none_or(|&loudest| loudest <= STEADY_RISE * levels[levels.len() / 2])
    }

    /// The middle of the quietest stretch in `range`. Among pauses, the last one wins.
    pub fn quietest(&self, range: Range<usize>) -> usize {
        let stretches = self.within(&range).windows(CUT_BLOCKS).map(|blocks| self.level(blocks));
        let best = stretches.enumerate().rev().min_by(|a, b| a.1.total_cmp(&b.1));
        best.map_or(range.end, |(first, _)| (range.start / BLOCK + first + CUT_BLOCKS / 2) * BLOCK)
    }

    fn level(&self, blocks: &[f32]) -> f32 {
        blocks.iter().map(|power| power.max(self.pause)).sum()
    }

    fn within(&self, range: &Range<usize>) -> &[f32] {
        let end = range.end.div_ceil(BLOCK).min(self.powers.len());
        self.powers.get(range.start / BLOCK..end).filter(|_| !range.is_empty()).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A buzz on a constant offset, with one amplitude for each second.
    fn seconds(amplitudes: &[f32]) -> Loudness {
        let sample = |index: usize| 0.1 + amplitudes[index / RATE] * [1.0, -1.0][index % 2];
        Loudness::of(&(0..amplitudes.len() * RATE).map(sample).collect::<Vec<_>>())
    }

    #[test]
    fn finds_the_sound_between_pauses() {
        let loudness = seconds(&[0.0, 0.001, 0.5, 0.0, 0.1, 0.001]);
        assert_eq!(loudness.sound(0..6 * RATE), Some(2 * RATE..5 * RATE));
        assert_eq!(loudness.sound(3 * RATE..4 * RATE), None);
        assert_eq!(seconds(&[3e-5, 0.0]).sound(0..2 * RATE), None);
    }

    #[test]
    fn cuts_in_the_last_pause_or_else_where_it_is_quietest() {
        let second_of_cut = |amplitudes| seconds(amplitudes).quietest(RATE..5 * RATE) / RATE;
        assert_eq!(second_of_cut(&[0.5, 0.0, 0.5, 0.001, 0.5]), 3);
        assert_eq!(second_of_cut(&[0.0, 0.5, 0.2, 0.5, 0.3]), 2);
    }

    #[test]
    fn a_burst_is_not_steady() {
        let loudness = seconds(&[0.1, 0.12, 0.1, 0.3]);
        assert!(loudness.is_steady(0..3 * RATE));
        assert!(!loudness.is_steady(0..4 * RATE));
    }
}
