//! The gated delta rule and the selective scan, token by token. An item is one value head of one
//! sequence.
//!
//! A slot has, for each head, its state and then the record of each tentative row.

use super::{Pass, Slots, scale};
use crate::kernels::Kernels;
use crate::kernels::delta::Head;
use crate::memory::{Divided, carve, carved};
use crate::threads::Threads;
use kiln_program::op::{GatedDelta, NormKind, SelectiveScan};
use kiln_program::{Activation, MAX_TENTATIVE, SlotId};
use std::ops::Range;

/// The tokens that are prepared at a time. A draft or a replay fits.
const AT_ONCE: usize = 2 * MAX_TENTATIVE;

/// One head's share of a slot.
pub fn slot_floats(head: Head, tentative: usize) -> usize {
    carved(&[head.state_floats() + tentative * head.record_floats()])
}

/// A state for tentative rows, then records, queries and outputs.
fn scratch_parts(head: Head) -> [usize; 4] {
    let [records, queries, outputs] =
        [head.record_floats(), head.key_width, head.padded_width()].map(|floats| AT_ONCE * floats);
    [head.state_floats(), records, queries, outputs]
}

pub fn scratch(head: Head) -> usize {
    carved(&scratch_parts(head))
}

/// What differs between the two ops.
pub trait Rule: Sync {
    fn heads(&self) -> usize;

    /// Fills the query and the record of one head of a row.
    fn read(
        &self,
        pass: &Pass,
        shape: Head,
        at: (usize, usize),
        query: &mut [f32],
        record: &mut [f32],
    );

    /// Makes that head's output from the state's `answer` to its query.
    fn finish(&self, pass: &Pass, at: (usize, usize), answer: &mut [f32], out: &mut [f32]);
}

pub fn recur(
    pass: &Pass,
    op: &dyn Rule,
    (shape, state): (Head, &mut Slots),
    threads: &mut Threads,
    out: &mut [f32],
) {
    let (kernels, heads) = (pass.kernels, op.heads());
    let head_floats = state.slot_floats / heads;
    let (slots, out) = (Divided::new(&mut state.numbers), Divided::new(out));
    threads.run(pass.step.sequences.len() * heads, &|item, scratch| {
        let (sequence, head) = (&pass.step.sequences[item / heads], item % heads);
        let recurrence = sequence.recurrence.expect("the step was validated");
        let start = |slot: SlotId| (slot.index() * heads + head) * head_floats;
        // SAFETY: no other sequence uses this slot, and this item has the head.
        let slot = unsafe { slots.part(start(recurrence.destination), head_floats) };
        match recurrence.source {
            None => slot[..shape.state_floats()].fill(0.0),
            Some(source) if source == recurrence.destination => {}
            // SAFETY: no sequence of this step writes the source.
            Some(source) => slot.copy_from_slice(unsafe { slots.view(start(source), head_floats) }),
        }
        let (state, saved) = slot.split_at_mut(shape.state_floats());
        let [draft_state, records, queries, results] = carve(scratch, scratch_parts(shape));
        // Replayed rows have no output, so it does not matter what the queries hold.
        let replayed = &saved[..recurrence.replay * shape.record_floats()];
        kernels.advance_delta(shape, state, replayed, queries, results);

        let mut advance = |state: &mut [f32], rows: Range<usize>, records: &mut [f32]| {
            let records = &mut records[..rows.len() * shape.record_floats()];
            let tokens =
                records.chunks_mut(shape.record_floats()).zip(queries.chunks_mut(shape.key_width));
            for (row, (record, query)) in rows.clone().zip(tokens) {
                op.read(pass, shape, (row, head), query, record);
            }
            kernels.advance_delta(shape, state, records, queries, results);
            for (row, result) in rows.zip(results.chunks_mut(shape.padded_width())) {
                let width = shape.value_width;
                // SAFETY: this head of this sequence's rows belongs to this item.
                let out = unsafe { out.part((row * heads + head) * width, width) };
                op.finish(pass, (row, head), &mut result[..width], out);
            }
        };
        let tentative = sequence.rows.end - recurrence.tentative..sequence.rows.end;
        for first in (sequence.rows.start..tentative.start).step_by(AT_ONCE) {
            advance(state, first..tentative.start.min(first + AT_ONCE), records);
        }
        if !tentative.is_empty() {
            draft_state.copy_from_slice(state);
            advance(draft_state, tentative, saved);
        }
    });
}

