//! What speculation costs: first estimated from the backend's kind and the model's weights, and
//! then timed in the steps that the engine runs anyway.

use kiln_program::op::Op;
use kiln_program::{Network, Program, ProgramId};
use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

/// On a CPU, multiplying a row by a weight takes about this share of the time to fetch a byte.
const CPU_ROW_PER_BYTE: f32 = 0.25;

/// Each row also has attention and logits of its own, whatever the weights.
const LEAST_CPU_ROW: f32 = 0.25;

/// On an H200, five rows take 1.8 times as long as one in f32, which is how a Mac multiplies them.
const GPU_ROW: f32 = 0.2;
const GPU_STALL: f32 = 0.2;

/// Rows come to share their experts, and to fill wider kernels.
const DEAREST_ROW: f32 = 0.45;

/// A drafter is tried even if its size says that it cannot pay.
const DEAREST_PASS: f32 = 0.2;

/// What has not been timed is priced at this share of its estimate, so that it gets tried.
const OPTIMISM: f32 = 0.5;

/// The median of a few timings counts.
const FEWEST_TIMINGS: usize = 3;
const MOST_TIMINGS: usize = 7;

/// For how many steps after the last. A GPU's first steps take up to four times as long, and what
/// seems dear is not run again. So drafting's first timings end early, and later ones ever later.
const SHORTEST_LIFETIME: u64 = 32;
const LONGEST_LIFETIME: u64 = 512;

/// If drafts seem to make a step this cheap, the plain one was timed in worse conditions, and
/// nothing would end the drafting. It is then timed again, after the shortest lifetime.
const TOO_CHEAP: f32 = 0.9;

/// What one row reads: all of a dense matrix, and only its own experts.
#[derive(Default)]
struct Reading {
    weights: f32,
    bytes: f32,
    expert_bytes: f32,
}

impl Reading {
    fn of(program: &Program) -> Self {
        let mut read = Self { bytes: f32::MIN_POSITIVE, ..Self::default() };
        for node in &program.nodes {
            let (share, routed) = match &node.op {
                Op::Embed(_) | Op::EmbedNgrams(_) => continue,
                Op::ExpertLinear(op) => (op.chosen() as f32 / op.experts as f32, 1.0),
                _ => (1.0, 0.0),
            };
            for matrix in node.op.matrices() {
                read.weights += share * (matrix.rows() * matrix.columns()) as f32;
                read.bytes += share * matrix.bytes() as f32;
                read.expert_bytes += routed * share * matrix.bytes() as f32;
            }
        }
        read
    }
}

