//! Ops that move whole rows.

use super::Pass;
use crate::op::{
    Embed, EmbedIndex, EmbedNgrams, GatherRows, Join, Splice, SpliceMedia, StoreMedia,
};
use crate::{NO_ROW, Token};

pub(super) fn embed(pass: &Pass, op: &Embed) -> Vec<f32> {
    let mut output = vec![0.0; pass.step.positions.len() * op.table.columns()];
    for (row, out) in output.chunks_mut(op.table.columns()).enumerate() {
        let entry = match op.index {
            EmbedIndex::Position(axis) => pass.step.positions[row][axis] as usize,
            EmbedIndex::Token => match pass.step.tokens[row] {
                Token::Known(token) => token.index(),
                Token::Picked(pick) => pass.picked[pick as usize].index().min(op.table.rows() - 1),
            },
        };
        pass.weight(&op.table).decode_row(entry, out);
        out.iter_mut().for_each(|x| *x *= op.scale);
    }
    output
}

pub(super) fn embed_ngrams(pass: &Pass, op: &EmbedNgrams) -> Vec<f32> {
    let (heads, width) = (op.sizes.len(), op.table.columns());
    let mut output = vec![0.0; pass.rows(op.tokens).len() * heads * width];
    for (index, out) in output.chunks_mut(width).enumerate() {
        let entry = op.entry(index % heads, pass.row(op.tokens, index / heads));
        pass.weight(&op.table).decode_row(entry, out);
    }
    output
}

pub(super) fn gather(pass: &Pass, op: &GatherRows) -> Vec<f32> {
    let zeros = vec![0.0; op.input.width];
    let source = |&row: &u32| if row == NO_ROW { &zeros } else { pass.row(op.input, row as usize) };
    let mut output = Vec::new();
    for taps in pass.step.table(op.table).chunks(op.taps) {
        match op.join {
            Join::SideBySide => output.extend(taps.iter().flat_map(source)),
            Join::Sum => {
                let sum = |column: usize| taps.iter().map(|row| source(row)[column]).sum::<f32>();
                output.extend((0..op.input.width).map(sum));
            }
        }
    }
    output
}

pub(super) fn store_media(pass: &Pass, op: &StoreMedia, media: &mut [f32], media_width: usize) {
    for (row, &target) in pass.step.table(op.table).iter().enumerate() {
        if target != NO_ROW {
            media[target as usize * media_width + op.column..][..op.input.width]
                .copy_from_slice(pass.row(op.input, row));
        }
    }
}

pub(super) fn splice(pass: &Pass, op: &SpliceMedia, media: &[f32], media_width: usize) -> Vec<f32> {
    let mut output = Vec::new();
    for row in pass.rows(op.input) {
        let input = pass.row(op.input, row);
        match pass.step.media_rows.get(row) {
            None | Some(&NO_ROW) => output.extend(input),
            Some(&source) => {
                let stored = &media[source as usize * media_width + op.column..];
                output.extend(input.iter().zip(stored).map(|(x, stored)| match op.mode {
                    Splice::Replace => *stored,
                    Splice::Add => x + stored,
                }));
            }
        }
    }
    output
}
