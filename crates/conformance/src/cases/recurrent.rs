//! Convolutions, the delta rule and the scan: ragged batches, snapshots, reused slots and drafts.

use super::Table;
use crate::rig::{Rig, misaligned, span};
use crate::{Sensitivity, Size, Trial};
use kiln_program::op::{CausalConvolution, GatedDelta, Norm, SelectiveScan};
use kiln_program::{Activation, NetworkBuilder, Random, Recurrence, Result, SlotId, Space, State};

pub fn add(table: &mut Table) {
    for (channels, taps) in [(131, 3), (512, 4), (40, 10)] {
        let name = format!("convolution {channels} x {taps}");
        table.add(name, Size::Small, Sensitivity::Exact, move || convolution(channels, taps));
    }
    for (size, key_heads, value_heads, key_width, value_width, prompt) in [
        (Size::Small, 2, 6, 64, 128, 70),
        (Size::Small, 1, 2, 128, 64, 70),
        (Size::Small, 3, 3, 32, 14, 20),
        (Size::Real, 16, 32, 128, 128, 130),
        (Size::Huge, 16, 32, 128, 128, 2048),
    ] {
        let name =
            format!("delta {key_heads}/{value_heads} x {key_width}/{value_width} over {prompt}");
        // Long spans may be solved in chunks, with matrix operands.
        table.add(name, size, Sensitivity::FloatWeights, move || {
            delta([key_heads, value_heads], [key_width, value_width], prompt, false)
        });
    }
    let tiled = || delta([2, 6], [64, 32], 20, true);
    table.add("delta with tiled heads", Size::Small, Sensitivity::FloatWeights, tiled);
    for (size, groups, heads, state_width, head_width, prompt) in [
        (Size::Small, 2, 6, 128, 64, 70),
        (Size::Small, 3, 3, 20, 14, 20),
        (Size::Real, 8, 64, 128, 64, 130),
        (Size::Real, 1, 48, 128, 64, 40),
        (Size::Real, 1, 4, 256, 80, 40),
        (Size::Huge, 8, 64, 128, 64, 2048),
    ] {
        let name = format!("scan {groups}/{heads} x {state_width}/{head_width} over {prompt}");
        table.add(name, size, Sensitivity::Exact, move || {
            scan([groups, heads], [state_width, head_width], prompt)
        });
    }
}

fn convolution(channels: usize, taps: usize) -> Result<Trial> {
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let mut random = Random::new(8);
    let input = misaligned(p, channels);
    let bias = random.vector(channels, 0.0, 0.5);
    for (bias, activation) in [(None, Activation::Silu), (Some(bias), Activation::Identity)] {
        let state = p.state(State::Convolution { channels, taps });
        let weight = random.vector(channels * taps, 0.0, 0.5);
        let output = p.push(CausalConvolution { state, input, weight, bias, activation })?;
        p.keep(output);
    }
    Ok(history(network, 70))
}

fn delta(heads: [usize; 2], widths: [usize; 2], prompt: usize, tiled: bool) -> Result<Trial> {
    let ([key_heads, value_heads], [key_width, value_width]) = (heads, widths);
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let mut random = Random::new(9);
    let (keys, values) = (key_heads * key_width, value_heads * value_width);
    let (mixed, gates) = (p.input(Space::Step, 2 * keys + values), misaligned(p, 2 * value_heads));
    let op = GatedDelta {
        state: p.state(State::Delta { key_heads, value_heads, key_width, value_width }),
        query: mixed.columns(0, keys),
        key: mixed.columns(keys, keys),
        value: mixed.columns(2 * keys, values),
        decay: gates.columns(0, value_heads),
        beta: gates.columns(value_heads, value_heads),
        // From heads that remember everything to heads that forget at once.
        decay_rate: [0.01, 16.0, 0.3].into_iter().cycle().take(value_heads).collect(),
        decay_bias: random.vector(value_heads, -1.0, 1.0),
        tiled,
    };
    let output = p.push(op.clone())?;
    p.keep(output);
    // Again with the gated norm that follows it in a model, where a backend may fuse the two.
    let state = p.state(State::Delta { key_heads, value_heads, key_width, value_width });
    let (gate, weight) = (Some(misaligned(p, values)), random.vector(value_width, 1.0, 0.3));
    let norm = Norm::rms(p.push(GatedDelta { state, ..op })?, weight, 1e-6);
    let gating = if tiled { Activation::Sigmoid } else { Activation::Silu };
    let output = p.push(Norm { group: value_width, gate, gating, ..norm })?;
    p.keep(output);
    Ok(history(network, prompt))
}