impl Rule for GatedDelta {
    fn heads(&self) -> usize {
        self.decay.width
    }

    fn read(
        &self,
        pass: &Pass,
        shape: Head,
        (row, head): (usize, usize),
        query: &mut [f32],
        record: &mut [f32],
    ) {
        let Head { key_width, value_width, .. } = shape;
        let key_heads = self.key.width / key_width;
        let key_head =
            if self.tiled { head % key_heads } else { head / (self.decay.width / key_heads) };
        let (key, rest) = record.split_at_mut(key_width);
        let (value, rest) = rest.split_at_mut(shape.padded_width());
        unit_length(pass.kernels, pass.rows(self.key).head(row, key_head, key_width), key);
        unit_length(pass.kernels, pass.rows(self.query).head(row, key_head, key_width), query);
        scale(query, (key_width as f32).sqrt().recip());
        value[..value_width].copy_from_slice(pass.rows(self.value).head(row, head, value_width));
        value[value_width..].fill(0.0);

        let gate = pass.rows(self.decay).row(row)[head] + self.decay_bias[head];
        let softplus = gate.max(0.0) + (-gate.abs()).exp().ln_1p();
        rest[0] = (-self.decay_rate[head] * softplus).exp();
        rest[1] = Activation::Sigmoid.apply(pass.rows(self.beta).row(row)[head]);
    }

    fn finish(&self, _: &Pass, _: (usize, usize), answer: &mut [f32], out: &mut [f32]) {
        out.copy_from_slice(answer);
    }
}

impl Rule for SelectiveScan {
    fn heads(&self) -> usize {
        self.step.width
    }

    fn read(
        &self,
        pass: &Pass,
        shape: Head,
        (row, head): (usize, usize),
        query: &mut [f32],
        record: &mut [f32],
    ) {
        let Head { key_width, value_width, .. } = shape;
        let key_head = head / (self.heads() / (self.key.width / key_width));
        let (key, rest) = record.split_at_mut(key_width);
        let (value, rest) = rest.split_at_mut(shape.padded_width());
        key.copy_from_slice(pass.rows(self.key).head(row, key_head, key_width));
        query.copy_from_slice(pass.rows(self.query).head(row, key_head, key_width));
        value[..value_width].copy_from_slice(pass.rows(self.value).head(row, head, value_width));
        value[value_width..].fill(0.0);
        let step = self.step_size(head, pass.rows(self.step).row(row)[head]);
        rest.copy_from_slice(&[(-self.decay_rate[head] * step).exp(), step]);
    }

    fn finish(
        &self,
        pass: &Pass,
        (row, head): (usize, usize),
        answer: &mut [f32],
        out: &mut [f32],
    ) {
        let value = pass.rows(self.value).head(row, head, out.len());
        pass.kernels.blend(answer, 1.0, value, self.skip[head]);
        out.copy_from_slice(pass.rows(self.gate).head(row, head, out.len()));
        pass.kernels.gate(Activation::Silu, out, answer);
    }
}

/// `head / sqrt(Σ head² + 1e-6)`.
fn unit_length(kernels: &dyn Kernels, head: &[f32], unit: &mut [f32]) {
    let count = head.len() as f32;
    unit.copy_from_slice(head);
    kernels.normalize(unit, NormKind::Rms, 1e-6 / count, None);
    scale(unit, count.sqrt().recip());
}
