//! How likely each token of a draft is to pass, from how one drafter's have done.

use crate::RequestId;
use kiln_program::MAX_TENTATIVE;
use std::collections::BTreeMap;

const SUREST: f32 = 0.97;

/// Tokens that passed, against how many were expected to.
#[derive(Clone, Copy, Debug, Default)]
struct Tally {
    accepted: f32,
    promised: f32,
}

impl Tally {
    /// What is left after each token or draft. It fades so that drafting is tried again.
    const FADE: f32 = 0.98;

    /// `prior` is how many tokens' worth of evidence the expectation counts for.
    fn trust(self, prior: f32) -> f32 {
        (self.accepted + prior) / (self.promised + prior)
    }

    fn fade(&mut self, times: f32) {
        *self = self.scaled(Self::FADE.powf(times));
    }

    /// The same record, with the weight of at most so many tokens.
    fn at_most(self, promised: f32) -> Self {
        self.scaled(promised / self.promised.max(promised))
    }

    fn scaled(self, factor: f32) -> Self {
        Self { accepted: self.accepted * factor, promised: self.promised * factor }
    }

    fn add(&mut self, promised: f32, passed: bool) {
        self.promised += promised;
        self.accepted += f32::from(passed);
    }
}

#[derive(Clone, Copy, Debug, Default)]
struct Record {
    tally: Tally,
    /// The drafter's confidence in the latest draft, and the history's length when last asked.
    confidence: f32,
    length: usize,
    /// The latest drafts of which nothing passed.
    failures: u32,
    /// Whether any of this request's own tokens has.
    has_passed: bool,
}

#[derive(Debug, Default)]
pub(super) struct Chances {
    /// Whether trying costs more than rows, so that it is done ever more rarely while it fails.
    backs_off: bool,
    requests: BTreeMap<RequestId, Record>,
    /// What a new request starts with, if trying costs: the last one's.
    inherited: Record,
    /// How each position does beside the first, over all requests.
    positions: [Tally; MAX_TENTATIVE],
}

impl Chances {
    const REQUEST_PRIOR: f32 = 2.0;
    const POSITION_PRIOR: f32 = 6.0;
    /// Enough that a few misses at a request's start do not stop a drafter that has been right.
    const INHERITED_TOKENS: f32 = 12.0;
    /// Of the wait between tries, which ends at some hundreds of tokens.
    const MOST_DOUBLINGS: u32 = 5;

    pub fn new(backs_off: bool) -> Self {
        Self { backs_off, ..Self::default() }
    }

    /// For each position, the chance that its token and all before it pass.
    pub fn of(
        &mut self,
        request: RequestId,
        confidence: f32,
        length: usize,
    ) -> [f32; MAX_TENTATIVE] {
        let record = self.requests.entry(request).or_insert(Record { length, ..self.inherited });
        let doublings = record.failures.saturating_sub(2).min(Self::MOST_DOUBLINGS);
        let slowness = if self.backs_off { 1 << doublings } else { 1 };
        record.tally.fade((length - record.length) as f32 / slowness as f32);
        (record.confidence, record.length) = (confidence, length);
        let (first, mut all) = (confidence * record.tally.trust(Self::REQUEST_PRIOR), 1.0);
        self.positions.map(|position| {
            all *= (first * position.trust(Self::POSITION_PRIOR)).min(SUREST);
            all
        })
    }

    pub fn record(&mut self, request: RequestId, drafted: usize, accepted: usize) {
        let Some(record) = self.requests.get_mut(&request) else { return };
        record.failures = if accepted == 0 { record.failures + 1 } else { 0 };
        record.has_passed |= accepted > 0;
        let first = (record.confidence * record.tally.trust(Self::REQUEST_PRIOR)).min(SUREST);
        self.positions.iter_mut().for_each(|position| position.fade(1.0));
        // The tokens after the first miss were never put to the test.
        for (index, position) in
            self.positions.iter_mut().enumerate().take(drafted.min(accepted + 1))
        {
            let promised = record.confidence * position.trust(Self::POSITION_PRIOR);
            record.tally.add(promised, index < accepted);
            if index > 0 {
                position.add(first, index < accepted);
            }
        }
    }

    pub fn forget(&mut self, request: RequestId) {
        if let Some(record) = self.requests.remove(&request).filter(|_| self.backs_off) {
            self.inherited = Record {
                tally: record.tally.at_most(Self::INHERITED_TOKENS),
                failures: if record.has_passed { 0 } else { record.failures },
                ..Record::default()
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_position_that_always_fails_is_written_off_alone() {
        let mut chances = Chances::new(true);
        for round in 0..100 {
            chances.of(RequestId(0), 0.8, 3 * round);
            chances.record(RequestId(0), 4, 2);
        }
        let [_, second, third, ..] = chances.of(RequestId(0), 0.8, 300);
        assert!(second > 0.75 && third < 0.2, "{second} and {third}");
    }

    #[test]
    fn a_drafter_that_keeps_failing_is_tried_rarely_but_never_given_up() {
        let mut chances = Chances::new(true);
        let is_tried = |&length: &usize| {
            let is_promising = chances.of(RequestId(0), 0.8, length)[0] > 0.3;
            is_promising.then(|| chances.record(RequestId(0), 1, 0)).is_some()
        };
        let tries: Vec<_> = (0..4000).filter(is_tried).collect();
        assert!(tries.partition_point(|&length| length < 500) <= 8, "{tries:?}");
        assert!(tries.last().is_some_and(|&length| length > 3600), "{tries:?}");
    }

    #[test]
    fn short_requests_share_their_failures_until_a_token_passes() {
        let mut chances = Chances::new(true);
        let mut tries_in_a_request = |accepted| {
            let is_tried = |&length: &usize| {
                let is_promising = chances.of(RequestId(0), 0.8, length)[0] > 0.3;
                is_promising.then(|| chances.record(RequestId(0), 1, accepted)).is_some()
            };
            let tries = (1000..1050).filter(is_tried).count();
            chances.forget(RequestId(0));
            tries
        };
        let failing: Vec<_> = (0..40).map(|_| tries_in_a_request(0)).collect();
        assert!(failing.iter().sum::<usize>() <= 16, "{failing:?}");
        let passing: Vec<_> = (0..12).map(|_| tries_in_a_request(1)).collect();
        assert_eq!(passing.last(), Some(&50), "{passing:?}");
    }

    #[test]
    fn a_drafter_that_has_been_right_outlasts_a_few_misses_in_the_next_request_but_not_many() {
        let mut chances = Chances::new(true);
        for round in 0..100 {
            chances.of(RequestId(0), 0.8, round);
            chances.record(RequestId(0), 1, usize::from(round % 5 > 0));
        }
        chances.forget(RequestId(0));
        let misses = |&length: &usize| {
            let is_promising = chances.of(RequestId(1), 0.8, length)[0] > 0.5;
            is_promising.then(|| chances.record(RequestId(1), 1, 0)).is_some()
        };
        let misses = (0..100).take_while(misses).count();
        assert!((8..=14).contains(&misses), "{misses}");
    }
}
