//! The causal convolution. An item is a run of channels of one sequence.
//!
//! A slot is the last `taps - 1` committed input rows, then the tentative ones. So a replay only
//! starts to read further down.

use super::{Pass, Slots};
use crate::memory::Divided;
use crate::threads::Threads;
use kiln_program::op::CausalConvolution;

const ITEM_CHANNELS: usize = 512;

pub fn slot_floats(channels: usize, taps: usize, tentative: usize) -> usize {
    channels * (taps - 1 + tentative)
}

pub fn scratch(op: &CausalConvolution) -> usize {
    op.weight.len() / op.input.width * ITEM_CHANNELS
}

/// The weights as `[tap][channel]`.
pub fn transposed_weight(op: &CausalConvolution) -> Vec<f32> {
    let (channels, taps) = (op.input.width, op.weight.len() / op.input.width);
    (0..op.weight.len())
        .map(|index| op.weight[index % channels * taps + index / channels])
        .collect()
}

pub fn convolve(
    pass: &Pass,
    op: &CausalConvolution,
    state: &mut Slots,
    threads: &mut Threads,
    out: &mut [f32],
) {
    let (kernels, input, channels) = (pass.kernels, pass.rows(op.input), op.input.width);
    let (history, runs) = (op.weight.len() / channels - 1, channels.div_ceil(ITEM_CHANNELS));
    let (slots, out) = (Divided::new(&mut state.numbers), Divided::new(out));
    threads.run(pass.step.sequences.len() * runs, &|item, scratch| {
        let (sequence, first) = (&pass.step.sequences[item / runs], item % runs * ITEM_CHANNELS);
        let recurrence = sequence.recurrence.expect("the step was validated");
        let width = ITEM_CHANNELS.min(channels - first);
        let slot_row = |slot: usize, row: usize| slot * state.slot_floats + row * channels + first;

        let earlier = &mut scratch[..history * width];
        match recurrence.source {
            Some(source) => {
                for (row, numbers) in (recurrence.replay..).zip(earlier.chunks_mut(width)) {
                    // SAFETY: no other sequence writes this slot, and this item has the channels.
                    numbers.copy_from_slice(unsafe {
                        slots.view(slot_row(source.index(), row), width)
                    });
                }
            }
            None => earlier.fill(0.0),
        }
        // The earlier rows and the step's, as one series.
        let series = |index: usize| match index.checked_sub(history) {
            Some(row) => &input.row(sequence.rows.start + row)[first..][..width],
            None => &earlier[index * width..][..width],
        };

        for (index, row) in sequence.rows.clone().enumerate() {
            // SAFETY: these channels of this sequence's rows belong to this item.
            let out = unsafe { out.part(row * channels + first, width) };
            match &op.bias {
                Some(bias) => out.copy_from_slice(&bias[first..][..width]),
                None => out.fill(0.0),
            }
            for (tap, weights) in state.weight.chunks(channels).enumerate() {
                kernels.add_products(out, &weights[first..], series(index + tap));
            }
            kernels.activate(op.activation, out);
        }

        let committed = sequence.rows.len() - recurrence.tentative;
        for row in 0..history + recurrence.tentative {
            // SAFETY: no other sequence uses this slot, and this item has the channels.
            let stored =
                unsafe { slots.part(slot_row(recurrence.destination.index(), row), width) };
            stored.copy_from_slice(series(committed + row));
        }
    });
}
