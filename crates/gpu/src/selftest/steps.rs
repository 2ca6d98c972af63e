//! Steps that take a probe through each of its kernels.

use super::probe::{ENTRIES, MOST_REACH, Probe, VOCABULARY};
use crate::registry::Tuning;
use kiln_program::op::Op;
use kiln_program::pick::{Edit, Pick, Sampling, noise_key};
use kiln_program::{
    Capacity, Limits, PAGE_TOKENS, PageId, Random, Recurrence, Sequence, SlotId, Space, Step,
    Token, TokenId,
};
use std::collections::BTreeSet;

/// The steps of a probe, as the rows of up to two sequences.
pub struct Script {
    steps: Vec<Vec<usize>>,
    pub limits: Limits,
    pub capacity: Capacity,
}

impl Script {
    /// No step has more rows than `real` allows, so that no further kernel is compiled.
    pub fn new(probe: &Probe, tuning: &Tuning, real: &Limits, most_rows: usize) -> Self {
        let network = &probe.network;
        let multiplies =
            network.programs[0].nodes.iter().any(|node| !node.op.matrices().is_empty());
        let mut steps = if !network.caches.is_empty() || !network.states.is_empty() {
            vec![vec![MOST_REACH.min(most_rows.saturating_sub(3)).max(1), 3], vec![1, 2], vec![1]]
        } else if let Some((routing, experts)) = probe.routing {
            vec![vec![1], vec![tuning.rows_per_expert * experts / (routing.width / 2) + 2]]
        } else if multiplies {
            let matvecs = tuning.matvec.iter().chain(&tuning.half_matvec);
            let matmuls = tuning.matmul.iter().rev().skip(1).map(|matmul| matmul.tokens);
            // Each kernel serves from one row past the count of the one before.
            let counts = matvecs.map(|matvec| matvec.tokens).chain(matmuls).chain([0]);
            BTreeSet::from_iter(counts).into_iter().map(|count| vec![count + 1]).collect()
        } else {
            vec![vec![6]]
        };
        let rows = |step: &Vec<usize>| step.iter().sum::<usize>();
        steps.retain(|step| rows(step) <= most_rows);
        if steps.is_empty() {
            steps.push(vec![1]);
        }
        let step_rows = steps.iter().map(rows).max().unwrap_or(1);
        let context = steps.iter().map(rows).sum::<usize>().max(MOST_REACH);
        let limits = Limits {
            step_rows,
            output_rows: step_rows,
            sequences: 2,
            context,
            kv_format: probe.kv_format,
            drafts: real.drafts,
        };
        let pages = vec![2 * context.div_ceil(PAGE_TOKENS); network.pools.len()];
        Self { steps, limits, capacity: Capacity { pages, slots: 2, media_rows: step_rows } }
    }

    pub fn steps(&self, probe: &Probe) -> Vec<(Step, Vec<Pick>)> {
        let mut random = Random::named(probe.name);
        let mut contexts = [0; 2];
        let mut make = |spans: &Vec<usize>| {
            let mut step = Step::default();
            for (index, &rows) in spans.iter().enumerate() {
                let first = step.positions.len();
                step.sequences.push(self.sequence(index, first..first + rows, contexts[index]));
                let positions = (contexts[index]..).take(rows).map(|p| [(p % ENTRIES) as u32; 3]);
                step.positions.extend(positions);
                contexts[index] += rows;
            }
            let picks = fill(probe, &mut step, &mut random);
            (step, picks)
        };
        self.steps.iter().map(&mut make).collect()
    }

    fn sequence(&self, index: usize, rows: std::ops::Range<usize>, context: usize) -> Sequence {
        let pages = |&count: &usize| (index as u32..count as u32).step_by(2).map(PageId).collect();
        let (slot, drafted) = (SlotId(index as u32), usize::from(self.limits.drafts));
        let recurrence = Recurrence {
            source: (context > 0).then_some(slot),
            destination: slot,
            replay: drafted.min(context),
            tentative: drafted,
        };
        let pages = self.capacity.pages.iter().map(pages).collect();
        Sequence { rows, context, pages, recurrence: Some(recurrence), two_way: Vec::new() }
    }
}

/// Gives a step its tokens, tables and inputs, and returns its picks.
fn fill(probe: &Probe, step: &mut Step, random: &mut Random) -> Vec<Pick> {
    let (program, rows) = (&probe.network.programs[0], step.positions.len());
    let token = |_| Token::Known(TokenId(random.below(ENTRIES) as u32));
    step.tokens = (0..rows).map(token).collect();
    step.media_rows = (0..rows as u32).rev().collect();
    step.tables = vec![match &program.nodes.first().map(|node| &node.op) {
        Some(Op::GatherRows(op)) => {
            (0..rows * op.taps).map(|_| random.below(rows) as u32).collect()
        }
        _ => (0..rows as u32).collect(),
    }];
    if program.logits.is_some() {
        step.outputs = (0..rows as u32).collect();
    }
    for &input in &program.inputs {
        let deviation = if program.buffer(input).space == Space::Outputs { 3.0 } else { 1.0 };
        let number = |_| match probe.routing {
            Some((routing, experts)) if routing == input => random.below(experts) as f32,
            _ => random.centred(deviation),
        };
        step.inputs.push((0..rows * input.width).map(number).collect());
    }
    (0..step.outputs.len()).map(|row| pick(row, random)).collect()
}

/// Rows take turns at being greedy and at each filter.
fn pick(row: usize, random: &mut Random) -> Pick {
    let sampling = Sampling {
        temperature: 0.8,
        top_k: [0, 20][row / 2 % 2],
        top_p: [1.0, 0.7][row % 2],
        min_p: 0.01,
        key: noise_key(1, row as u64),
    };
    let mask = (0..VOCABULARY.div_ceil(32)).map(|_| random.bits() as u32);
    Pick {
        allowed: (row % 3 == 2).then(|| mask.collect()),
        edits: vec![Edit { token: TokenId(7), penalty: 1.5, offset: row as f32 }],
        sampling: (!row.is_multiple_of(5)).then_some(sampling),
        return_logits: false,
    }
}
