// A causal convolution. A thread takes one channel through `BLOCK` rows of a sequence.
//
// Only a sequence's first block reads the slot, so that block also writes it: source and destination
// may be the same. It keeps the inputs of tentative rows, for the step that replays them.
// `state` is [slots, taps - 1, channels] and `saved` is [slots, rows, channels].
// Grid: channels, blocks, sequences.
{% include "include/step.wgsl" %}
{% include "include/activation.wgsl" %}

const HISTORY = TAPS - 1u;

// A sequence's inputs as one stream: the slot's history, the replayed rows, and the step's rows.
fn stream(sequence: Sequence, index: u32, channel: u32) -> f32 {
    if index >= HISTORY + sequence.replay {
        return input_at(sequence.first_row + index - HISTORY - sequence.replay, channel);
    }
{% if saved %}
    if index >= HISTORY {
        return saved[(sequence.source * MAX_TENTATIVE + index - HISTORY) * args.width + channel];
    }
{% endif %}
    if sequence.source == NONE {
        return 0.0;
    }
    return state[(sequence.source * HISTORY + index) * args.width + channel];
}

{% if saved %}
fn save_tentative(sequence: Sequence, channel: u32) {
    let end = sequence.first_row + sequence.rows;
    // All loads come before the first store, so that they are in flight together.
    var inputs: array<f32, MAX_TENTATIVE>;
    for (var row = 0u; row < trips(MAX_TENTATIVE); row++) {
        inputs[row] = input_at(min(end - sequence.tentative + row, end - 1u), channel);
    }
    for (var row = 0u; row < trips(MAX_TENTATIVE); row++) {
        saved[(sequence.destination * MAX_TENTATIVE + row) * args.width + channel] = inputs[row];
    }
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let sequence = nth_sequence(id.z);
    let channel = id.x;
    let first = id.y * BLOCK;
    if channel >= args.width || first >= sequence.rows {
        return;
    }
    var weights: array<f32, TAPS>;
    var window: array<f32, TAPS>;
    for (var tap = 0u; tap < TAPS; tap++) {
        weights[tap] = weight_at(channel * TAPS + tap);
        window[tap] = stream(sequence, sequence.replay + first + tap, channel);
    }
    var history: array<f32, HISTORY>;
    if first == 0u {
        for (var tap = 0u; tap < HISTORY; tap++) {
            history[tap] = stream(sequence, sequence.replay + sequence.rows - sequence.tentative + tap, channel);
        }
        for (var tap = 0u; tap < HISTORY; tap++) {
            state[(sequence.destination * HISTORY + tap) * args.width + channel] = history[tap];
        }
{% if saved %}
        if sequence.tentative > 0u {
            save_tentative(sequence, channel);
        }
{% endif %}
    }
    let end = sequence.first_row + min(first + BLOCK, sequence.rows);
    for (var row = sequence.first_row + first; row < end; row++) {
        var sum = {{ "bias_at(channel)" if bias else "0.0" }};
        for (var tap = 0u; tap < TAPS; tap++) {
            sum += weights[tap] * window[tap];
        }
        for (var tap = 0u; tap < HISTORY; tap++) {
            window[tap] = window[tap + 1u];
        }
        window[HISTORY] = input_at(min(row + 1u, end - 1u), channel);
        output[row * args.output_stride + channel] = activate(sum);
    }
}
