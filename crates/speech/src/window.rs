//! Cuts a recording into the windows that a model hears, at quiet points.

use crate::Result;
use kiln_engine::ContentHash;
use kiln_media::audio::{FRAME, Loudness, RATE, Recording, seconds};
use kiln_models::speech::WINDOW_FRAMES;
use sha2::{Digest, Sha256};
use std::ops::Range;

pub const WINDOW: usize = WINDOW_FRAMES * FRAME;

/// A window that is not the last ends somewhere after this.
const EARLIEST_CUT: usize = 20 * RATE;

/// So much of a pause stays with the speech beside it.
const MARGIN: usize = RATE / 2;

/// How much of a neighbour's sound may lie within a border, if a pause half as long follows.
const SLIVERS: [usize; 3] = [0, RATE / 2, RATE];

/// Places in it are counted in samples from its start.
pub(crate) struct Window<'a> {
    start: usize,
    pub samples: &'a [f32],
    pub loudness: Loudness,
    /// Whether it is all of the recording.
    pub is_whole: bool,
}

impl<'a> Window<'a> {
    pub fn next(recording: &'a mut Recording) -> Result<Option<Self>> {
        let start = recording.position();
        let ahead = recording.peek(WINDOW + 1)?;
        let (loudness, is_last) = (Loudness::of(ahead), ahead.len() <= WINDOW);
        let end = if is_last { ahead.len() } else { loudness.quietest(EARLIEST_CUT..WINDOW) };
        let is_whole = is_last && start == 0;
        Ok((end > 0).then(|| Self { start, samples: &ahead[..end], loudness, is_whole }))
    }

    /// The samples at its start that no model need hear. Models make words of silence, and Whisper
    /// cannot start a window's text later than a second in.
    pub fn leading_silence(&self) -> usize {
        let length = self.samples.len();
        let sound = self.loudness.sound(0..length).map_or(length, |sound| sound.start);
        match sound {
            // Speech may be far quieter than the loudest noise of its window.
            _ if !self.loudness.is_steady(0..sound) => 0,
            _ if sound == length => length,
            _ if sound > 2 * MARGIN && !self.is_whole => (sound - MARGIN) / FRAME * FRAME,
            _ => 0,
        }
    }

    /// `range`, without most of any pause at either end. Whisper often sets a border just across a
    /// pause, so a sliver of the neighbour's sound does not count.
    pub fn tighten(&self, range: Range<usize>) -> Range<usize> {
        let Range { start, end } = range;
        let slivers = |outside| match self.loudness.sound(outside) {
            Some(_) => &SLIVERS[..],
            None => &SLIVERS[..1],
        };
        let later_start = slivers(start.saturating_sub(FRAME)..start).iter().find_map(|&sliver| {
            let sound = self.loudness.sound(start + sliver..end)?.start;
            (sound - start > sliver + sliver / 2).then(|| sound.saturating_sub(MARGIN))
        });
        let start = start.max(later_start.unwrap_or(0));
        let after = end..self.samples.len().min(end + FRAME);
        let earlier_end = slivers(after).iter().find_map(|&sliver| {
            let sound = self.loudness.sound(start..end.saturating_sub(sliver))?.end;
            (end - sound > sliver + sliver / 2).then_some(sound + MARGIN)
        });
        start..end.min(earlier_end.unwrap_or(end))
    }

    /// Seconds from the start of the recording.
    pub fn time(&self, place: usize) -> f64 {
        seconds(self.start + place)
    }
}

pub fn hash(samples: &[f32]) -> ContentHash {
    ContentHash(Sha256::digest(bytemuck::cast_slice::<f32, u8>(samples)).into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn borders_move_to_the_speech_even_from_across_a_pause() {
        let is_loud = |index: usize| matches!(index / RATE, 0..2 | 5..9 | 12..);
        let buzz = |index: usize| if is_loud(index) { (index % 2) as f32 } else { 0.0 };
        let samples: Vec<_> = (0..14 * RATE).map(buzz).collect();
        let loudness = Loudness::of(&samples);
        let window = Window { start: 0, samples: &samples, loudness, is_whole: true };
        let tenths = |range: Range<usize>| range.start * RATE / 10..range.end * RATE / 10;
        for loose in [30..110, 18..122, 11..129] {
            assert_eq!(window.tighten(tenths(loose)), tenths(45..95));
        }
        for right in [0..90, 48..92, 60..70, 30..40] {
            assert_eq!(window.tighten(tenths(right.clone())), tenths(right));
        }
    }
}
