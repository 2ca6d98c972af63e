//! The sampling settings of a request.

/// Bounds the time that a search for repeats takes from other requests.
const LONGEST_NGRAM: usize = 256;

/// How each token is chosen. The default samples from the model's own distribution.
///
/// The names are Aphrodite's, and the fields apply in the order in which they are listed, each to
/// what the one before left. A filter never removes the last token.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Sampling {
    /// Token ids, and what to add to their logits.
    pub logit_bias: Vec<(u32, f32)>,
    /// DRY: a token that would extend a repeat of `n` tokens, where `n` is at least
    /// `dry_allowed_length`, loses `dry_multiplier * dry_base ^ (n - dry_allowed_length)`.
    /// 0 is off.
    pub dry_multiplier: f32,
    /// At least 1; 1.75 by default.
    pub dry_base: f32,
    /// 2 by default.
    pub dry_allowed_length: usize,
    /// Token ids that no repeat can contain.
    pub dry_sequence_breaker_ids: Vec<u32>,
    /// How many of the latest tokens DRY searches. 0 is all, the prompt included.
    pub dry_range: usize,
    /// Divides the positive logits, and multiplies the negative ones, of the tokens in the prompt
    /// and the reply. 1 is off.
    pub repetition_penalty: f32,
    /// Subtracted from a token's logit for each time that it is in the reply. From -2 to 2.
    pub frequency_penalty: f32,
    /// Subtracted once from the logit of each token in the reply. From -2 to 2.
    pub presence_penalty: f32,
    /// Bans a token that would repeat a run of this many tokens of the prompt or reply. Up to
    /// 256; 0 is off.
    pub no_repeat_ngram_size: usize,
    /// Divides the logits. 0 takes the most likely token, and skips all that follows.
    pub temperature: f32,
    /// With `dynatemp_max` above 0, the temperature is `min + (max - min) * h ^ exponent`, where
    /// `h` is the entropy as a share of the most that it could be.
    pub dynatemp_min: f32,
    /// See `dynatemp_min`. 0 is off.
    pub dynatemp_max: f32,
    /// See `dynatemp_min`. 1 by default.
    pub dynatemp_exponent: f32,
    /// Applies the temperature after XTC instead.
    pub temperature_last: bool,
    /// Keeps the logits within this many standard deviations of the highest. 0 is off.
    pub nsigma: f32,
    /// Keeps this many of the most likely tokens, and any tied with them. 0 is off.
    pub top_k: usize,
    /// Keeps the fewest most likely tokens that hold this share of the probability. 1 is off.
    pub top_p: f32,
    /// Keeps probabilities of at least this times the square of the highest. 0 is off.
    pub top_a: f32,
    /// Keeps probabilities of at least this times the highest. 0 is off.
    pub min_p: f32,
    /// Tail-free sampling: cuts the sorted probabilities where this share of their curvature has
    /// passed. 1 is off.
    pub tfs: f32,
    /// Keeps probabilities of at least `min(eta, sqrt(eta) * exp(-entropy))`. In units of 0.0001,
    /// up to 1000; 0 is off.
    pub eta_cutoff: f32,
    /// Keeps probabilities of at least this. In units of 0.0001, up to 1000; 0 is off.
    pub epsilon_cutoff: f32,
    /// Keeps the tokens whose surprise is nearest the entropy, until they hold this share of the
    /// probability. 1 is off.
    pub typical_p: f32,
    /// Quadratic smoothing: a logit that is `d` below the highest moves to
    /// `factor * ((3 - curve) * d² + (curve - 1) * d³) / 2` below it. 0 is off.
    pub smoothing_factor: f32,
    /// See `smoothing_factor`. At least 1, which is the default.
    pub smoothing_curve: f32,
    /// XTC: of the tokens with at least this probability, all but the least likely are removed.
    /// 0.1 by default.
    pub xtc_threshold: f32,
    /// How often XTC applies. 0 is off.
    pub xtc_probability: f32,
    /// Raises the cumulative probabilities, most likely token first, to the power `exp(skew)`.
    /// Above 0 it favours less likely tokens.
    pub skew: f32,
    /// 2 turns on Mirostat 2, which drops the tokens whose surprise is above a moving limit.
    /// 0 is off.
    pub mirostat_mode: u32,
    /// The surprise that Mirostat aims for, in bits. 5 by default.
    pub mirostat_tau: f32,
    /// How fast Mirostat's limit moves. 0.1 by default.
    pub mirostat_eta: f32,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logit_bias: Vec::new(),
            dry_multiplier: 0.0,
            dry_base: 1.75,
            dry_allowed_length: 2,
            dry_sequence_breaker_ids: Vec::new(),
            dry_range: 0,
            repetition_penalty: 1.0,
            frequency_penalty: 0.0,
            presence_penalty: 0.0,
            no_repeat_ngram_size: 0,
            temperature: 1.0,
            dynatemp_min: 0.0,
            dynatemp_max: 0.0,
            dynatemp_exponent: 1.0,
            temperature_last: false,
            nsigma: 0.0,
            top_k: 0,
            top_p: 1.0,
            top_a: 0.0,
            min_p: 0.0,
            tfs: 1.0,
            eta_cutoff: 0.0,
            epsilon_cutoff: 0.0,
            typical_p: 1.0,
            smoothing_factor: 0.0,
            smoothing_curve: 1.0,
            xtc_threshold: 0.1,
            xtc_probability: 0.0,
            skew: 0.0,
            mirostat_mode: 0,
            mirostat_tau: 5.0,
            mirostat_eta: 0.1,
        }
    }
}

