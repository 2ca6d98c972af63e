//! Ops that make each row of their output on its own.

use super::{Pass, add, scale};
use crate::threads::Threads;
use kiln_program::op::{
    Elementwise, Embed, EmbedIndex, GatherRows, Join, Norm, Operand, Splice, SpliceMedia,
    StoreMedia,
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

/// Needs a row of scratch.
pub fn norm(pass: &Pass, op: &Norm, threads: &mut Threads, out: &mut [f32]) {
    let (kernels, input) = (pass.kernels, pass.rows(op.input));
    let (gate, residual) = (pass.optional(op.gate), pass.optional(op.residual));
    threads.for_rows(out, input.width, &|row, out, scratch| {
        let normed = if gate.is_some() { &mut scratch[..input.width] } else { &mut *out };
        normed.copy_from_slice(input.row(row));
        for group in normed.chunks_mut(op.group) {
            kernels.normalize(group, op.kind, op.eps, op.weight.as_deref());
            if let Some(bias) = &op.bias {
                add(kernels, group, bias);
            }
        }
        if let Some(gate) = gate {
            out.copy_from_slice(gate.row(row));
            kernels.gate(Activation::Silu, out, scratch);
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
