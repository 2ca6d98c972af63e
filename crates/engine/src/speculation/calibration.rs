//! How often a draft model's token is right, by the probability that the model gave it.

use kiln_program::TokenId;

const BINS: usize = 8;
/// How many tokens' worth of evidence the first guess counts for.
const PRIOR: f32 = 3.0;
/// What is left of a bin after each token in it.
const FADE: f32 = 0.99;

/// A drafted token, and the bin of its probability.
#[derive(Clone, Copy, Debug)]
pub(super) struct Guess {
    token: TokenId,
    bin: usize,
}

impl Guess {
    pub fn new(token: TokenId, logits: &[f32]) -> Self {
        let own = logits.get(token.index()).copied().unwrap_or(f32::MIN);
        // The rest add nothing, and most are among them.
        let near = logits.iter().filter(|&&logit| logit > own - 12.0);
        let probability = near.map(|logit| (logit - own).exp()).sum::<f32>().recip();
        Self { token, bin: ((probability * BINS as f32) as usize).min(BINS - 1) }
    }
}

#[derive(Debug, Default)]
pub(super) struct Calibration {
    right: [f32; BINS],
    all: [f32; BINS],
}

impl Calibration {
    pub fn chance(&self, Guess { bin, .. }: Guess) -> f32 {
        let first_guess = 0.5 + 0.5 * (bin as f32 + 0.5) / BINS as f32;
        (self.right[bin] + PRIOR * first_guess) / (self.all[bin] + PRIOR)
    }

    /// Compares a draft with what came in its place, up to its first miss.
    pub fn learn(&mut self, guesses: &[Guess], tokens: &[TokenId]) {
        for (&Guess { token, bin }, &came) in guesses.iter().zip(tokens) {
            self.right[bin] = FADE * self.right[bin] + f32::from(token == came);
            self.all[bin] = FADE * self.all[bin] + 1.0;
            if token != came {
                break;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sure_and_unsure_tokens_are_judged_apart() {
        let [sure, unsure] = [9.0, 0.1].map(|lead| Guess::new(TokenId(0), &[lead, 0.0, 0.0, 0.0]));
        let mut calibration = Calibration::default();
        for _ in 0..50 {
            calibration.learn(&[sure, unsure, sure], &[0, 1, 1].map(TokenId));
        }
        assert!(calibration.chance(sure) > 0.95 && calibration.chance(unsure) < 0.1);
    }
}
