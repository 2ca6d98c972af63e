//! Writes keys and values to their pages.
//!
//! An item is one head of the rows that share a page, because their codes share bytes.

use super::Pass;
use super::heads::{Angles, Preparation};
use crate::cache::PagedCache;
use crate::memory::Divided;
use crate::threads::Threads;
use kiln_program::op::StoreKv;
use kiln_program::{PAGE_TOKENS, Step};
use std::ops::Range;

/// Consecutive rows of one sequence that go to one page.
pub struct PageRows {
    sequence: usize,
    rows: Range<usize>,
}

/// Replaces the contents of `list`.
pub fn list_page_rows(step: &Step, list: &mut Vec<PageRows>) {
    list.clear();
    for (index, sequence) in step.sequences.iter().enumerate() {
        let mut start = sequence.rows.start;
        while start < sequence.rows.end {
            let room = PAGE_TOKENS - sequence.token_of(start) % PAGE_TOKENS;
            let end = sequence.rows.end.min(start + room);
            list.push(PageRows { sequence: index, rows: start..end });
            start = end;
        }
    }
}

/// Needs a padded head of scratch.
pub fn store(
    pass: &Pass,
    op: &StoreKv,
    (angles, page_rows): (&Angles, &[PageRows]),
    cache: &mut PagedCache,
    threads: &mut Threads,
) {
    let (layout, pages, bytes) = (&cache.layout, cache.pages, Divided::new(&mut cache.bytes));
    let (codec, angles) = (layout.codec, angles.table(op.rope.as_ref()));
    let keys =
        (layout.keys, pass.rows(op.key), Preparation { norm: op.key_norm.as_ref(), angles, codec });
    let values = layout.values.zip(op.value).map(|(sheet, value)| {
        (sheet, pass.rows(value), Preparation { norm: op.value_norm.as_ref(), angles: None, codec })
    });
    threads.run(layout.shape.heads * page_rows.len(), &|item, scratch| {
        let (head, run) = (item / page_rows.len(), &page_rows[item % page_rows.len()]);
        let sequence = &pass.step.sequences[run.sequence];
        let first_token = sequence.token_of(run.rows.start);
        let page = sequence.pages[layout.shape.pool.index()][first_token / PAGE_TOKENS];
        for (sheet, input, preparation) in std::iter::once(&keys).chain(&values) {
            // SAFETY: one sequence of a step writes to a page, and one item to each of its heads.
            let stored = unsafe { bytes.part(layout.start(sheet, pages, page, head), sheet.bytes) };
            let padded = &mut scratch[..sheet.width];
            for (row, token) in run.rows.clone().zip(first_token % PAGE_TOKENS..) {
                let head = input.head(row, head, layout.shape.key_width);
                preparation.apply(pass.kernels, row, head, padded);
                sheet.write(pass.kernels, stored, token, padded);
            }
        }
    });
}
