//! Cuts a recording into the windows that a model hears, at quiet points.

use crate::Result;
use kiln_engine::ContentHash;
use kiln_media::audio::{FRAME, Loudness, RATE, Recording, seconds};
use kiln_models::speech::WINDOW_FRAMES;
use sha2::{Digest, Sha256};
use std::ops::Range;

pub(crate) const WINDOW: usize = WINDOW_FRAMES * FRAME;

/// A window that is not the last ends somewhere after this.
const EARLIEST_CUT: usize = 20 * RATE;

/// So much of a pause stays with the speech beside it.
const MARGIN: usize = RATE / 2;

const SLIVER: usize = RATE / 2;

/// Places in it are counted in samples from its start.
pub(super) struct Window<'a> {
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
        let sliver = |outside| self.loudness.sound(outside).map_or(0, |_| SLIVER);
        let before = sliver(start.saturating_sub(FRAME)..start);
        let after = sliver(end..self.samples.len().min(end + FRAME));
        let inner = start + before..end.saturating_sub(after);
        let Some(sound) = self.loudness.sound(inner.clone()) else { return range };
        let is_pause = |length: usize| length >= MARGIN / 2;
        let start = match is_pause(sound.start - inner.start) {
            true => start.max(sound.start.saturating_sub(MARGIN)),
            false => start,
        };
        start..if is_pause(inner.end - sound.end) { end.min(sound.end + MARGIN) } else { end }
    }

    /// Seconds from the start of the recording.
    pub fn time(&self, place: usize) -> f64 {
        seconds(self.start + place)
    }
}

pub(crate) fn hash(samples: &[f32]) -> ContentHash {
    ContentHash(Sha256::digest(bytemuck::cast_slice::<f32, u8>(samples)).into())
}