/// A step of a drafter's program, as a share of one of the target's decoder.
pub(super) fn pass_cost(program: &Program, target: &Network) -> f32 {
    let decoder = Reading::of(target.program(ProgramId::DECODER));
    (Reading::of(program).bytes / decoder.bytes).min(DEAREST_PASS)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Work {
    /// A step that checks up to so many drafted tokens for each sequence, on average.
    Step(usize),
    /// One pass of that drafter.
    Pass(usize),
}

#[derive(Debug)]
struct Timings {
    /// Seconds over the estimate.
    latest: VecDeque<f32>,
    median: f32,
    taken_at: u64,
    lifetime: u64,
}

impl Timings {
    fn new(work: Work, now: u64) -> Self {
        let lifetime = if work == Work::Step(0) { LONGEST_LIFETIME } else { SHORTEST_LIFETIME };
        Self { latest: VecDeque::new(), median: 0.0, taken_at: now, lifetime }
    }

    fn is_fresh(&self, now: u64) -> bool {
        now < self.taken_at + self.lifetime
    }

    fn add(&mut self, ratio: f32, now: u64) {
        if !self.is_fresh(now) {
            self.latest.clear();
            self.lifetime = LONGEST_LIFETIME.min(2 * self.lifetime);
        }
        self.latest.truncate(MOST_TIMINGS - 1);
        self.latest.push_front(ratio.max(f32::MIN_POSITIVE));
        let mut sorted = Vec::from(self.latest.clone());
        sorted.sort_by(f32::total_cmp);
        (self.median, self.taken_at) = (sorted[(sorted.len() - 1) / 2], now);
    }
}

/// All prices are shares of the estimated time of a step with one row.
#[derive(Debug)]
pub(super) struct Prices {
    /// One more row in a step.
    row: f32,
    /// Waiting for a step's tokens before submitting the next.
    stall: f32,
    /// By the logarithm of the sequences.
    timings: BTreeMap<(u32, Work), Timings>,
    timed_steps: u64,
}

impl Prices {
    pub fn new(network: &Network, runs_ahead: bool) -> Self {
        let Reading { weights, bytes, expert_bytes } =
            Reading::of(network.program(ProgramId::DECODER));
        let cpu_row = (CPU_ROW_PER_BYTE * weights / bytes).max(LEAST_CPU_ROW);
        let (row, stall) = if runs_ahead { (GPU_ROW, GPU_STALL) } else { (cpu_row, 0.0) };
        Self::estimated((row + expert_bytes / bytes).min(DEAREST_ROW), stall)
    }

    fn estimated(row: f32, stall: f32) -> Self {
        Self { row, stall, timings: BTreeMap::new(), timed_steps: 0 }
    }

    /// A step of so many sequences, which checks so many drafted tokens in all.
    pub fn step(&self, sequences: usize, drafted: usize) -> f32 {
        let (estimate, length) = (self.estimate(sequences, drafted), drafted.div_ceil(sequences));
        let timed = |length| Some((length, self.correction(sequences, Work::Step(length))?));
        match (0..=length).rev().find_map(timed) {
            Some((shorter, correction)) if shorter < length => {
                let below = self.estimate(sequences, shorter * sequences);
                below * correction + OPTIMISM * (estimate - below)
            }
            Some((_, correction)) => estimate * correction,
            None => estimate,
        }
    }

    /// One pass of a drafter whose own guess is that `share` of a plain step.
    pub fn pass(&self, sequences: usize, drafter: usize, share: f32) -> f32 {
        self.estimate(sequences, 0)
            * self.correction(sequences, Work::Pass(drafter)).unwrap_or(share)
    }

    /// Whether a plain step, which all else is compared with, has been timed lately.
    pub fn knows_plain_step(&self, sequences: usize) -> bool {
        self.timed(sequences, Work::Step(0)).is_some()
    }

    pub fn time_step(&mut self, sequences: usize, drafted: usize, time: Duration) {
        self.timed_steps += 1;
        let work = Work::Step(drafted.div_ceil(sequences));
        self.add(sequences, work, time.as_secs_f32() / self.estimate(sequences, drafted));
        if self.step(sequences, drafted) < TOO_CHEAP * self.step(sequences, 0) {
            let (plain, now) = ((sequences.ilog2(), Work::Step(0)), self.timed_steps);
            self.timings.retain(|&key, it| key != plain || now < it.taken_at + SHORTEST_LIFETIME);
        }
    }

    pub fn time_pass(&mut self, sequences: usize, drafter: usize, time: Duration) {
        self.add(sequences, Work::Pass(drafter), time.as_secs_f32() / self.estimate(sequences, 0));
    }

    fn estimate(&self, sequences: usize, drafted: usize) -> f32 {
        1.0 + self.row * (sequences + drafted - 1) as f32
            + if drafted > 0 { self.stall } else { 0.0 }
    }

    fn correction(&self, sequences: usize, work: Work) -> Option<f32> {
        Some(self.timed(sequences, work)? / self.timed(sequences, Work::Step(0))?)
    }

    fn timed(&self, sequences: usize, work: Work) -> Option<f32> {
        let timings = self.timings.get(&(sequences.ilog2(), work))?;
        let counts = timings.is_fresh(self.timed_steps) && timings.latest.len() >= FEWEST_TIMINGS;
        counts.then_some(timings.median)
    }

    fn add(&mut self, sequences: usize, work: Work, ratio: f32) {
        let (entry, now) = (self.timings.entry((sequences.ilog2(), work)), self.timed_steps);
        entry.or_insert_with(|| Timings::new(work, now)).add(ratio, now);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timings_replace_the_estimate_until_they_are_old() {
        let mut prices = Prices::estimated(0.2, 0.2);
        let is_near = |found: f32, expected: f32| (found - expected).abs() < 1e-3;
        assert!(is_near(prices.step(1, 3), 1.8));
        for (drafted, milliseconds) in [(0, [10, 90, 10]), (3, [12, 12, 70])] {
            for time in milliseconds {
                prices.time_step(1, drafted, Duration::from_millis(time));
            }
        }
        assert!(is_near(prices.step(1, 3), 1.2) && is_near(prices.step(1, 4), 1.3));
        assert!(!prices.knows_plain_step(2));
        (0..LONGEST_LIFETIME).for_each(|_| prices.time_step(1, 0, Duration::from_millis(10)));
        assert!(is_near(prices.step(1, 3), 1.4));
    }

    #[test]
    fn a_plain_step_that_seems_slower_than_one_with_drafts_is_timed_again() {
        let is_trusted = |plain| {
            let mut prices = Prices::estimated(0.2, 0.2);
            (0..3).for_each(|_| prices.time_step(1, 0, Duration::from_millis(plain)));
            (0..40).for_each(|_| prices.time_step(1, 2, Duration::from_millis(14)));
            prices.knows_plain_step(1)
        };
        assert_eq!([10, 14, 20].map(is_trusted), [true, true, false]);
    }

    #[test]
    fn a_length_that_seemed_dear_is_timed_again_soon_and_then_ever_later() {
        for length_in_use in [0, 1] {
            let mut prices = Prices::estimated(0.2, 0.2);
            let milliseconds = Duration::from_millis;
            let waits = [(); 6].map(|()| {
                (0..FEWEST_TIMINGS).for_each(|_| prices.time_step(1, 0, milliseconds(10)));
                for _ in 0..FEWEST_TIMINGS {
                    prices.time_step(1, 3, milliseconds(90));
                    prices.time_pass(1, 0, milliseconds(50));
                }
                let mut steps = 0;
                while prices.step(1, 3) > 2.0 || prices.pass(1, 0, 0.1) > 0.2 {
                    // Without a plain step now and then, no timing would count.
                    let drafted = if steps % 100 == 99 { 0 } else { length_in_use };
                    prices.time_step(1, drafted, milliseconds(10 + 2 * drafted as u64));
                    steps += 1;
                }
                steps
            });
            assert_eq!(waits, [32, 64, 128, 256, 512, 512], "beside {length_in_use}");
        }
    }
}
