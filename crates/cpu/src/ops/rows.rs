//! Ops that make each row of their output on its own.

use super::{Pass, add, scale};
use crate::threads::Threads;
use kiln_program::op::{
    Elementwise, Embed, EmbedIndex, EmbedNgrams, GatherRows, Join, MergeStreams, Norm, Operand,
    Splice, SpliceMedia, SpreadStreams, StoreMedia,
};
use kiln_program::{Activation, NO_ROW, Token, TokenId};

/// The media store and the floats in one of its rows.
pub struct Media<'a> {
    pub numbers: &'a mut [f32],
    pub width: usize,
}

pub fn embed(pass: &Pass, op: &Embed, picked: &[TokenId], threads: &mut Threads, out: &mut [f32]) {
    let table = pass.weights.get(&op.table);
    threads.for_rows(out, table.columns, &|row, out, _| {
        let entry = match op.index {
            EmbedIndex::Position(axis) => pass.step.positions[row][axis] as usize,
            EmbedIndex::Token => match pass.step.tokens[row] {
                Token::Known(token) => token.index(),
                Token::Picked(pick) => picked[pick as usize].index().min(op.table.rows() - 1),
            },
        };
        table.decode_row(entry, out);
        scale(out, op.scale);
    });
}

pub fn embed_ngrams(pass: &Pass, op: &EmbedNgrams, threads: &mut Threads, out: &mut [f32]) {
    let (table, tokens, heads) =
        (pass.weights.get(&op.table), pass.rows(op.tokens), op.sizes.len());
    threads.for_rows(out, table.columns, &|index, out, _| {
        table.decode_row(op.entry(index % heads, tokens.row(index / heads)), out);
    });
}

/// Needs a row of scratch.
pub fn norm(pass: &Pass, op: &Norm, threads: &mut Threads, out: &mut [f32]) {
    let (kernels, input) = (pass.kernels, pass.rows(op.input));
    let (gate, residual) = (pass.optional(op.gate), pass.optional(op.residual));
    threads.for_rows(out, input.width, &|row, out, scratch| {
        let normed = if gate.is_some() { &mut scratch[..input.width] } else { &mut *out };
        normed.copy_from_slice(input.row(row));
        for (index, group) in normed.chunks_mut(op.group).enumerate() {
            let weight = op.weight.as_ref().map(|weight| &weight[index * op.weight_step()..]);
            kernels.normalize(group, op.kind, op.eps, weight);
            if let Some(bias) = &op.bias {
                add(kernels, group, bias);
            }
        }
        if let Some(gate) = gate {
            out.copy_from_slice(gate.row(row));
            kernels.gate(op.gating, out, scratch);
        }
        if let Some(residual) = residual {
            add(kernels, out, residual.row(row));
        }
        scale(out, op.scale);
    });
}

pub fn elementwise(pass: &Pass, op: &Elementwise, threads: &mut Threads, out: &mut [f32]) {
    let (kernels, input) = (pass.kernels, pass.rows(op.input));
    threads.for_rows(out, input.width, &|row, out, _| {
        out.copy_from_slice(input.row(row));
        match op.operand {
            Operand::None => kernels.activate(op.activation, out),
            Operand::Add(other) => {
                kernels.activate(op.activation, out);
                add(kernels, out, pass.rows(other).row(row));
            }
            Operand::Multiply(other) => kernels.gate(op.activation, out, pass.rows(other).row(row)),
        }
        scale(out, op.scale);
    });
}

pub fn merge_streams(pass: &Pass, op: &MergeStreams, threads: &mut Threads, out: &mut [f32]) {
    let (input, weights) = (pass.rows(op.input), pass.rows(op.weights));
    let width = input.width / op.streams;
    threads.for_rows(out, width, &|row, out, _| {
        out.fill(0.0);
        for (input, weights) in input.row(row).chunks(width).zip(weights.row(row).chunks(width)) {
            pass.kernels.add_products(out, weights, input);
        }
    });
}

pub fn spread_streams(pass: &Pass, op: &SpreadStreams, threads: &mut Threads, out: &mut [f32]) {
    let (input, gates) = (pass.rows(op.input), pass.optional(op.gates));
    threads.for_rows(out, input.width, &|index, out, _| {
        let (row, stream) = (index / op.streams, index % op.streams);
        match pass.optional(op.residual) {
            Some(residual) => out.copy_from_slice(residual.head(row, stream, input.width)),
            None => out.fill(0.0),
        }
        let gate = gates.map_or(1.0, |gates| Activation::Sigmoid.apply(gates.row(row)[stream]));
        pass.kernels.blend(out, 1.0, input.row(row), op.scale * gate);
    });
}

pub fn gather(pass: &Pass, op: &GatherRows, threads: &mut Threads, out: &mut [f32]) {
    let (input, table) = (pass.rows(op.input), pass.step.table(op.table));
    let taps = if op.join == Join::Sum { op.taps } else { 1 };
    threads.for_rows(out, input.width, &|run, out, _| {
        out.fill(0.0);
        for &source in table[run * taps..][..taps].iter().filter(|&&source| source != NO_ROW) {
            add(pass.kernels, out, input.row(source as usize));
        }
    });
}

pub fn store_media(pass: &Pass, op: &StoreMedia, media: Media) {
    let input = pass.rows(op.input);
    for (row, &target) in pass.step.table(op.table).iter().enumerate() {
        if target != NO_ROW {
            let start = target as usize * media.width + op.column;
            media.numbers[start..][..input.width].copy_from_slice(input.row(row));
        }
    }
}

pub fn splice(pass: &Pass, op: &SpliceMedia, media: Media, threads: &mut Threads, out: &mut [f32]) {
    let input = pass.rows(op.input);
    threads.for_rows(out, input.width, &|row, out, _| {
        out.copy_from_slice(input.row(row));
        if let Some(&source) = pass.step.media_rows.get(row).filter(|&&source| source != NO_ROW) {
            let stored = &media.numbers[source as usize * media.width + op.column..][..input.width];
            match op.mode {
                Splice::Replace => out.copy_from_slice(stored),
                Splice::Add => add(pass.kernels, out, stored),
            }
        }
    });
}
