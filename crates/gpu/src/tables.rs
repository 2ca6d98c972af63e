//! A step as the kernels read it (`kernels/include/step.wgsl`), and as the host sizes its grids.

use crate::registry::{SHORT_ROWS, Span};
use kiln_program::op::{Op, RowTable};
use kiln_program::{
    Limits, NO_ROW, Network, PAGE_TOKENS, PageId, Pool, PoolId, Program, Sequence, Space, Step,
    Token,
};

const ROW_WORDS: usize = 8;
/// Before the start of each pool's page table.
const SEQUENCE_WORDS: usize = 8;
const PICKED: u32 = 1 << 31;

/// Some of a step's sequences, whose records follow each other.
#[derive(Clone, Copy, Debug, Default)]
pub struct Class {
    pub table: usize,
    pub sequences: usize,
    pub rows: usize,
    pub most_rows: usize,
    pub tokens: usize,
    pub most_tokens: usize,
}

/// Choices that a step's size would make. The self-test's steps are small, so it tries each.
#[derive(Clone, Copy, Debug)]
pub struct Forced {
    /// Whether kernels split their work between workgroups.
    pub split: bool,
    /// Whether short sequences get the attention kernel for rows, where there is one.
    pub by_row: bool,
}

#[derive(Clone, Debug, Default)]
pub struct StepShape {
    step_rows: usize,
    output_rows: usize,
    extra_rows: Vec<usize>,
    short: Class,
    long: Class,
    row_tables: Vec<(RowTable, usize)>,
    /// All sequences are short, and none reads a page that another writes.
    pub plain_decode: bool,
    pub most_tentative: usize,
    pub forced: Option<Forced>,
}

impl StepShape {
    pub fn rows(&self, space: Space) -> usize {
        match space {
            Space::Step => self.step_rows,
            Space::Outputs => self.output_rows,
            Space::Extra(index) => self.extra_rows[index],
        }
    }

    pub fn class(&self, span: Span) -> Class {
        if span == Span::Short { self.short } else { self.long }
    }

    pub fn all_sequences(&self) -> Class {
        let Self { short, long, .. } = self;
        Class {
            table: short.table,
            sequences: short.sequences + long.sequences,
            rows: self.step_rows,
            most_rows: short.most_rows.max(long.most_rows),
            tokens: short.tokens + long.tokens,
            most_tokens: short.most_tokens.max(long.most_tokens),
        }
    }

    /// Where a table of rows starts.
    pub fn row_table(&self, table: RowTable) -> usize {
        self.row_tables.iter().find(|(known, _)| *known == table).map_or(0, |&(_, start)| start)
    }
}

/// Which tables a program's kernels read.
#[derive(Clone, Debug)]
pub struct Tables {
    /// Each pool of the network, if the program uses it.
    pools: Vec<Option<Pool>>,
    row_tables: Vec<RowTable>,
    pub most_words: usize,
}

pub fn sequence_words(network: &Network) -> usize {
    SEQUENCE_WORDS + network.pools.len()
}

impl Tables {
    pub fn new(network: &Network, program: &Program, limits: &Limits) -> Self {
        let mut pools = vec![None; network.pools.len()];
        let mut row_tables = Vec::new();
        let mut most_words = ROW_WORDS * program.max_rows(Space::Step, limits);
        for node in &program.nodes {
            let mut use_cache = |cache| {
                let pool = network.cache(cache).pool;
                pools[pool.index()] = Some(network.pool(pool));
            };
            let mut use_table = |table, space, taps: usize| {
                if !row_tables.contains(&table) {
                    row_tables.push(table);
                    most_words += taps * program.max_rows(space, limits);
                }
            };
            match &node.op {
                Op::StoreKv(op) => use_cache(op.cache),
                Op::Attention(op) => use_cache(op.cache),
                Op::IndexScores(op) => use_cache(op.cache),
                Op::GatherRows(op) => use_table(op.table, op.space, op.taps),
                Op::StoreMedia(op) => use_table(op.table, program.buffer(op.input).space, 1),
                _ => {}
            }
        }
        let longest = program.step_rows.unwrap_or(limits.context);
        let pages: usize = pools.iter().flatten().map(|&pool| most_pages(pool, longest)).sum();
        most_words += program.max_sequences(limits) * (sequence_words(network) + pages);
        Self { pools, row_tables, most_words }
    }

