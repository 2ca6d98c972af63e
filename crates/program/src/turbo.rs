//! TurboQuant: how a compressed cache encodes a head. Backends choose how the codes lie in memory.
//!
//! A head is padded with zeros to a multiple of [`GROUP`], its signs are flipped by a fixed table,
//! and a Walsh-Hadamard transform spreads its outliers. Each group is then an f16 scale times small
//! integer levels. The transform keeps dot products, so attention works on the levels: it rotates
//! the query once, and undoes the rotation once on the output.

use crate::{Cache, CachedValue, Pool};
use half::f16;
use std::fmt;
use std::str::FromStr;

/// Numbers that share a scale.
pub const GROUP: usize = 32;

/// Bit `i % 32` of word `i / 32 % 4` says whether number `i` of a head changes sign.
pub const SIGNS: [u32; 4] = [0x9e37_79b9, 0x7f4a_7c15, 0xf39c_c060, 0x5ced_c834];

/// How keys and values are stored.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum KvFormat {
    #[default]
    F16,
    /// Keys of 4, 5 or 8 bits, and values of 2, 3, 4 or 8.
    Turbo { key_bits: u8, value_bits: u8 },
}

impl FromStr for KvFormat {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match *text.as_bytes() {
            [b'f', b'1', b'6'] => Ok(Self::F16),
            [b'k', key @ (b'4' | b'5' | b'8'), b'v', value @ (b'2'..=b'4' | b'8')] => {
                Ok(Self::Turbo { key_bits: key - b'0', value_bits: value - b'0' })
            }
            _ => Err(format!(
                "`{text}` is no cache format: use f16, or kNvM with N in 4, 5, 8 and M in 2, 3, 4, 8"
            )),
        }
    }
}

impl fmt::Display for KvFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::F16 => f.write_str("f16"),
            Self::Turbo { key_bits, value_bits } => write!(f, "k{key_bits}v{value_bits}"),
        }
    }
}

/// How one cache is compressed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Codec {
    pub key_bits: u8,
    /// Equals `key_bits` where the value is a prefix of the key.
    pub value_bits: u8,
    /// A key's width, padded.
    pub width: usize,
    /// The transform works on runs of this many numbers: a power of two, and at least [`GROUP`].
    pub block: usize,
}

impl KvFormat {
    /// `None` if that cache stays in f16, as an indexer's and those that encoders write do.
    pub fn codec(self, cache: &Cache, pool: Pool) -> Option<Codec> {
        let (Self::Turbo { key_bits, value_bits }, Pool::Full | Pool::Window(_)) = (self, pool)
        else {
            return None;
        };
        let width = cache.key_width.next_multiple_of(GROUP);
        match cache.value {
            CachedValue::Separate => {
                Some(Codec { key_bits, value_bits, width, block: 1 << width.trailing_zeros() })
            }
            CachedValue::Absent => None,
            // The latent is a key too, so it gets 8 bits; and no block may cross its end.
            CachedValue::KeyPrefix(latent) => latent.is_multiple_of(GROUP).then(|| {
                let block = 1 << (width | latent).trailing_zeros();
                Codec { key_bits: 8, value_bits: 8, width, block }
            }),
        }
    }
}

impl Codec {
    /// Rotates a padded head, or a prefix of whole blocks.
    pub fn rotate(&self, head: &mut [f32]) {
        flip_signs(head);
        head.chunks_exact_mut(self.block).for_each(hadamard);
    }

    pub fn unrotate(&self, head: &mut [f32]) {
        head.chunks_exact_mut(self.block).for_each(hadamard);
        flip_signs(head);
    }
}

fn flip_signs(head: &mut [f32]) {
    for (index, number) in head.iter_mut().enumerate() {
        let flip = SIGNS[index / 32 % SIGNS.len()] >> (index % 32) & 1;
        *number = f32::from_bits(number.to_bits() ^ flip << 31);
    }
}

