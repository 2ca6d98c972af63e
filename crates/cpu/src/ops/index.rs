//! An indexer's scores, and the selection of the best.
//!
//! A page's sheet starts with the keys of its groups, one after another, in f16.

use super::Pass;
use super::heads::Preparation;
use crate::cache::PagedCache;
use crate::memory::Divided;
use crate::threads::Threads;
use kiln_program::op::{HeadNorm, IndexScores, SelectGroups};
use kiln_program::{PAGE_TOKENS, Sequence};

/// The groups that an item scores for one row.
const ITEM_GROUPS: usize = 2048;

fn sequence_of<'a>(pass: &Pass<'a>, row: usize) -> &'a Sequence {
    let sequences = &pass.step.sequences;
    &sequences[sequences.partition_point(|sequence| sequence.rows.end <= row)]
}

/// Needs a row of queries of scratch.
pub fn scores(
    pass: &Pass,
    op: &IndexScores,
    cache: &mut PagedCache,
    threads: &mut Threads,
    out: &mut [f32],
) {
    store_keys(pass, op, cache, threads);
    let (layout, queries, out) = (&cache.layout, pass.rows(op.query), Divided::new(out));
    let (items, page_groups) = (op.groups.div_ceil(ITEM_GROUPS), PAGE_TOKENS / op.group);
    threads.run(queries.count * items, &|item, scratch| {
        let (row, first) = (item / items, item % items * ITEM_GROUPS);
        // SAFETY: these groups of this row belong to this item.
        let scores =
            unsafe { out.part(row * op.groups + first, ITEM_GROUPS.min(op.groups - first)) };
        let sequence = sequence_of(pass, row);
        let candidates = ((sequence.token_of(row) + 1) / op.group).saturating_sub(first);
        let (scores, rest) = scores.split_at_mut(candidates.min(scores.len()));
        rest.fill(0.0);
        if scores.is_empty() {
            return;
        }
        let heads = &mut scratch[..queries.width];
        prepare(pass, op, &op.query_norm, (row, 0), queries.row(row), heads);
        let pages = &sequence.pages[layout.shape.pool.index()][first / page_groups..];
        for (scores, &page) in scores.chunks_mut(page_groups).zip(pages) {
            pass.kernels.score_keys(
                heads,
                op.key.width,
                cache.sheet(&layout.keys, page, 0),
                scores,
            );
        }
    });
}

fn store_keys(pass: &Pass, op: &IndexScores, cache: &mut PagedCache, threads: &mut Threads) {
    let (layout, pages, bytes) = (&cache.layout, cache.pages, Divided::new(&mut cache.bytes));
    let keys = pass.rows(op.key);
    threads.run(keys.count, &|row, scratch| {
        let sequence = sequence_of(pass, row);
        let token = sequence.token_of(row);
        if (token + 1).is_multiple_of(op.group) {
            let (key, key_bytes) = (&mut scratch[..keys.width], 2 * keys.width);
            prepare(pass, op, &op.key_norm, (row, op.group - 1), keys.row(row), key);
            let page = sequence.pages[layout.shape.pool.index()][token / PAGE_TOKENS];
            let sheet = layout.start(&layout.keys, pages, page, 0);
            let start = sheet + token % PAGE_TOKENS / op.group * key_bytes;
            // SAFETY: one sequence of a step writes to a page, and one row completes a group.
            pass.kernels.narrow_to_f16(key, unsafe { bytes.part(start, key_bytes) });
        }
    });
}

/// Norms the heads, and rotates them as if they stood so many places `behind` their row.
fn prepare(
    pass: &Pass,
    op: &IndexScores,
    norm: &HeadNorm,
    (row, behind): (usize, usize),
    input: &[f32],
    heads: &mut [f32],
) {
    let (width, norming) =
        (op.key.width, Preparation { norm: Some(norm), angles: None, codec: None });
    for (input, head) in input.chunks(width).zip(heads.chunks_mut(width)) {
        norming.apply(pass.kernels, row, input, head);
    }
    for turn in &op.rope.rotations {
        let position = pass.step.positions[row][turn.axis] as f32 - behind as f32;
        let (sin, cos) = (position * turn.frequency).sin_cos();
        for head in heads.chunks_mut(width) {
            let (a, b) = (op.rope.scale * head[turn.first], op.rope.scale * head[turn.second]);
            (head[turn.first], head[turn.second]) = (a * cos - b * sin, b * cos + a * sin);
        }
    }
}

/// Needs a row of scores of scratch.
pub fn select(pass: &Pass, op: &SelectGroups, threads: &mut Threads, out: &mut [f32]) {
    let input = pass.rows(op.scores);
    threads.for_rows(out, op.count, &|row, out, scratch| {
        let candidates = ((sequence_of(pass, row).token_of(row) + 1) / op.group).min(input.width);
        if candidates <= op.count {
            return out.iter_mut().enumerate().for_each(|(index, out)| *out = index as f32);
        }
        let (scores, order) =
            (input.row(row), &mut bytemuck::cast_slice_mut(scratch)[..candidates]);
        order.iter_mut().zip(0u32..).for_each(|(place, index)| *place = index);
        let (best, ..) = order.select_nth_unstable_by(op.count, |&a, &b| {
            scores[b as usize].total_cmp(&scores[a as usize]).then(a.cmp(&b))
        });
        best.sort_unstable();
        out.iter_mut().zip(best).for_each(|(out, index)| *out = *index as f32);
    });
}
