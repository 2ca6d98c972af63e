//! The gated delta rule, token by token. An item is one value head of one sequence.
//!
//! A slot has, for each head, its state and then a record for each tentative row: the normalised
//! key, the padded value, the decay and beta.

use super::{Pass, Slots, scale};
use crate::kernels::{DELTA_STRIP, DeltaToken, Kernels};
use crate::memory::{Divided, carve, carved};
use crate::threads::Threads;
use kiln_program::op::{GatedDelta, NormKind};
use kiln_program::{Activation, SlotId};

#[derive(Clone, Copy)]
pub struct Head {
    pub key_width: usize,
    pub value_width: usize,
}

impl Head {
    fn padded_width(self) -> usize {
        self.value_width.next_multiple_of(DELTA_STRIP)
    }

    fn state_floats(self) -> usize {
        self.key_width * self.padded_width()
    }

    fn record_floats(self) -> usize {
        self.key_width + self.padded_width() + 2
    }

    pub fn slot_floats(self, tentative: usize) -> usize {
        carved(&[self.state_floats() + tentative * self.record_floats()])
    }

    /// A state for tentative rows, a record, a query and an output.
    fn scratch_parts(self) -> [usize; 4] {
        [self.state_floats(), self.record_floats(), self.key_width, self.padded_width()]
    }

    pub fn scratch(self) -> usize {
        carved(&self.scratch_parts())
    }

    fn token<'a>(self, query: &'a [f32], record: &'a [f32]) -> DeltaToken<'a> {
        let (key, rest) = record.split_at(self.key_width);
        let (value, rest) = rest.split_at(self.padded_width());
        DeltaToken { query, key, value, decay: rest[0], beta: rest[1] }
    }
}

pub fn delta(
    pass: &Pass,
    op: &GatedDelta,
    (shape, state): (Head, &mut Slots),
    threads: &mut Threads,
    out: &mut [f32],
) {
    let (kernels, heads) = (pass.kernels, op.decay.width);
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
        let [draft_state, record, query, result] = carve(scratch, shape.scratch_parts());
        query.fill(0.0);
        for record in saved.chunks(shape.record_floats()).take(recurrence.replay) {
            kernels.advance_delta(state, &shape.token(query, record), result);
        }

        let first_tentative = sequence.rows.end - recurrence.tentative;
        for row in sequence.rows.clone() {
            read_token(pass, op, shape, (row, head), query, record);
            if row == first_tentative {
                draft_state.copy_from_slice(state);
            }
            let state = match row.checked_sub(first_tentative) {
                Some(index) => {
                    saved[index * record.len()..][..record.len()].copy_from_slice(record);
                    &mut *draft_state
                }
                None => &mut *state,
            };
            kernels.advance_delta(state, &shape.token(query, record), result);
            // SAFETY: this head of this sequence's rows belongs to this item.
            let out =
                unsafe { out.part((row * heads + head) * shape.value_width, shape.value_width) };
            out.copy_from_slice(&result[..shape.value_width]);
        }
    });
}

fn read_token(
    pass: &Pass,
    op: &GatedDelta,
    shape: Head,
    (row, head): (usize, usize),
    query: &mut [f32],
    record: &mut [f32],
) {
    let Head { key_width, value_width } = shape;
    let key_head = head / (op.decay.width / (op.key.width / key_width));
    let (key, rest) = record.split_at_mut(key_width);
    let (value, rest) = rest.split_at_mut(shape.padded_width());
    unit_length(pass.kernels, pass.rows(op.key).head(row, key_head, key_width), key);
    unit_length(pass.kernels, pass.rows(op.query).head(row, key_head, key_width), query);
    scale(query, (key_width as f32).sqrt().recip());
    value[..value_width].copy_from_slice(pass.rows(op.value).head(row, head, value_width));
    value[value_width..].fill(0.0);

    let gate = pass.rows(op.decay).row(row)[head] + op.decay_bias[head];
    let softplus = gate.max(0.0) + (-gate.abs()).exp().ln_1p();
    rest[0] = (-op.decay_rate[head] * softplus).exp();
    rest[1] = Activation::Sigmoid.apply(pass.rows(op.beta).row(row)[head]);
}

/// `head / sqrt(Σ head² + 1e-6)`.
fn unit_length(kernels: &dyn Kernels, head: &[f32], unit: &mut [f32]) {
    let count = head.len() as f32;
    unit.copy_from_slice(head);
    kernels.normalize(unit, NormKind::Rms, 1e-6 / count, None);
    scale(unit, count.sqrt().recip());
}
