//! A recording that is decoded as it is read, so that its length costs no memory.

use super::codec::Codec;
use super::container::{Container, Item, Survey};
use super::edits::Playlist;
use super::resample::Resampler;
use super::{Error, MAX_HOURS, RATE, Readable, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use symphonia::core::units::Duration;

/// So many packets may be bad, and one in a hundred more. An MP3 that was cut from a longer one
/// starts with a few.
const BAD_PACKETS: usize = 8;

/// A packet that is this many seconds late follows a gap. Less is the drift of a clock.
const SHORTEST_GAP: f64 = 0.2;

const SHORTEST: usize = RATE / 10;

pub struct Recording {
    container: Container<'static>,
    survey: Survey,
    codec: Codec,
    resampler: Option<Resampler>,
    /// The latest packet, at its own rate.
    packet: Vec<f32>,
    /// The silence that is still to come before it, at that rate; none once it has gone in.
    gap: Option<usize>,
    /// The seconds that have gone into the resampler.
    clock: f64,
    /// What has come out of it, and has yet to pass the playlist.
    track: Vec<f32>,
    playlist: Playlist,
    /// Played, and not yet skipped.
    samples: Vec<f32>,
    position: usize,
    ended: bool,
    packets: usize,
    bad_packets: usize,
    /// What was wrong with the latest of those.
    fault: Option<Error>,
}

impl Recording {
    /// Reads through the whole file once, so that most faults show before any work is done.
    pub fn open(mut file: impl Readable + 'static) -> Result<Self> {
        let mut has_signature = true;
        let opened = guarded(|| {
            let first_look = Container::open(&mut file)?;
            has_signature = first_look.has_signature;
            let (mut survey, container) = (first_look.survey()?, Container::open(file)?);
            let playlist = Playlist::new(container.edits())?;
            survey.seconds = playlist.seconds(survey.seconds);
            if survey.seconds > (MAX_HOURS * 3600 + 1) as f64 {
                return Err(Error::TooLong);
            }
            let mut recording = Self {
                codec: container.codec()?,
                container,
                survey,
                resampler: None,
                packet: Vec::new(),
                gap: None,
                clock: 0.0,
                track: Vec::new(),
                playlist,
                samples: Vec::new(),
                position: 0,
                ended: false,
                packets: 0,
                bad_packets: 0,
                fault: None,
            };
            match recording.peek(RATE)?.len() {
                0 => Err(recording.fault.unwrap_or(Error::NoAudio)),
                1..SHORTEST => Err(Error::TooShort),
                _ => Ok(recording),
            }
        });
        // Any large file has bytes somewhere that look like the start of an MP3.
        opened.map_err(|error| match error {
            Error::TooLong | Error::Read(_) => error,
            _ if has_signature => error,
            _ => Error::UnknownFormat,
        })
    }

    /// Its length by the container's clock, which is within a packet or two of the truth.
    pub fn expected_seconds(&self) -> f64 {
        self.survey.seconds
    }

    /// How many samples were skipped.
    pub fn position(&self) -> usize {
        self.position
    }

    /// The next samples, of which there are fewer than `count` only at the end.
    pub fn peek(&mut self, count: usize) -> Result<&[f32]> {
        guarded(|| {
            while self.samples.len() < count && !self.playlist.is_over() {
                if self.playlist.play(&mut self.track, &mut self.samples) {
                    continue;
                }
                match self.gap {
                    Some(gap) => self.resample_more(gap),
                    None if self.ended => break,
                    None => self.decode_more()?,
                }
            }
            Ok(())
        })?;
        // The timestamps that the survey went by may understate what the packets hold.
        let longest = (MAX_HOURS * 3600 + 1) * RATE;
        if self.position + self.samples.len() > longest {
            return Err(Error::TooLong);
        }
        Ok(&self.samples[..count.min(self.samples.len())])
    }

    /// Moves past samples that were peeked at.
    pub fn skip(&mut self, count: usize) {
        self.samples.drain(..count);
        self.position += count;
    }

    fn decode_more(&mut self) -> Result<()> {
        let mut packet = match self.container.next()? {
            Some(Item::Packet(packet)) => packet,
            Some(Item::NewStream) => {
                self.codec = self.container.codec()?;
                return Ok(());
            }
            None => {
                self.ended = true;
                self.flush();
                return Ok(());
            }
        };
        if !self.survey.ends_as_declared {
            packet.trim_end = Duration::ZERO;
        }
        self.packets += 1;
        match self.codec.decode(&packet, &mut self.packet) {
            Ok(rate) if self.resampler.as_ref().is_none_or(|known| known.rate != rate) => {
                self.flush();
                self.resampler = Some(Resampler::new(rate)?);
            }
            Ok(_) => {}
            Err(error) => {
                let error = match error {
                    Error::CutShort | Error::Read(_) => Error::Damaged("packets end early".into()),
                    error => error,
                };
                self.bad_packets += 1;
                if self.bad_packets > BAD_PACKETS + self.packets / 100 {
                    return Err(error);
                }
                self.fault = Some(error);
                // Silence as long as the packet before keeps later times right.
                self.packet.fill(0.0);
            }
        }
        let due = self.survey.start.map(|start| self.container.time(&packet) - start);
        let late = due.map(|due| due - self.clock).filter(|&late| late > SHORTEST_GAP);
        if self.clock + late.unwrap_or(0.0) > (MAX_HOURS * 3600 + 1) as f64 {
            return Err(Error::TooLong);
        }
        let rate = self.resampler.as_ref().map(|resampler| resampler.rate as f64);
        self.gap = rate.map(|rate| (late.unwrap_or(0.0) * rate) as usize);
        Ok(())
    }

    /// Takes a piece of the gap, which may be long, or else the packet after it.
    fn resample_more(&mut self, gap: usize) {
        let silence = vec![0.0; gap.min(RATE)];
        let samples = if gap > 0 { &silence } else { &self.packet };
        self.gap = (gap > 0).then(|| gap - silence.len());
        if let Some(resampler) = &mut self.resampler {
            resampler.push(samples, &mut self.track);
            self.clock += samples.len() as f64 / resampler.rate as f64;
        }
    }

    fn flush(&mut self) {
        if let Some(resampler) = self.resampler.take() {
            resampler.finish(&mut self.track);
        }
    }
}

/// Demuxers and codecs have been known to panic on damaged files.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Damaged("its decoder gave up".into())))
}
