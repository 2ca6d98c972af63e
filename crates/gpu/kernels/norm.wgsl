// An RMS or layer norm with its gate and residual, one workgroup for each group of columns.
//
// A thread holds `TURNS` columns, and loads all that they need before the first sum.
// Grid: groups, rows.
{% include "include/reduce.wgsl" %}
{% include "include/activation.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.y;
    let first = group.x * args.group;
    var inputs: array<f32, TURNS>;
    var gains: array<f32, TURNS>;
    var offsets: array<f32, TURNS>;
    var sum = 0.0;
    for (var turn = 0u; turn < trips(TURNS); turn++) {
        let index = min(turn * THREADS + thread, args.group - 1u);
        inputs[turn] = input_at(row, first + index);
        sum += select(0.0, inputs[turn], turn * THREADS + thread < args.group);
        let gating = {{ "activate(gate_at(row, first + index))" if gate else "1.0" }};
        gains[turn] = gating{% if weight %} * weight_at({% if whole_weight %}first + {% endif %}index){% endif %};
        offsets[turn] = {{ "gating * bias_at(index)" if bias else "0.0" }}{% if residual %} + residual_at(row, first + index){% endif %};
    }
    let mean = {{ "workgroup_sum(sum, thread) / f32(args.group)" if centred else "0.0" }};
    var squares = 0.0;
    for (var turn = 0u; turn < trips(TURNS); turn++) {
        inputs[turn] = select(0.0, inputs[turn] - mean, turn * THREADS + thread < args.group);
        squares += inputs[turn] * inputs[turn];
    }
    let factor = inverseSqrt(workgroup_sum(squares, thread) / f32(args.group) + args.eps);
    for (var turn = 0u; turn < trips(TURNS); turn++) {
        if turn * THREADS + thread < args.group {
            let result = inputs[turn] * factor * gains[turn] + offsets[turn];
            output[row * args.output_stride + first + turn * THREADS + thread] = args.scale * result;
        }
    }
}
