//! Steps that take a probe through each of its kernels.

use super::copier::{ENTRIES, FEW_MATRICES};
use super::inputs::{self, PICK_KINDS};
use super::probe::Probe;
use crate::plan::Job;
use crate::registry::{Registry, Tuning};
use kiln_program::op::Op;
use kiln_program::pick::Pick;
use kiln_program::{
    Capacity, Limits, NO_ROW, PAGE_TOKENS, PageId, ProgramId, Random, Recurrence, Sequence, SlotId,
    Step, Token, TokenId,
};
use std::collections::BTreeSet;

/// More than a block of every attention kernel. A deep context repeats the pages of these.
const PROMPT: usize = 77;
const PROMPT_PAGES: usize = PROMPT.div_ceil(PAGE_TOKENS);
/// For each of the two sequences: the prompt's, and those for what follows the deep context.
const OWN_PAGES: usize = PROMPT_PAGES + 2;

/// What one of up to two sequences does in a step.
#[derive(Clone, Copy, Default)]
struct Span {
    rows: usize,
    /// Whether it first jumps to the probe's depth.
    jumps: bool,
    replay: usize,
    tentative: usize,
}

fn span(rows: usize) -> Span {
    Span { rows, ..Span::default() }
}

fn draft(rows: usize, replay: usize, tentative: usize) -> Span {
    Span { replay, tentative, ..span(rows) }
}

pub struct Script {
    pub limits: Limits,
    pub capacity: Capacity,
    pub steps: Vec<(ProgramId, Step, Vec<Pick>)>,
}

impl Script {
    pub fn new(probe: &Probe, real: Job) -> Self {
        let mut writer = Writer {
            probe,
            real,
            random: Random::named(probe.name),
            contexts: [0; 2],
            recurrences: [None; 2],
            picked: 0,
        };
        let outline = outline(probe, real.registry);
        let steps: Vec<_> = outline.iter().map(|spans| writer.step(spans)).collect();
        let step_rows = steps.iter().map(|(_, step, _)| step.positions.len()).max().unwrap_or(1);
        let context = writer.contexts[0].max(writer.contexts[1]);
        let pages = vec![2 * OWN_PAGES; probe.network.pools.len()];
        Self {
            limits: Limits {
                step_rows,
                output_rows: step_rows,
                sequences: 2,
                context,
                ..*real.limits
            },
            capacity: Capacity { pages, slots: 4, media_rows: step_rows },
            steps,
        }
    }
}

fn outline(probe: &Probe, registry: &Registry) -> Vec<Vec<Span>> {
    let (program, matmuls) = (&probe.network.programs[0], registry.matmul_tuning());
    let mut ops = program.nodes.iter().map(|node| &node.op);
    let main = ops.rfind(|op| matches!(op, Op::Attention(_)) || op.name() == probe.name);
    let counts = match main.or(program.nodes.last().map(|node| &node.op)) {
        Some(Op::Attention(_) | Op::IndexScores(_) | Op::SelectGroups(_)) => {
            return vec![
                vec![span(PROMPT), span(3)],
                vec![span(1), span(2)],
                vec![Span { jumps: true, ..span(11) }, span(1)],
                vec![span(3), span(1)],
                vec![span(1)],
            ];
        }
        Some(op) if op.state().is_some() => {
            return vec![
                vec![draft(71, 0, 2), draft(3, 0, 2)],
                vec![draft(1, 1, 0), draft(9, 2, 8)],
                vec![draft(12, 0, 3), draft(1, 8, 0)],
                vec![span(1), span(1)],
            ];
        }
        None => vec![3 * PICK_KINDS],
        Some(Op::ExpertLinear(op)) => {
            let few = op.experts <= op.chosen().max(FEW_MATRICES);
            let each = if few { matmuls.expert_matmul.tokens + 3 } else { matmuls.rows_per_expert };
            vec![1, 2, each * op.experts / op.chosen() + 2]
        }
        Some(Op::Linear(_) | Op::HeadLinear(_)) => {
            // Each kernel serves up to its own count, and the last any more. Most tiles end short.
            let Tuning { matvec, half_matvec, tile_matvec, tile_tokens, .. } = &registry.tuning;
            let matvecs = matvec.iter().chain(half_matvec).chain(tile_matvec);
            let matvecs = matvecs.flat_map(|matvec| [matvec.tokens, matvec.tokens.max(2) - 1]);
            let mut tiles: Vec<_> = matmuls.matmul.iter().map(|matmul| matmul.tokens - 1).collect();
            tiles.last_mut().into_iter().for_each(|last| *last += 4);
            let counts = matvecs
                .chain([tile_tokens - 1])
                .chain(tiles)
                .map(|count| count.min(probe.most_rows));
            BTreeSet::from_iter(counts).into_iter().collect()
        }
        Some(_) => vec![12, 5],
    };
    counts.into_iter().map(|rows| vec![span(rows)]).collect()
}