    /// Writes a validated step: its rows, its short and then its long sequences, the tables of rows
    /// and the page tables. Those come last, so that no launch changes when they grow.
    pub fn write(&self, step: &Step, words: &mut Vec<u32>) -> StepShape {
        let record_words = SEQUENCE_WORDS + self.pools.len();
        let mut record = ROW_WORDS * step.positions.len();
        words.clear();
        words.resize(record + record_words * step.sequences.len(), 0);
        let mut row_tables = Vec::new();
        for &table in &self.row_tables {
            row_tables.push((table, words.len()));
            words.extend_from_slice(step.table(table));
        }
        let [short, long] = [true, false].map(|short| {
            let mut class = Class { table: record, ..Class::default() };
            for sequence in step.sequences.iter().filter(|s| (s.rows.len() <= SHORT_ROWS) == short)
            {
                write_rows(step, sequence, record, words);
                self.write_sequence(sequence, record, class.rows, words);
                record += record_words;
                class.sequences += 1;
                class.rows += sequence.rows.len();
                class.most_rows = class.most_rows.max(sequence.rows.len());
                class.tokens += sequence.length();
                class.most_tokens = class.most_tokens.max(sequence.length());
            }
            class
        });
        let tentative = step.sequences.iter().filter_map(|s| Some(s.recurrence?.tentative));
        StepShape {
            step_rows: step.positions.len(),
            output_rows: step.outputs.len(),
            extra_rows: step.extra_rows.clone(),
            short,
            long,
            row_tables,
            plain_decode: long.sequences == 0 && !self.shares_written_pages(step),
            most_tentative: tentative.max().unwrap_or(0),
            forced: None,
        }
    }

    fn write_sequence(&self, sequence: &Sequence, at: usize, before: usize, words: &mut Vec<u32>) {
        let recurrence = sequence.recurrence.unwrap_or_default();
        words[at..][..SEQUENCE_WORDS].copy_from_slice(&[
            sequence.rows.start as u32,
            sequence.rows.len() as u32,
            sequence.context as u32,
            before as u32,
            recurrence.source.map_or(NO_ROW, |slot| slot.0),
            recurrence.destination.0,
            recurrence.replay as u32,
            recurrence.tentative as u32,
        ]);
        for (id, pool) in self.used_pools() {
            words[at + SEQUENCE_WORDS + id.index()] = words.len() as u32;
            words.extend(pages(sequence, id, pool).iter().map(|page| page.0));
        }
    }

    fn used_pools(&self) -> impl Iterator<Item = (PoolId, Pool)> {
        (0..).zip(&self.pools).filter_map(|(id, pool)| Some((PoolId(id), (*pool)?)))
    }

    fn shares_written_pages(&self, step: &Step) -> bool {
        let shared_in = |(id, pool): (PoolId, Pool)| {
            let mut written = Vec::new();
            for (writer, sequence) in step.sequences.iter().enumerate() {
                let own = pages(sequence, id, pool).iter().skip(sequence.context / PAGE_TOKENS);
                written.extend(own.map(|&page| (page, writer)));
            }
            written.sort_unstable();
            step.sequences.iter().enumerate().any(|(reader, sequence)| {
                let behind = match pool {
                    Pool::Window(window) => sequence.context.saturating_sub(window) / PAGE_TOKENS,
                    _ => 0,
                };
                pages(sequence, id, pool).iter().skip(behind).any(|page| {
                    let found = written.binary_search_by_key(page, |&(page, _)| page);
                    found.is_ok_and(|index| written[index].1 != reader)
                })
            })
        };
        let mut written_pools =
            self.used_pools().filter(|(_, p)| !matches!(p, Pool::Source { .. }));
        step.sequences.len() > 1 && written_pools.any(shared_in)
    }
}

fn most_pages(pool: Pool, length: usize) -> usize {
    let source = if let Pool::Source { tokens } = pool { tokens } else { 0 };
    length.max(source).div_ceil(PAGE_TOKENS)
}

fn pages(sequence: &Sequence, id: PoolId, pool: Pool) -> &[PageId] {
    let table = &sequence.pages[id.index()];
    &table[..table.len().min(most_pages(pool, sequence.length()))]
}

fn write_rows(step: &Step, sequence: &Sequence, record: usize, words: &mut [u32]) {
    for row in sequence.rows.clone() {
        let token = step.tokens.get(row).map_or(0, |token| match *token {
            Token::Known(token) => token.0,
            Token::Picked(pick) => PICKED | pick,
        });
        let two_way = kiln_program::op::Visibility::TwoWaySpans;
        let end = sequence.visible(row, Pool::Full, two_way).end as u32;
        let media = step.media_rows.get(row).copied().unwrap_or(NO_ROW);
        let [first, second, third] = step.positions[row];
        let own = [first, second, third, token, record as u32, end, media, 0];
        words[row * ROW_WORDS..][..ROW_WORDS].copy_from_slice(&own);
    }
}
