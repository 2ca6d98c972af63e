//! Choosing a token, as [`kiln_program::pick`] defines it, in a few vector passes over the logits.

use super::math::{exp, highest, padded};
use crate::simd::Simd;
use kiln_program::TokenId;
use kiln_program::pick::{BANNED, HOPELESS_NATS, Sampling, race_draw, race_time};

/// Tokens that are tested together before any of them is looked at alone.
const RUN: usize = 64;

/// An infinity or a NaN anywhere reaches the sum.
#[inline(always)]
pub fn all_finite<S: Simd>(simd: S, logits: &[f32]) -> bool {
    super::rows::total::<S, false>(simd, logits).is_finite()
}

/// The first of the highest logits.
#[inline(always)]
pub fn most_likely<S: Simd>(simd: S, logits: &[f32]) -> TokenId {
    const LONG_RUN: usize = 16 * RUN;
    let (mut best_start, mut best) = (0, f32::NEG_INFINITY);
    for (index, run) in logits.chunks(LONG_RUN).enumerate() {
        let peak = highest(simd, run);
        if peak > best {
            (best_start, best) = (index * LONG_RUN, peak);
        }
    }
    let offset = logits[best_start..].iter().position(|&logit| logit >= best);
    TokenId((best_start + offset.unwrap_or(0)) as u32)
}

/// Samples from adjusted logits, which it overwrites. `scratch` is as long as they are.
#[inline(always)]
pub fn sample<S: Simd>(
    simd: S,
    sampling: &Sampling,
    logits: &mut [f32],
    scratch: &mut [f32],
) -> TokenId {
    let best = most_likely(simd, logits);
    let peak = logits[best.index()];
    let mut floor = (peak - HOPELESS_NATS * sampling.temperature).max(0.5 * BANNED);
    if (1..logits.len()).contains(&(sampling.top_k as usize)) {
        floor = top_k_floor(simd, logits, sampling.top_k as usize, floor, scratch);
    }
    weigh(simd, logits, peak, floor, sampling.temperature);
    let weights = &*logits;
    let limited = sampling.top_p < 1.0;
    let nucleus = if limited { f64::from(sampling.top_p) * mass(simd, weights, 0.0) } else { 0.0 };

    // A winner outside the nucleus rules out everything as unlikely, and the rest race again.
    let mut lightest = sampling.min_p.max(f32::MIN_POSITIVE);
    while let Some(winner) = race(simd, weights, lightest, sampling.key) {
        lightest = weights[winner].next_up();
        let heavier = if limited { mass(simd, weights, lightest) } else { 0.0 };
        if heavier == 0.0 || heavier < nucleus {
            return TokenId(winner as u32);
        }
    }
    best
}

/// The `count`th highest logit, or `floor` if that is higher.
#[inline(always)]
fn top_k_floor<S: Simd>(
    simd: S,
    logits: &[f32],
    count: usize,
    mut floor: f32,
    leaders: &mut [f32],
) -> f32 {
    let cut =
        |leaders: &mut [f32]| *leaders.select_nth_unstable_by(count - 1, |a, b| b.total_cmp(a)).1;
    let mut held = 0;
    for run in logits.chunks(RUN) {
        if highest(simd, run) <= floor {
            continue;
        }
        for &logit in run.iter().filter(|&&logit| logit > floor) {
            leaders[held] = logit;
            held += 1;
        }
        if held >= 2 * count {
            (floor, held) = (cut(&mut leaders[..held]), count);
        }
    }
    if held >= count { cut(&mut leaders[..held]) } else { floor }
}

/// Turns logits into probabilities relative to the best one's, and those below `floor` into zero.
#[inline(always)]
fn weigh<S: Simd>(simd: S, logits: &mut [f32], peak: f32, floor: f32, temperature: f32) {
    for run in logits.chunks_mut(RUN) {
        if highest(simd, run) < floor {
            run.fill(0.0);
            continue;
        }
        for logit in run.iter_mut() {
            *logit = if *logit >= floor { (*logit - peak) / temperature } else { BANNED };
        }
        let (vectors, rest) = run.as_chunks_mut();
        let mut last = padded(rest, 0.0);
        for vector in vectors.iter_mut().chain((!rest.is_empty()).then_some(&mut last)) {
            let weights = exp(simd, simd.load(vector));
            simd.store(vector, weights);
        }
        rest.copy_from_slice(&last[..rest.len()]);
    }
}

/// The sum of the weights from `lightest` up.
#[inline(always)]
fn mass<S: Simd>(simd: S, weights: &[f32], lightest: f32) -> f64 {
    let mut mass = 0.0;
    for run in weights.chunks(RUN) {
        let mut kept = [0.0; RUN];
        for (kept, &weight) in kept.iter_mut().zip(run) {
            *kept = if weight >= lightest { weight } else { 0.0 };
        }
        mass += f64::from(super::rows::total::<S, false>(simd, &kept));
    }
    mass
}

/// The winner among the tokens that weigh `lightest` or more.
#[inline(always)]
fn race<S: Simd>(simd: S, weights: &[f32], lightest: f32, key: [u32; 2]) -> Option<usize> {
    let (mut leader, mut lead) = (None, 0.0);
    for (index, run) in weights.chunks(RUN).enumerate() {
        if highest(simd, run) < lightest {
            continue;
        }
        // The draw bounds the time, which spares most tokens the logarithm.
        let mut margins = [0.0; RUN];
        for (offset, (margin, weight)) in margins.iter_mut().zip(run).enumerate() {
            *margin = weight - lead * race_draw(key, (index * RUN + offset) as u32);
        }
        if highest(simd, &margins) <= 0.0 {
            continue;
        }
        for (token, (&weight, margin)) in (index * RUN..).zip(run.iter().zip(margins)) {
            if margin > 0.0 && weight >= lightest {
                let score = weight / race_time(key, token as u32);
                if score > lead {
                    (leader, lead) = (Some(token), score);
                }
            }
        }
    }
    leader
}
