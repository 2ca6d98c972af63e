//! The samplers that no backend has. They work on a row that was read back.

use super::{COLDEST, Sampling};
use kiln_program::TokenId;
use kiln_program::pick::{BANNED, race_time};

/// The unit of `eta_cutoff` and `epsilon_cutoff`.
const CUTOFF_UNIT: f64 = 1e-4;

/// Whether the settings go beyond what [`kiln_program::pick::Sampling`] can say.
pub(super) fn are_needed(settings: &Sampling) -> bool {
    let s = settings;
    let off_at_zero = [
        s.dynatemp_max,
        s.nsigma,
        s.top_a,
        s.eta_cutoff,
        s.epsilon_cutoff,
        s.smoothing_factor,
        s.xtc_probability,
        s.skew,
    ];
    let order_matters = s.temperature != 1.0 && (s.top_p < 1.0 || s.min_p > 0.0);
    off_at_zero.iter().any(|&value| value != 0.0)
        || s.tfs < 1.0
        || s.typical_p < 1.0
        || s.mirostat_mode != 0
        || (s.temperature_last && order_matters)
}

#[derive(Clone, Copy, Debug)]
struct Candidate {
    token: TokenId,
    logit: f32,
    /// As of the latest [`Candidates::normalise`].
    probability: f64,
}

/// The tokens that are still in the running; never none.
#[derive(Debug)]
pub(super) struct Candidates(Vec<Candidate>);

impl Candidates {
    /// Applies every filter before Mirostat. `key` decides whether XTC applies.
    pub fn filtered(logits: &[f32], settings: &Sampling, key: [u32; 2]) -> Self {
        let allowed = (0..).zip(logits).filter(|&(_, &logit)| logit > 0.5 * BANNED);
        let candidate = |token, logit| Candidate { token: TokenId(token), logit, probability: 1.0 };
        let mut this = Self(allowed.map(|(t, &logit)| candidate(t, logit.min(-BANNED))).collect());
        if this.0.is_empty() {
            this.0.push(candidate(0, 0.0));
        }
        if !settings.temperature_last {
            this.temperature(settings);
        }
        this.truncate(settings);
        if settings.smoothing_factor > 0.0 {
            this.smooth(settings.smoothing_factor, settings.smoothing_curve);
        }
        // No token has this id, so the draw is independent of the sample.
        if (-race_time(key, u32::MAX)).exp() < settings.xtc_probability {
            this.exclude_top_choices(settings.xtc_threshold.into());
        }
        if settings.temperature_last {
            this.temperature(settings);
        }
        if settings.skew != 0.0 {
            this.skew(settings.skew.into());
        }
        this
    }

    /// Mirostat's cut, at a surprise of `limit` bits.
    pub fn limit_surprise(&mut self, limit: f32) {
        self.keep_from(|_| f64::from(-limit).exp2());
    }

