//! The numbers and sampling requests of a probe's steps.

use kiln_program::Random;
use kiln_program::pick::{Edit, Pick, Sampling, most_likely, noise_key};

/// Of attention's scores, as in the op cases.
pub const SCORE_DEVIATION: f32 = 2.0;
/// So far above the others that the results so far must be rescaled.
const LATE_SCORE: f32 = 14.0;
pub const PICK_KINDS: usize = 9;

/// How an input's numbers are drawn.
#[derive(Clone, Copy)]
pub enum Draw {
    Centred {
        deviation: f32,
    },
    /// With a mean, and with some rows past the range of f16 and some as small as a norm's epsilon.
    /// Some end in an outlier.
    Uneven,
    /// Choices among so many, and then their weights.
    Experts(usize),
    /// Scores to select from. In every other row many tie.
    Scores,
    /// Token ids less a separator, which is among them.
    Tokens,
    /// Heads of that width and size, of which some lean towards their own token's key, the last
    /// that they see. `keys` is the index of that input.
    Queries {
        keys: usize,
        width: usize,
        size: f32,
    },
}

impl Draw {
    pub const fn centred(deviation: f32) -> Self {
        Self::Centred { deviation }
    }

    /// `earlier` are the step's inputs before this one.
    pub fn rows(self, shape: [usize; 2], earlier: &[Vec<f32>], random: &mut Random) -> Vec<f32> {
        let [rows, columns] = shape;
        let number = |index: usize| match self {
            Self::Centred { deviation } => random.centred(deviation),
            Self::Uneven if (index + 1) % (4 * columns) == 3 * columns => 1e6,
            Self::Uneven => {
                (1.0 + random.centred(2.0)) * [1.0, 1e5, 1.0, 1e-3][index / columns % 4]
            }
            Self::Experts(count) if index % columns < columns / 2 => random.below(count) as f32,
            Self::Experts(_) => random.centred(0.5),
            Self::Scores if (index / columns).is_multiple_of(2) => random.centred(1.0),
            Self::Scores => random.below(9) as f32 - 7.0,
            Self::Tokens => (random.below(3) * random.below(1 << 17)) as f32,
            Self::Queries { size, .. } => random.centred(size),
        };
        let mut numbers: Vec<f32> = (0..rows * columns).map(number).collect();
        if let Self::Queries { keys, width, size } = self {
            let group = numbers.len() / earlier[keys].len();
            for (head, query) in numbers.chunks_mut(width).enumerate().step_by(3) {
                lean(query, &earlier[keys][head / group * width..][..width], size);
            }
        }
        numbers
    }
}

fn lean(query: &mut [f32], key: &[f32], size: f32) {
    let width = key.len() as f32;
    let key_size = (key.iter().map(|x| x * x).sum::<f32>() / width).sqrt();
    let cosine = (LATE_SCORE / SCORE_DEVIATION / width.sqrt()).min(1.0);
    for (number, key) in query.iter_mut().zip(key) {
        *number = cosine * size * key / key_size + (1.0 - cosine * cosine).sqrt() * *number;
    }
}

/// Each kind of request is so tight that the token changes if its edit or filter is wrong.
/// `threads` are those of the kernel.
pub fn pick(kind: usize, logits: &[f32], threads: usize, random: &mut Random) -> Pick {
    let key = noise_key(random.bits(), 0);
    let sample = |temperature, top_k: usize, top_p, min_p| Pick {
        sampling: Some(Sampling { temperature, top_k: top_k as u32, top_p, min_p, key }),
        ..Pick::default()
    };
    let edited = |token, penalty, offset| Pick {
        edits: vec![Edit { token, penalty, offset }],
        return_logits: true,
        ..Pick::default()
    };
    let worst = most_likely(&Vec::from_iter(logits.iter().map(|logit| -logit)));
    let (best, lowest) = (most_likely(logits), logits[worst.index()]);
    let mask = (0..logits.len().div_ceil(32)).map(|_| (random.bits() & random.bits()) as u32 | 1);
    match kind % PICK_KINDS {
        0 => edited(best, 2.0, 0.0),
        1 => edited(worst, 3.0, -3.0 * lowest),
        2 => edited(worst, 1.0, -3.0 * lowest),
        3 => Pick { allowed: Some(mask.collect()), ..Pick::default() },
        4 => sample(1.0, 0, 1.0, 0.0),
        5 => sample(50.0, 3, 1.0, 0.0),
        // More than the kernel's list holds.
        6 => sample(50.0, 2 * threads + 1, 1.0, 0.0),
        7 => sample(5.0, 0, 0.1, 0.0),
        _ => sample(5.0, 0, 1.0, 0.9),
    }
}
