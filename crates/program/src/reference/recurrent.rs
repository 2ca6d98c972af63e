//! Ops that carry state from one token to the next.

use super::{Pass, dot};
use crate::op::{CausalConvolution, GatedDelta, SelectiveScan};
use crate::{Activation, MAX_TENTATIVE, State, Value};

#[derive(Clone, Debug, Default)]
pub(super) struct Slot {
    pub state: Vec<f32>,
    /// The inputs of the rows that the last step left out of `state`.
    pub tentative: Vec<Vec<f32>>,
}

impl Slot {
    pub fn floats(state: &State) -> usize {
        state.floats() + MAX_TENTATIVE * state.input_floats()
    }
}

/// Feeds each sequence's rows to `advance`, which takes the state and a row's `inputs` side by
/// side, and returns that row's output.
fn scan(
    pass: &Pass,
    inputs: &[Value],
    slots: &mut [Slot],
    state_floats: usize,
    advance: impl Fn(&mut [f32], &[f32]) -> Vec<f32>,
) -> Vec<f32> {
    let mut output = Vec::new();
    for sequence in &pass.step.sequences {
        let recurrence = sequence.recurrence.expect("the step was validated");
        let source = recurrence.source.map(|slot| slots[slot.index()].clone());
        let Slot { mut state, tentative } = source.unwrap_or_default();
        state.resize(state_floats, 0.0);
        for input in tentative.iter().take(recurrence.replay) {
            advance(&mut state, input);
        }
        let inputs_of = |row| inputs.iter().flat_map(|&v| pass.row(v, row)).copied().collect();
        let rows: Vec<Vec<f32>> = sequence.rows.clone().map(inputs_of).collect();
        let (committed, tentative) = rows.split_at(rows.len() - recurrence.tentative);
        output.extend(committed.iter().flat_map(|input| advance(&mut state, input)));
        slots[recurrence.destination.index()] =
            Slot { state: state.clone(), tentative: tentative.to_vec() };
        output.extend(tentative.iter().flat_map(|input| advance(&mut state, input)));
    }
    output
}

pub(super) fn convolve(pass: &Pass, op: &CausalConvolution, slots: &mut [Slot]) -> Vec<f32> {
    let channels = op.input.width;
    let taps = op.weight.len() / channels;
    scan(pass, &[op.input], slots, channels * (taps - 1), |state, input| {
        let mut output = Vec::new();
        for (channel, history) in state.chunks_mut(taps - 1).enumerate() {
            let window = [history, &[input[channel]][..]].concat();
            let bias = op.bias.as_ref().map_or(0.0, |bias| bias[channel]);
            let sum = dot(&op.weight[channel * taps..][..taps], &window);
            output.push(op.activation.apply(sum + bias));
            history.copy_from_slice(&window[1..]);
        }
        output
    })
}

pub(super) fn delta(pass: &Pass, op: &GatedDelta, slots: &mut [Slot], shape: State) -> Vec<f32> {
    let State::Delta { key_heads, value_heads, key_width, value_width } = shape else {
        unreachable!("the builder checked the state");
    };
    let inputs = [op.query, op.key, op.value, op.decay, op.beta];
    scan(pass, &inputs, slots, value_heads * value_width * key_width, |state, input| {
        let (queries, rest) = input.split_at(op.query.width);
        let (keys, rest) = rest.split_at(op.key.width);
        let (values, rest) = rest.split_at(op.value.width);
        let (decays, betas) = rest.split_at(value_heads);
        let mut output = Vec::new();
        // A head's matrix is kept transposed: one run of `key_width` for each value column.
        for (head, matrix) in state.chunks_mut(value_width * key_width).enumerate() {
            let key_head =
                if op.tiled { head % key_heads } else { head / (value_heads / key_heads) };
            let start = key_head * key_width;
            let query = unit_length(&queries[start..][..key_width]);
            let key = unit_length(&keys[start..][..key_width]);
            let decay = (-op.decay_rate[head] * softplus(decays[head] + op.decay_bias[head])).exp();
            let beta = Activation::Sigmoid.apply(betas[head]);
            for (memory, value) in matrix.chunks_mut(key_width).zip(&values[head * value_width..]) {
                memory.iter_mut().for_each(|x| *x *= decay);
                let correction = beta * (value - dot(&key, memory));
                memory.iter_mut().zip(&key).for_each(|(x, k)| *x += k * correction);
                output.push(dot(&query, memory) / (key_width as f32).sqrt());
            }
        }
        output
    })
}

pub(super) fn selective_scan(
    pass: &Pass,
    op: &SelectiveScan,
    slots: &mut [Slot],
    shape: State,
) -> Vec<f32> {
    let State::Scan { key_heads, value_heads, key_width, value_width } = shape else {
        unreachable!("the builder checked the state");
    };
    let inputs = [op.query, op.key, op.value, op.step];
    let output = scan(pass, &inputs, slots, shape.floats(), |state, input| {
        let (queries, rest) = input.split_at(op.query.width);
        let (keys, rest) = rest.split_at(op.key.width);
        let (values, steps) = rest.split_at(op.value.width);
        let mut output = Vec::new();
        for (head, matrix) in state.chunks_mut(value_width * key_width).enumerate() {
            let start = head / (value_heads / key_heads) * key_width;
            let (query, key) = (&queries[start..][..key_width], &keys[start..][..key_width]);
            let step = op.step_size(head, steps[head]);
            let decay = (-op.decay_rate[head] * step).exp();
            for (memory, value) in matrix.chunks_mut(key_width).zip(&values[head * value_width..]) {
                memory.iter_mut().zip(key).for_each(|(x, k)| *x = decay * *x + k * step * value);
                output.push(dot(query, memory) + op.skip[head] * value);
            }
        }
        output
    });
    let gates = pass.rows(op.gate).flat_map(|row| pass.row(op.gate, row));
    gates.zip(output).map(|(&gate, x)| Activation::Silu.gate(gate, x)).collect()
}

fn unit_length(head: &[f32]) -> Vec<f32> {
    let length = (dot(head, head) + 1e-6).sqrt();
    head.iter().map(|x| x / length).collect()
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + (-x.abs()).exp().ln_1p()
}