/// Orthonormal, and so its own inverse.
fn hadamard(block: &mut [f32]) {
    for stage in 0..block.len().ilog2() {
        for pair in block.chunks_exact_mut(2 << stage) {
            let (low, high) = pair.split_at_mut(1 << stage);
            for (a, b) in low.iter_mut().zip(high) {
                (*a, *b) = (*a + *b, *a - *b);
            }
        }
    }
    let scale = (block.len() as f32).sqrt().recip();
    block.iter_mut().for_each(|number| *number *= scale);
}

/// A level of this size stands for one standard deviation.
pub const LEVELS_PER_SIGMA: f32 = 38.0;

/// The Lloyd-Max centroids of a unit normal, times [`LEVELS_PER_SIGMA`], for 2 to 5 bits. They fit
/// a byte so that the CPU can look them up and multiply them as integers.
pub fn levels(bits: u8) -> &'static [i8] {
    match bits {
        2 => &[-57, -17, 17, 57],
        3 => &[-82, -51, -29, -9, 9, 29, 51, 82],
        4 => &[-104, -79, -61, -48, -36, -25, -15, -5, 5, 15, 25, 36, 48, 61, 79, 104],
        5 => &[
            -124, -102, -88, -77, -68, -60, -53, -46, -40, -34, -28, -23, -18, -13, -8, -3, 3, 8,
            13, 18, 23, 28, 34, 40, 46, 53, 60, 68, 77, 88, 102, 124,
        ],
        _ => panic!("{bits}-bit codes have no table"),
    }
}

/// The level of a code: from the table, or at 8 bits the code itself as a signed byte.
pub fn level(bits: u8, code: u8) -> i8 {
    if bits == 8 { code as i8 } else { levels(bits)[usize::from(code)] }
}

/// The multiples of a group's RMS that are tried as its standard deviation.
pub const SIGMA_TRIALS: [f32; 5] = [0.8, 0.9, 1.0, 1.1, 1.2];

/// Encodes a rotated group as a scale and codes.
///
/// At 8 bits the steps are uniform. Below that, the trial whose levels point closest to the group
/// wins, and the scale makes their projection on the group as long as the group. A least-squares
/// scale would shrink every score and every value a little.
pub fn encode(bits: u8, group: &[f32; GROUP]) -> (f16, [u8; GROUP]) {
    let stored = |scale: f32| f16::from_f32(scale.min(f16::MAX.to_f32()));
    if bits == 8 {
        let scale = stored(group.iter().fold(0.0, |peak: f32, x| peak.max(x.abs())) / 127.0);
        let per_step = if scale == f16::ZERO { 0.0 } else { scale.to_f32().recip() };
        let code = |x: f32| (x * per_step).round_ties_even().clamp(-127.0, 127.0) as i8 as u8;
        return (scale, group.map(code));
    }
    let energy: f32 = group.iter().map(|x| x * x).sum();
    let rms = (energy / GROUP as f32).sqrt().max(1e-20);
    let table = levels(bits);
    let (mut best, mut best_fit) = ((f16::ZERO, [0; GROUP]), 0.0);
    for trial in SIGMA_TRIALS {
        let scaled = group.map(|x| x * (LEVELS_PER_SIGMA / (trial * rms)));
        let mut codes = [0; GROUP];
        for pair in table.windows(2) {
            let border = 0.5 * (f32::from(pair[0]) + f32::from(pair[1]));
            codes.iter_mut().zip(scaled).for_each(|(code, x)| *code += u8::from(x > border));
        }
        let chosen = codes.map(|code| f32::from(table[usize::from(code)]));
        let along: f32 = chosen.iter().zip(group).map(|(level, x)| level * x).sum();
        let fit = along / chosen.iter().map(|level| level * level).sum::<f32>().sqrt();
        if fit > best_fit {
            (best, best_fit) = ((stored(energy / along), codes), fit);
        }
    }
    best
}
