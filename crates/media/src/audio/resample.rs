//! Brings a stream of samples to [`RATE`], with no delay and no change in its length.

use super::{Error, RATE, Result};
use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, FixedSync, Resampler as _, WindowFunction};
use std::ops::RangeInclusive;

/// A rate that shares no factor with ours needs a transform of one second.
const RATES: RangeInclusive<usize> = 1_000..=768_000;

/// Transforms of about this many seconds keep the filter steep.
const CHUNKS_PER_SECOND: usize = 16;

pub(super) struct Resampler {
    pub rate: usize,
    /// `None` if the rate is already right.
    filter: Option<Fft<f32>>,
    pending: Vec<f32>,
    chunk: Vec<f32>,
    /// The samples that went in, and those that came out with the filter's delay before them.
    taken: usize,
    made: usize,
}

impl Resampler {
    pub fn new(rate: usize) -> Result<Self> {
        let unsupported = || Error::Unsupported(format!("a rate of {rate} Hz"));
        if !RATES.contains(&rate) {
            return Err(unsupported());
        }
        let (size, window) = (rate / CHUNKS_PER_SECOND, WindowFunction::BlackmanHarris2);
        let filter = || Fft::new_custom(rate, RATE, size, 1, 1, window, FixedSync::Both);
        let filter = (rate != RATE).then(filter).transpose().map_err(|_| unsupported())?;
        let chunk = vec![0.0; filter.as_ref().map_or(0, Fft::output_frames_max)];
        Ok(Self { rate, filter, pending: Vec::new(), chunk, taken: 0, made: 0 })
    }

    pub fn push(&mut self, samples: &[f32], out: &mut Vec<f32>) {
        self.taken += samples.len();
        self.pending.extend(samples);
        self.drain(out);
    }

    /// Flushes the filter with silence.
    pub fn finish(mut self, out: &mut Vec<f32>) {
        let Some(filter) = &self.filter else { return };
        let end = filter.output_delay() + (self.taken * RATE).div_ceil(self.rate);
        let size = filter.input_frames_next();
        while self.made < end {
            self.pending.resize(size, 0.0);
            self.drain(out);
        }
        out.truncate(out.len().saturating_sub(self.made - end));
    }

    fn drain(&mut self, out: &mut Vec<f32>) {
        let Some(filter) = &mut self.filter else { return out.append(&mut self.pending) };
        let (size, made) = (filter.input_frames_next(), self.chunk.len());
        for input in self.pending.chunks_exact(size) {
            let sized = "both chunks have the sizes that the filter asked for";
            let input = InterleavedSlice::new(input, 1, size).expect(sized);
            let mut output = InterleavedSlice::new_mut(&mut self.chunk, 1, made).expect(sized);
            filter.process_into_buffer(&input, &mut output, None).expect(sized);
            out.extend(self.chunk.iter().skip(filter.output_delay().saturating_sub(self.made)));
            self.made += made;
        }
        self.pending.drain(..self.pending.len() / size * size);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn tone(hertz: f64, rate: usize, length: usize) -> Vec<f32> {
        let phase = |index| std::f64::consts::TAU * hertz * index as f64 / rate as f64;
        (0..length).map(|index| phase(index).sin() as f32).collect()
    }

    fn resampled(samples: &[f32], rate: usize) -> Vec<f32> {
        let (mut resampler, mut out) = (Resampler::new(rate).unwrap(), Vec::new());
        samples.chunks(777).for_each(|chunk| resampler.push(chunk, &mut out));
        resampler.finish(&mut out);
        out
    }

    #[test]
    fn a_tone_keeps_its_length_and_phase_at_any_rate() {
        for rate in [8000, 11_025, 16_000, 22_050, 44_100, 44_101, 48_000, 192_000] {
            let out = resampled(&tone(200.0, rate, 2 * rate), rate);
            assert_eq!(out.len(), 2 * RATE, "{rate}");
            // The filter's delay is not a whole number of samples: up to one is 0.08 of this tone.
            let middle = out.iter().zip(tone(200.0, RATE, 2 * RATE)).skip(1000).take(30_000);
            let error = middle.map(|(ours, exact)| (ours - exact).abs()).fold(0.0, f32::max);
            assert!(error < 0.08, "{rate}: {error}");
        }
    }

    #[test]
    fn a_tone_too_high_for_the_new_rate_does_not_fold_back() {
        let out = resampled(&tone(9000.0, 48_000, 48_000), 48_000);
        assert!(out[1000..15_000].iter().all(|sample| sample.abs() < 1e-3));
    }
}