struct Writer<'a> {
    probe: &'a Probe,
    real: Job<'a>,
    random: Random,
    contexts: [usize; 2],
    recurrences: [Option<Recurrence>; 2],
    /// The picks of the step before.
    picked: usize,
}

impl Writer<'_> {
    fn step(&mut self, spans: &[Span]) -> (ProgramId, Step, Vec<Pick>) {
        let mut step = Step::default();
        for (index, &span) in spans.iter().enumerate() {
            let first = step.positions.len();
            let rows = span.rows.min(self.probe.most_rows - first);
            if rows > 0 {
                let sequence = self.sequence(index, first, Span { rows, ..span });
                step.positions
                    .extend((sequence.context..sequence.length()).map(|t| self.position(t)));
                step.sequences.push(sequence);
            }
        }
        let picks = self.fill(&mut step);
        (ProgramId::DECODER, step, picks)
    }

    /// The axes differ. For attention, angles are many turns.
    fn position(&self, token: usize) -> [u32; 3] {
        let end = if self.probe.network.caches.is_empty() { ENTRIES } else { usize::MAX };
        [7 * token, token + 3, token / 3].map(|position| (position % end) as u32)
    }

    fn sequence(&mut self, index: usize, first: usize, span: Span) -> Sequence {
        let depth = self.probe.depth;
        let context = if span.jumps { depth } else { self.contexts[index] };
        self.contexts[index] = context + span.rows;
        let repeated = (0..PROMPT_PAGES).cycle().take(depth / PAGE_TOKENS);
        let own = repeated.chain(PROMPT_PAGES..OWN_PAGES);
        let pages = own.map(|page| PageId((2 * (OWN_PAGES - 1 - page) + index) as u32)).collect();

        // The first sequence moves to another slot in each step, and the second stays in its own.
        let before = self.recurrences[index];
        let source = before.map(|before| before.destination);
        let recurrence = Recurrence {
            source,
            destination: SlotId(if index == 1 { 3 } else { source.map_or(1, |s| (s.0 + 1) % 3) }),
            replay: span.replay.min(before.map_or(0, |before| before.tentative)),
            tentative: span.tentative.min(span.rows) * usize::from(self.real.limits.drafts),
        };
        self.recurrences[index] = Some(recurrence);
        let middle = context + span.rows / 4..context + span.rows * 3 / 4;
        Sequence {
            rows: first..first + span.rows,
            context,
            pages: vec![pages; self.probe.network.pools.len()],
            recurrence: Some(recurrence),
            two_way: Vec::from_iter((!middle.is_empty()).then_some(middle)),
        }
    }

    /// Gives a step its tokens, tables and inputs, and returns its picks.
    fn fill(&mut self, step: &mut Step) -> Vec<Pick> {
        let (program, rows) = (&self.probe.network.programs[0], step.positions.len());
        let random = &mut self.random;
        let token = |row: usize| match row.is_multiple_of(2) && self.picked > 0 {
            true => Token::Picked(random.below(self.picked) as u32),
            false => Token::Known(TokenId(random.below(ENTRIES) as u32)),
        };
        step.tokens = (0..rows).map(token).collect();
        let some = |index: usize, row: usize| if index % 5 == 3 { NO_ROW } else { row as u32 };
        step.media_rows = (0..rows).map(|row| some(row, rows - 1 - row)).collect();
        step.tables = vec![match program.nodes.first().map(|node| &node.op) {
            Some(Op::GatherRows(op)) => {
                (0..rows * op.taps).map(|index| some(index, random.below(rows))).collect()
            }
            _ => (0..rows).map(|row| some(row, row)).collect(),
        }];
        for (input, &draw) in program.inputs.iter().zip(&self.probe.draws) {
            step.inputs.push(draw.rows([rows, input.width], &step.inputs, random));
        }
        let Some(logits) = program.logits else { return Vec::new() };
        (step.outputs, self.picked) = ((0..rows as u32).collect(), rows);
        let threads = self.real.registry.tuning.wide_threads;
        let rows = step.inputs[0].chunks(logits.width).enumerate();
        rows.map(|(kind, row)| inputs::pick(kind, row, threads, random)).collect()
    }
}
