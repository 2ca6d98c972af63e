//! Checks every index of a step on the host, because kernels run without bounds checks.

use crate::error::require;
use crate::op::{EmbedIndex, Op, RowTable, Visibility};
use crate::{
    Capacity, Limits, MAX_TENTATIVE, NO_ROW, Network, PAGE_TOKENS, PoolId, Program, ProgramId,
    Result, Sequence, Space, Step, Token,
};
use std::ops::Range;

impl Step {
    /// Passes only if running the step stays within every buffer. `picked` is the number of picks
    /// that [`Token::Picked`] can name.
    pub fn validate(
        &self,
        network: &Network,
        program: ProgramId,
        limits: &Limits,
        capacity: &Capacity,
        picked: usize,
    ) -> Result<()> {
        require!(program.index() < network.programs.len(), InvalidStep, "no such program");
        let program = network.program(program);
        let check = Check { step: self, network, program, limits, capacity, picked };
        check.row_counts()?;
        check.sequences()?;
        check.ops()
    }
}

struct Check<'a> {
    step: &'a Step,
    network: &'a Network,
    program: &'a Program,
    limits: &'a Limits,
    capacity: &'a Capacity,
    picked: usize,
}

impl Check<'_> {
    fn row_counts(&self) -> Result<()> {
        let Self { step, program, .. } = self;
        let extra = program.extra_spaces.len();
        require!(step.extra_rows.len() == extra, InvalidStep, "{extra} row counts are needed");
        for space in [Space::Step, Space::Outputs].into_iter().chain((0..extra).map(Space::Extra)) {
            let (rows, most) = (step.rows(space), program.max_rows(space, self.limits));
            require!(rows <= most, InvalidStep, "{rows} rows in {space:?}, which holds {most}");
        }
        let sizes = program.inputs.iter().map(|&v| step.rows(program.buffer(v).space) * v.width);
        require!(sizes.eq(step.inputs.iter().map(Vec::len)), InvalidStep, "an input's size is off");
        Ok(())
    }

    fn sequences(&self) -> Result<()> {
        let (step, most) = (self.step, self.program.max_sequences(self.limits));
        let count = step.sequences.len();
        require!((1..=most).contains(&count), InvalidStep, "{count} sequences, of at most {most}");
        let longest = self.program.step_rows.unwrap_or(self.limits.context);
        let mut next_row = 0;
        for sequence in &step.sequences {
            let Sequence { rows, context, two_way, .. } = sequence;
            require!(rows.start == next_row && !rows.is_empty(), InvalidStep, "rows out of order");
            require!(sequence.length() <= longest, InvalidStep, "a sequence is past {longest}");
            let inside =
                |span: &Range<usize>| *context <= span.start && span.end <= sequence.length();
            require!(two_way.iter().all(inside), InvalidStep, "a two-way span is cut");
            next_row = rows.end;
        }
        require!(next_row == step.positions.len(), InvalidStep, "rows belong to no sequence");
        Ok(())
    }

    fn ops(&self) -> Result<()> {
        let step = self.step;
        // Layers repeat, so each way of touching pages or slots is checked once.
        let mut page_uses = Vec::new();
        let mut uses_slots = false;
        for node in &self.program.nodes {
            let mut use_pages = |cache, visibility| {
                let page_use = (self.network.cache(cache).pool, visibility);
                if !page_uses.contains(&page_use) {
                    page_uses.push(page_use);
                }
            };
            uses_slots |= node.op.state().is_some();
            match &node.op {
                Op::Embed(op) => self.embedding(op.index, op.table.rows())?,
                Op::StoreKv(op) => use_pages(op.cache, None),
                Op::Attention(op) => use_pages(op.cache, Some(op.visibility)),
                Op::IndexScores(op) => use_pages(op.cache, Some(Visibility::Causal)),
                Op::GatherRows(op) => {
                    let sources = step.rows(self.program.buffer(op.input).space);
                    rows_within(self.table(op.table)?, step.rows(op.space) * op.taps, sources)?;
                }
                Op::StoreMedia(op) => {
                    let rows = step.rows(self.program.buffer(op.input).space);
                    rows_within(self.table(op.table)?, rows, self.capacity.media_rows)?;
                }
                Op::SpliceMedia(_) if !step.media_rows.is_empty() => {
                    rows_within(&step.media_rows, step.positions.len(), self.capacity.media_rows)?;
                }
                _ => {}
            }
        }
        for sequence in &step.sequences {
            for &(pool, visibility) in &page_uses {
                self.pages(sequence, pool, visibility)?;
            }
            if uses_slots {
                self.slots(sequence)?;
            }
        }
        Ok(())
    }

    fn embedding(&self, index: EmbedIndex, entries: usize) -> Result<()> {
        let step = self.step;
        let in_table = match index {
            EmbedIndex::Position(axis) => {
                step.positions.iter().all(|position| (position[axis] as usize) < entries)
            }
            EmbedIndex::Token => {
                step.tokens.len() == step.positions.len()
                    && step.tokens.iter().all(|token| match *token {
                        Token::Known(token) => token.index() < entries,
                        Token::Picked(pick) => {
                            (pick as usize) < self.picked && self.network.vocabulary() <= entries
                        }
                    })
            }
        };
        require!(in_table, InvalidStep, "{index:?} is outside a table of {entries} embeddings");
        Ok(())
    }

    fn table(&self, table: RowTable) -> Result<&[u32]> {
        let missing = matches!(table, RowTable::Given(index) if index >= self.step.tables.len());
        require!(!missing, InvalidStep, "{table:?} is missing");
        Ok(self.step.table(table))
    }

    /// Checks the pages that are read with that visibility, or with none those that are written.
    fn pages(&self, sequence: &Sequence, id: PoolId, visibility: Option<Visibility>) -> Result<()> {
        let tokens = visibility.map_or(sequence.context..sequence.length(), |visibility| {
            let visible = |row| sequence.visible(row, self.network.pool(id), visibility);
            visible(sequence.rows.start).start..visible(sequence.rows.end - 1).end
        });
        let touched = tokens.start / PAGE_TOKENS..tokens.end.div_ceil(PAGE_TOKENS);
        let pages = sequence.pages.get(id.index()).and_then(|table| table.get(touched));
        let count = self.capacity.pages[id.index()];
        let valid = pages.is_some_and(|pages| pages.iter().all(|page| page.index() < count));
        require!(valid, InvalidStep, "a page of {id:?} is missing or out of range");
        Ok(())
    }

    fn slots(&self, sequence: &Sequence) -> Result<()> {
        let most = if self.limits.drafts { MAX_TENTATIVE } else { 0 };
        let valid = sequence.recurrence.is_some_and(|recurrence| {
            let mut slots = recurrence.source.into_iter().chain([recurrence.destination]);
            slots.all(|slot| slot.index() < self.capacity.slots)
                && recurrence.replay <= recurrence.source.map_or(0, |_| most)
                && recurrence.tentative <= most.min(sequence.rows.len())
        });
        require!(valid, InvalidStep, "{:?} is not possible", sequence.recurrence);
        Ok(())
    }
}

fn rows_within(table: &[u32], length: usize, rows: usize) -> Result<()> {
    require!(table.len() == length, InvalidStep, "a table has {} of {length} rows", table.len());
    let valid = table.iter().all(|&row| row == NO_ROW || (row as usize) < rows);
    require!(valid, InvalidStep, "a table names a row past {rows}");
    Ok(())
}