fn scan(heads: [usize; 2], widths: [usize; 2], prompt: usize) -> Result<Trial> {
    let ([key_heads, value_heads], [key_width, value_width]) = (heads, widths);
    let mut network = NetworkBuilder::default();
    let p = &mut network.decoder();
    let mut random = Random::new(10);
    let (keys, values) = (key_heads * key_width, value_heads * value_width);
    let (mixed, rest) =
        (p.input(Space::Step, 2 * keys + values), misaligned(p, values + value_heads));
    for step_range in [[0.0, f32::INFINITY], [0.1, 0.6]] {
        let op = SelectiveScan {
            state: p.state(State::Scan { key_heads, value_heads, key_width, value_width }),
            value: mixed.columns(0, values),
            key: mixed.columns(values, keys),
            query: mixed.columns(values + keys, keys),
            gate: rest.columns(0, values),
            step: rest.columns(values, value_heads),
            step_bias: random.vector(value_heads, -2.0, 2.0),
            decay_rate: [0.05, 64.0, 1.0].into_iter().cycle().take(value_heads).collect(),
            skip: random.vector(value_heads, 1.0, 1.0),
            step_range,
        };
        let output = p.push(op)?;
        p.keep(output);
    }
    Ok(history(network, prompt))
}

fn history(network: NetworkBuilder, prompt: usize) -> Trial {
    let moved = |source: Option<u32>, destination: u32| Recurrence {
        source: source.map(SlotId),
        destination: SlotId(destination),
        ..Recurrence::default()
    };
    let draft =
        |slot, replay, tentative| Recurrence { replay, tentative, ..moved(Some(slot), slot) };
    let stay = |slot| draft(slot, 0, 0);
    let steps: [&[(usize, Recurrence)]; 11] = [
        &[(prompt, moved(None, 2)), (1, moved(None, 0)), (2, moved(None, 1))],
        &[(1, stay(0)), (1, stay(1)), (1, stay(2))],
        &[(1, stay(2))],
        // Slot 2 is now a snapshot, which two sequences resume from.
        &[(37, moved(Some(2), 3)), (1, moved(Some(2), 4)), (3, stay(1))],
        // Slot 0 goes to a new sequence.
        &[(2, moved(None, 0)), (1, stay(3)), (1, stay(2))],
        &[(5, draft(3, 0, 4)), (9, draft(4, 0, 8)), (3, draft(0, 0, 2))],
        // The drafts are accepted in part, in full and not at all.
        &[(4, draft(3, 2, 3)), (1, draft(4, 8, 0)), (1, draft(0, 0, 0))],
        &[(3, draft(3, 1, 2))],
        &[(40, Recurrence { replay: 2, tentative: 3, ..moved(Some(3), 1) }), (1, stay(4))],
        &[(1, draft(1, 1, 0))],
        &[(1, stay(1)), (1, stay(0))],
    ];
    let mut rig = Rig::new(network);
    for sequences in steps {
        let spans: Vec<_> =
            (0..).zip(sequences).map(|(id, &(rows, _))| span(id, 0, rows)).collect();
        for (sequence, &(_, recurrence)) in rig.step(&spans).sequences.iter_mut().zip(sequences) {
            sequence.recurrence = Some(recurrence);
        }
    }
    rig.finish()
}
