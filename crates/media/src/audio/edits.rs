//! Plays a track through its edit list: with pauses put in, and what was trimmed off left out.

use super::{Error, RATE, Result};
use std::collections::VecDeque;
use std::ops::Range;

/// In seconds.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Edit {
    Silence(f64),
    Media(Range<f64>),
}

/// In samples.
enum Part {
    Silence(usize),
    Media(Range<usize>),
}

pub(super) struct Playlist {
    parts: VecDeque<Part>,
    /// How many of the track's samples have gone by.
    position: usize,
}

impl Playlist {
    /// With no edits, the whole track plays.
    pub fn new(edits: &[Edit]) -> Result<Self> {
        /// Lengths are rounded to the movie's clock, so neighbours may seem to overlap.
        const ROUNDING: usize = RATE / 10;
        let samples = |seconds: f64| (seconds * RATE as f64).round() as usize;
        let (mut parts, mut reached) = (VecDeque::new(), 0);
        for edit in edits {
            parts.push_back(match edit {
                Edit::Silence(seconds) => Part::Silence(samples(*seconds)),
                Edit::Media(span) if samples(span.start).saturating_add(ROUNDING) < reached => {
                    return Err(Error::Unsupported("edits that repeat or reorder it".into()));
                }
                Edit::Media(span) => {
                    reached = samples(span.end);
                    Part::Media(samples(span.start)..reached)
                }
            });
        }
        if edits.is_empty() {
            parts.push_back(Part::Media(0..usize::MAX));
        }
        Ok(Self { parts, position: 0 })
    }

    /// How long a track of that length plays.
    pub fn seconds(&self, track_seconds: f64) -> f64 {
        let end = (track_seconds * RATE as f64) as usize;
        let length = |part: &Part| match part {
            Part::Silence(samples) => *samples,
            Part::Media(span) => span.end.min(end).saturating_sub(span.start),
        };
        self.parts.iter().map(length).map(super::seconds).sum()
    }

    pub fn is_over(&self) -> bool {
        self.parts.is_empty()
    }

    /// Plays a little more, from the `track`'s next samples. Says whether it could without others.
    pub fn play(&mut self, track: &mut Vec<f32>, heard: &mut Vec<f32>) -> bool {
        let is_done = match self.parts.front_mut() {
            Some(Part::Silence(left)) => {
                let count = RATE.min(*left);
                heard.resize(heard.len() + count, 0.0);
                *left -= count;
                *left == 0
            }
            Some(Part::Media(span)) if !track.is_empty() => {
                let within = |place: usize| place.saturating_sub(self.position).min(track.len());
                let (start, end) = (within(span.start), within(span.end));
                heard.extend(track.drain(..end).skip(start));
                self.position += end;
                self.position >= span.end
            }
            _ => return false,
        };
        if is_done {
            self.parts.pop_front();
        }
        true
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pauses_go_in_and_trimmed_parts_go_out_however_the_track_arrives() {
        let edits = [Edit::Silence(2.5), Edit::Media(1.0..2.0), Edit::Media(4.0..f64::INFINITY)];
        let track: Vec<f32> = (0..5 * RATE).map(|index| index as f32).collect();
        let expected = [&[0.0; 5 * RATE / 2], &track[RATE..2 * RATE], &track[4 * RATE..]].concat();
        for packet in [1, 333, RATE, 5 * RATE] {
            let (mut playlist, mut heard) = (Playlist::new(&edits).unwrap(), Vec::new());
            assert_eq!(playlist.seconds(5.0), 4.5);
            for mut packet in track.chunks(packet).map(<[f32]>::to_vec) {
                while playlist.play(&mut packet, &mut heard) {}
            }
            assert!(heard == expected, "packets of {packet}");
        }
        assert!(Playlist::new(&[Edit::Media(3.0..4.0), Edit::Media(0.0..1.0)]).is_err());
    }
}
