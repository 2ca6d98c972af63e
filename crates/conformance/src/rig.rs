//! Puts a trial together: random inputs, sequences with scattered pages, and limits that fit.

use crate::Trial;
use kiln_program::pick::Pick;
use kiln_program::{
    Builder, Capacity, KvFormat, Limits, Network, NetworkBuilder, PAGE_TOKENS, PageId, Pool,
    ProgramId, Random, Sequence, Space, Step, Value,
};

/// An input that is a misaligned run of a wider buffer, as part of a fused projection can be.
pub fn misaligned(p: &mut Builder, width: usize) -> Value {
    p.input(Space::Step, width + 5).columns(3, width)
}

pub struct Rig {
    pub random: Random,
    pub kv_format: KvFormat,
    network: Network,
    steps: Vec<(ProgramId, Step, Vec<Pick>)>,
    /// The page table of each sequence that was named so far, shared by all pools.
    tables: Vec<Vec<PageId>>,
    pages_taken: u32,
}

/// `rows` tokens of sequence `id`, after `context` others.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub id: usize,
    pub context: usize,
    pub rows: usize,
}

pub fn span(id: usize, context: usize, rows: usize) -> Span {
    Span { id, context, rows }
}

impl Rig {
    pub fn new(network: NetworkBuilder) -> Self {
        Self {
            random: Random::new(7),
            kv_format: KvFormat::F16,
            network: network.finish(),
            steps: Vec::new(),
            tables: Vec::new(),
            pages_taken: 0,
        }
    }

    /// A trial with one step of each row count, and inputs of that deviation.
    pub fn plain(network: NetworkBuilder, row_counts: &[usize], deviation: f32) -> Trial {
        let mut rig = Self::new(network);
        for &rows in row_counts {
            let step = rig.step(&[span(0, 0, rows)]);
            step.inputs.iter_mut().flatten().for_each(|x| *x *= deviation);
        }
        rig.finish()
    }

    /// Adds a decoder step with unit inputs, and returns it for changes.
    pub fn step(&mut self, spans: &[Span]) -> &mut Step {
        self.step_of(ProgramId::DECODER, spans, &[])
    }

    pub fn step_of(&mut self, id: ProgramId, spans: &[Span], extra_rows: &[usize]) -> &mut Step {
        let mut step = Step { extra_rows: extra_rows.to_vec(), ..Step::default() };
        for &Span { id, context, rows } in spans {
            let first = step.positions.len();
            step.positions.extend((context..context + rows).map(|position| [position as u32; 3]));
            let table = self.table(id, context + rows).clone();
            let pages = vec![table; self.network.pools.len()];
            let rows = first..first + rows;
            step.sequences.push(Sequence { rows, context, pages, ..Sequence::default() });
        }
        let program = self.network.program(id);
        for &input in &program.inputs {
            let length = step.rows(program.buffer(input).space) * input.width;
            step.inputs.push(self.random.vector(length, 0.0, 1.0).to_vec());
        }
        self.steps.push((id, step, Vec::new()));
        &mut self.steps.last_mut().expect("just pushed").1
    }

    /// Sets the output rows of the latest step, and what is picked from them.
    pub fn pick(&mut self, picks: impl IntoIterator<Item = (u32, Pick)>) {
        let (_, step, step_picks) = self.steps.last_mut().expect("a step comes first");
        (step.outputs, *step_picks) = picks.into_iter().unzip();
    }

    /// A sequence's page table, grown to hold that many tokens.
    pub fn table(&mut self, id: usize, tokens: usize) -> &mut Vec<PageId> {
        self.tables.resize(self.tables.len().max(id + 1), Vec::new());
        let table = &mut self.tables[id];
        while table.len() * PAGE_TOKENS < tokens {
            // Out of order, so that a kernel that assumes neighbouring pages fails.
            table.push(PageId(self.pages_taken ^ 5));
            self.pages_taken += 1;
        }
        table
    }

    pub fn finish(self) -> Trial {
        let decoder_steps = || self.steps.iter().filter(|(id, ..)| *id == ProgramId::DECODER);
        let most = |size: fn(&Step) -> usize| {
            decoder_steps().map(|(_, step, _)| size(step)).max().unwrap_or(0).max(1)
        };
        let limits = Limits {
            step_rows: most(|step| step.positions.len()),
            output_rows: most(|step| step.outputs.len()),
            sequences: most(|step| step.sequences.len()),
            context: most(|step| step.sequences.iter().map(Sequence::length).max().unwrap_or(0)),
            kv_format: self.kv_format,
            drafts: true,
        };
        let pages = |pool: &Pool| match *pool {
            Pool::Scratch { pages } => pages,
            _ => self.pages_taken.next_multiple_of(8) as usize,
        };
        let capacity = Capacity {
            pages: self.network.pools.iter().map(pages).collect(),
            slots: if self.network.states.is_empty() { 0 } else { self.tables.len() + 2 },
            media_rows: if self.network.media_width == 0 { 0 } else { 32 },
        };
        Trial { network: self.network, limits, capacity, steps: self.steps }
    }
}
