//! A recording that is decoded as it is read, so that its length costs no memory.

use super::codec::Codec;
use super::container::{Container, Item, Survey};
use super::resample::Resampler;
use super::{Error, MAX_HOURS, RATE, Readable, Result};
use std::panic::{AssertUnwindSafe, catch_unwind};
use symphonia::core::units::Duration;

/// So many packets may be bad, and one in a hundred more. An MP3 that was cut from a longer one
/// starts with a few.
const BAD_PACKETS: usize = 8;

const SHORTEST: usize = RATE / 10;

pub struct Recording {
    container: Container<'static>,
    survey: Survey,
    codec: Codec,
    resampler: Option<Resampler>,
    /// The latest packet, at its own rate.
    packet: Vec<f32>,
    /// Decoded, and not yet skipped.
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
            let survey = first_look.survey()?;
            let container = Container::open(file)?;
            let mut recording = Self {
                codec: container.codec()?,
                container,
                survey,
                resampler: None,
                packet: Vec::new(),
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
            while self.samples.len() < count && !self.ended {
                self.decode_more()?;
            }
            Ok(())
        })?;
        // The timestamps that the survey went by may understate what the packets hold.
        if self.position + self.samples.len() > (MAX_HOURS * 3600 + 1) * RATE {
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
        if let Some(resampler) = &mut self.resampler {
            resampler.push(&self.packet, &mut self.samples);
        }
        Ok(())
    }

    fn flush(&mut self) {
        if let Some(resampler) = self.resampler.take() {
            resampler.finish(&mut self.samples);
        }
    }
}

/// Demuxers and codecs have been known to panic on damaged files.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    catch_unwind(AssertUnwindSafe(work))
        .unwrap_or_else(|_| Err(Error::Damaged("its decoder gave up".into())))
}