/// A sampling setting that is out of range.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{field} must be {expected}")]
#[non_exhaustive]
pub struct InvalidSampling {
    /// The name of the field of [`Sampling`].
    pub field: &'static str,
    /// The values that it takes, in words.
    pub expected: String,
}

impl Sampling {
    /// Always takes the most likely token.
    pub fn greedy() -> Self {
        Self { temperature: 0.0, ..Self::default() }
    }

    /// Checks every range. Token ids are checked when a request is submitted.
    pub fn validate(&self) -> Result<(), InvalidSampling> {
        macro_rules! ranges {
            ($($field:ident: $range:expr,)*) => {
                [$((stringify!($field), self.$field, $range),)*]
            };
        }
        let ranges = ranges! {
            dry_multiplier: 0.0..=100.0,
            dry_base: 1.0..=100.0,
            repetition_penalty: 0.01..=100.0,
            frequency_penalty: -2.0..=2.0,
            presence_penalty: -2.0..=2.0,
            temperature: 0.0..=100.0,
            dynatemp_max: 0.0..=100.0,
            dynatemp_min: 0.0..=self.dynatemp_max,
            dynatemp_exponent: 0.0..=100.0,
            nsigma: 0.0..=100.0,
            top_p: 0.0..=1.0,
            top_a: 0.0..=100.0,
            min_p: 0.0..=1.0,
            tfs: 0.0..=1.0,
            eta_cutoff: 0.0..=1000.0,
            epsilon_cutoff: 0.0..=1000.0,
            typical_p: 0.0..=1.0,
            smoothing_factor: 0.0..=100.0,
            smoothing_curve: 1.0..=100.0,
            xtc_threshold: 0.0..=1.0,
            xtc_probability: 0.0..=1.0,
            skew: -10.0..=10.0,
            mirostat_tau: 0.0..=100.0,
            mirostat_eta: 0.0..=10.0,
        };
        let biases = self.logit_bias.iter().map(|&(_, bias)| ("logit_bias", bias, -100.0..=100.0));
        for (field, value, range) in ranges.into_iter().chain(biases) {
            if !range.contains(&value) {
                let expected = format!("from {} to {}", range.start(), range.end());
                return Err(InvalidSampling { field, expected });
            }
        }
        if self.no_repeat_ngram_size > LONGEST_NGRAM {
            let expected = format!("at most {LONGEST_NGRAM}");
            return Err(InvalidSampling { field: "no_repeat_ngram_size", expected });
        }
        match self.mirostat_mode {
            0 | 2 => Ok(()),
            _ => Err(InvalidSampling { field: "mirostat_mode", expected: "0 or 2".into() }),
        }
    }
}