    /// Samples by Gumbel-max as a backend, and returns the winner with its probability.
    pub fn gumbel_max(&mut self, key: [u32; 2]) -> (TokenId, f64) {
        let score = |(token, share): (TokenId, f64)| share / f64::from(race_time(key, token.0));
        let scored = self.distribution().map(|runner| (score(runner), runner));
        scored.max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, runner)| runner).unwrap_or_default()
    }

    pub fn distribution(&mut self) -> impl Iterator<Item = (TokenId, f64)> {
        self.normalise();
        self.0.iter().map(|candidate| (candidate.token, candidate.probability))
    }

    fn truncate(&mut self, settings: &Sampling) {
        if settings.nsigma > 0.0 {
            self.top_n_sigma(settings.nsigma.into());
        }
        if (1..self.0.len()).contains(&settings.top_k) {
            let by_logit = |a: &Candidate, b: &Candidate| b.logit.total_cmp(&a.logit);
            let cut = self.0.select_nth_unstable_by(settings.top_k - 1, by_logit).1.logit;
            self.0.retain(|candidate| candidate.logit >= cut);
        }
        if settings.top_p < 1.0 {
            self.keep_mass(settings.top_p.into(), |candidate| -candidate.probability);
        }
        if settings.top_a > 0.0 {
            self.keep_from(|this| f64::from(settings.top_a) * this.best().powi(2));
        }
        if settings.min_p > 0.0 {
            self.keep_from(|this| f64::from(settings.min_p) * this.best());
        }
        if settings.tfs < 1.0 {
            self.tail_free(settings.tfs.into());
        }
        if settings.eta_cutoff > 0.0 {
            let eta = f64::from(settings.eta_cutoff) * CUTOFF_UNIT;
            self.keep_from(|this| eta.min(eta.sqrt() * (-this.entropy()).exp()));
        }
        if settings.epsilon_cutoff > 0.0 {
            self.keep_from(|_| f64::from(settings.epsilon_cutoff) * CUTOFF_UNIT);
        }
        if settings.typical_p < 1.0 {
            self.normalise();
            let entropy = self.entropy();
            self.keep_mass(settings.typical_p.into(), |c| (-c.probability.ln() - entropy).abs());
        }
    }

    fn temperature(&mut self, settings: &Sampling) {
        let Sampling { mut temperature, dynatemp_min: min, dynatemp_max: max, .. } = *settings;
        if max > 0.0 && self.0.len() > 1 {
            self.normalise();
            let share = (self.entropy() / (self.0.len() as f64).ln()) as f32;
            temperature = min + (max - min) * share.abs().powf(settings.dynatemp_exponent);
        }
        self.move_logits(|below| below / temperature.max(COLDEST));
    }

    fn top_n_sigma(&mut self, sigmas: f64) {
        let logits = self.0.iter().map(|candidate| f64::from(candidate.logit));
        let count = self.0.len() as f64;
        let mean = logits.clone().sum::<f64>() / count;
        let variance = logits.map(|x| (x - mean).powi(2)).sum::<f64>() / (count - 1.0).max(1.0);
        let cut = f64::from(self.highest()) - sigmas * variance.sqrt();
        self.0.retain(|candidate| f64::from(candidate.logit) >= cut);
    }

    fn tail_free(&mut self, share: f64) {
        self.sort();
        let bend = |run: &[Candidate]| {
            (run[0].probability - 2.0 * run[1].probability + run[2].probability).abs()
        };
        let total: f64 = self.0.windows(3).map(bend).sum();
        if total > 0.0 {
            let mut passed = 0.0;
            let within = self.0.windows(3).take_while(|run| {
                passed += bend(run);
                passed <= share * total
            });
            // A second difference belongs to its middle token, so the first token has none.
            let kept = 1 + within.count();
            self.0.truncate(kept);
        }
    }

    fn smooth(&mut self, factor: f32, curve: f32) {
        self.move_logits(|below| {
            factor * below * below * (3.0 - curve + (curve - 1.0) * below) / 2.0
        });
    }

    fn exclude_top_choices(&mut self, threshold: f64) {
        self.normalise();
        let above = self.0.iter().filter(|candidate| candidate.probability >= threshold);
        if let Some(&last) = above.min_by(|a, b| a.probability.total_cmp(&b.probability)) {
            self.0.retain(|other| other.probability < threshold || other.token == last.token);
        }
    }

    fn skew(&mut self, skew: f64) {
        self.sort();
        let (mut cumulative, mut skewed) = (0.0, 0.0);
        for candidate in &mut self.0 {
            cumulative += candidate.probability;
            let before = std::mem::replace(&mut skewed, cumulative.powf(skew.exp()));
            candidate.logit = ((skewed - before).ln() as f32).max(BANNED);
        }
    }

    /// Keeps the best, and those whose probability reaches the floor.
    fn keep_from(&mut self, floor: impl FnOnce(&Self) -> f64) {
        self.normalise();
        let floor = floor(self).min(self.best());
        self.0.retain(|candidate| candidate.probability >= floor);
    }

    /// Keeps the lowest ranks until they hold that share of the probability. Ties stay together.
    fn keep_mass(&mut self, share: f64, rank: impl Fn(&Candidate) -> f64) {
        self.normalise();
        let mut ranked: Vec<_> = self.0.iter().map(|c| (rank(c), c.probability)).collect();
        // Bisecting by selection takes linear time, and a sort of the vocabulary milliseconds.
        let (mut rest, mut wanted) = (&mut ranked[..], share);
        while rest.len() > 1 {
            let middle = rest.len() / 2;
            rest.select_nth_unstable_by(middle, |a, b| a.0.total_cmp(&b.0));
            let (lower, upper) = rest.split_at_mut(middle);
            let mass: f64 = lower.iter().map(|&(_, probability)| probability).sum();
            (rest, wanted) = if mass >= wanted { (lower, wanted) } else { (upper, wanted - mass) };
        }
        let cut = rest[0].0;
        self.0.retain(|candidate| rank(candidate) <= cut);
    }

    /// Gives each logit a new distance below the highest.
    fn move_logits(&mut self, distance: impl Fn(f32) -> f32) {
        let highest = self.highest();
        for candidate in &mut self.0 {
            candidate.logit = (-distance(highest - candidate.logit)).max(BANNED);
        }
    }

    fn normalise(&mut self) {
        let highest = self.highest();
        self.0.iter_mut().for_each(|c| c.probability = (c.logit - highest).exp().into());
        let total: f64 = self.0.iter().map(|candidate| candidate.probability).sum();
        self.0.iter_mut().for_each(|candidate| candidate.probability /= total);
    }

    /// Normalises, and puts the most likely first.
    fn sort(&mut self) {
        self.normalise();
        self.0.sort_unstable_by(|a, b| b.logit.total_cmp(&a.logit).then(a.token.cmp(&b.token)));
    }

    fn highest(&self) -> f32 {
        self.0.iter().map(|candidate| candidate.logit).fold(f32::MIN, f32::max)
    }

    fn best(&self) -> f64 {
        self.0.iter().map(|candidate| candidate.probability).fold(0.0, f64::max)
    }

    fn entropy(&self) -> f64 {
        let possible = self.0.iter().map(|c| c.probability).filter(|&share| share > 0.0);
        possible.map(|share| -share * share.ln()).sum()
    }
}
