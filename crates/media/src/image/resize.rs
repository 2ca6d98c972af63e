//! Antialiased resizing that gives the same bytes as torchvision's, which transformers uses.
//!
//! That takes its order (across, then down, with bytes between) and its 16-bit weights. A level
//! that is off by one here and there is enough to change a close greedy choice.

use super::{CHANNELS, Picture, Rows, Size};
use std::f64::consts::PI;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    Bilinear,
    Bicubic,
    Lanczos,
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (PI * x).sin() / (PI * x) };
        let x = distance.abs();
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => ((-0.5 * x + 2.5) * x - 4.0) * x + 2.0,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// How the pixels along one axis are mixed.
struct Mixer {
    /// For each new pixel, the first old one that it takes, and the weights from there on.
    taps: Vec<(usize, Vec<i16>)>,
    /// The weights' bits after the point.
    precision: u32,
}

impl Mixer {
    fn new(from: usize, to: usize, filter: Filter) -> Self {
        let scale = from as f64 / to as f64;
        let spread = scale.max(1.0);
        let reach = filter.radius() * spread;
        let exact_taps = |index: usize| {
            let centre = scale * (index as f64 + 0.5);
            let taken = (centre - reach + 0.5) as usize..from.min((centre + reach + 0.5) as usize);
            let weight = |old: usize| filter.weight((old as f64 - centre + 0.5) * spread.recip());
            let weights: Vec<_> = taken.clone().map(weight).collect();
            let total: f64 = weights.iter().sum();
            (taken.start, weights.into_iter().map(move |weight| weight / total))
        };
        let largest = (0..to).flat_map(|index| exact_taps(index).1).fold(0.0, f64::max);
        let fixed = |weight: f64, bits: u32| (weight * f64::from(1 << bits)).round();
        let fits = |bits: &u32| fixed(largest, *bits) <= f64::from(i16::MAX);
        let precision = (1..=22).take_while(fits).last().unwrap_or(1);
        let taps = (0..to).map(exact_taps).map(|(first, weights)| {
            (first, weights.map(|weight| fixed(weight, precision) as i16).collect())
        });
        Self { taps: taps.collect(), precision }
    }

    fn level(&self, sum: i32) -> u8 {
        ((sum + (1 << (self.precision - 1))) >> self.precision).clamp(0, 255) as u8
    }
}

pub fn resize(image: &dyn Rows, size: Size, filter: Filter) -> Picture {
    let narrowed = resize_across(image, size[0], filter);
    if narrowed.size == size { narrowed } else { resize_down(&narrowed, size[1], filter) }
}

/// The most memory that [`resize`] takes, its result included.
pub fn resize_bytes([_, old_height]: Size, [width, height]: Size) -> u64 {
    ((old_height + height) * width * CHANNELS) as u64
}

fn resize_across(image: &dyn Rows, width: usize, filter: Filter) -> Picture {
    let [old_width, height] = image.size();
    let mixer = Mixer::new(old_width, width, filter);
    let mut pixels = vec![0; width * height * CHANNELS];
    let mut old = vec![[0; CHANNELS]; old_width];
    for (row, out) in pixels.chunks_exact_mut(width * CHANNELS).enumerate() {
        if width == old_width {
            image.read_row(row, out);
            continue;
        }
        image.read_row(row, old.as_flattened_mut());
        for (out, (first, weights)) in out.as_chunks_mut().0.iter_mut().zip(&mixer.taps) {
            let mut sums = [0; CHANNELS];
            for (pixel, &weight) in old[*first..].iter().zip(weights) {
                add_weighted(&mut sums, pixel, weight);
            }
            *out = sums.map(|sum| mixer.level(sum));
        }
    }
    Picture { size: [width, height], pixels }
}

fn resize_down(image: &Picture, height: usize, filter: Filter) -> Picture {
    let [width, old_height] = image.size;
    let mixer = Mixer::new(old_height, height, filter);
    let mut pixels = Vec::with_capacity(width * height * CHANNELS);
    let mut sums = vec![0; width * CHANNELS];
    for (first, weights) in &mixer.taps {
        sums.fill(0);
        for (row, &weight) in (*first..).zip(weights) {
            add_weighted(&mut sums, image.row(row), weight);
        }
        pixels.extend(sums.iter().map(|&sum| mixer.level(sum)));
    }
    Picture { size: [width, height], pixels }
}

#[inline(always)]
fn add_weighted(sums: &mut [i32], levels: &[u8], weight: i16) {
    for (sum, &level) in sums.iter_mut().zip(levels) {
        // The weights add up to about 2^22 at most, so this cannot wrap. It can be vectorised.
        *sum = sum.wrapping_add(i32::from(level) * i32::from(weight));
    }
}
