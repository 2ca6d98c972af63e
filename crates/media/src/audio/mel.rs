//! Whisper's log-mel spectrogram, which Qwen3-ASR reads too.

use super::{FRAME, RATE};
use realfft::{RealFftPlanner, RealToComplex};
use std::sync::Arc;

/// The samples that a frame looks at, centred on its time.
const SPAN: usize = 400;

const SMALLEST_POWER: f32 = 1e-10;

/// Whatever is more than so many powers of ten below the loudest is raised to that level.
const DYNAMIC_RANGE: f32 = 8.0;

pub struct MelBank {
    transform: Arc<dyn RealToComplex<f32>>,
    hann: Vec<f32>,
    /// For each band, its first frequency bin and the weights from there on.
    bands: Vec<(usize, Vec<f32>)>,
}

impl MelBank {
    pub fn new(bands: usize) -> Self {
        let top = mel_of(RATE as f64 / 2.0);
        let edge = |index: usize| hertz_of(top * index as f64 / (bands + 1) as f64);
        let triangle = |band: usize| {
            let (low, peak, high) = (edge(band), edge(band + 1), edge(band + 2));
            let weights = (0..=SPAN / 2).map(|bin| {
                let hertz = (bin * RATE) as f64 / SPAN as f64;
                let height = ((hertz - low) / (peak - low)).min((high - hertz) / (high - peak));
                (height * 2.0 / (high - low)) as f32
            });
            let first = weights.clone().take_while(|&weight| weight <= 0.0).count();
            (first, weights.skip(first).take_while(|&weight| weight > 0.0).collect())
        };
        let hann = |index| (std::f64::consts::PI * index as f64 / SPAN as f64).sin().powi(2) as f32;
        Self {
            transform: RealFftPlanner::new().plan_fft_forward(SPAN),
            hann: (0..SPAN).map(hann).collect(),
            bands: (0..bands).map(triangle).collect(),
        }
    }

    /// `[frames, bands]` for `samples`, after silence has brought them to `least` or more. That
    /// must be more than the span of one frame.
    pub fn features(&self, samples: &[f32], least: usize) -> Vec<f32> {
        let length = samples.len().max(least);
        let mirrored = |place: usize| {
            let index = place.abs_diff(SPAN / 2);
            samples.get(index.min(2 * (length - 1) - index)).copied().unwrap_or(0.0)
        };
        let (mut input, mut scratch) = (vec![0.0; SPAN], self.transform.make_scratch_vec());
        let mut spectrum = self.transform.make_output_vec();
        let mut features = Vec::with_capacity(length / FRAME * self.bands.len());
        for frame in 0..length / FRAME {
            for (place, (slot, weight)) in input.iter_mut().zip(&self.hann).enumerate() {
                *slot = weight * mirrored(frame * FRAME + place);
            }
            self.transform
                .process_with_scratch(&mut input, &mut spectrum, &mut scratch)
                .expect("the transform made these buffers");
            features.extend(self.bands.iter().map(|(first, weights)| {
                let powers = spectrum[*first..].iter().zip(weights);
                let power: f32 = powers.map(|(bin, weight)| weight * bin.norm_sqr()).sum();
                power.max(SMALLEST_POWER).log10()
            }));
        }
        let floor = features.iter().copied().fold(f32::MIN, f32::max) - DYNAMIC_RANGE;
        features.iter_mut().for_each(|level| *level = (level.max(floor) + 4.0) / 4.0);
        features
    }
}

/// Slaney's scale is linear up to 1 kHz, which is 15 mels, and logarithmic above.
const KNEE_HERTZ: f64 = 1000.0;
const KNEE_MELS: f64 = 15.0;

fn log_step() -> f64 {
    6.4f64.ln() / 27.0
}

fn mel_of(hertz: f64) -> f64 {
    let knees = hertz / KNEE_HERTZ;
    if knees < 1.0 { knees * KNEE_MELS } else { KNEE_MELS + knees.ln() / log_step() }
}

fn hertz_of(mel: f64) -> f64 {
    KNEE_HERTZ
        * if mel < KNEE_MELS { mel / KNEE_MELS } else { ((mel - KNEE_MELS) * log_step()).exp() }
}
