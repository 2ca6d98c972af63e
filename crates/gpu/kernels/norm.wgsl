// An RMS or layer norm with its gate and residual, one workgroup for each group of columns.
// Grid: groups, rows.
{% include "include/reduce.wgsl" %}
{% include "include/activation.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = group.y;
    let first = group.x * args.group;
    var mean = 0.0;
{% if centred %}
    for (var index = thread; index < args.group; index += THREADS) {
        mean += input_at(row, first + index);
    }
    mean = workgroup_sum(mean, thread) / f32(args.group);
{% endif %}
    var squares = 0.0;
    for (var index = thread; index < args.group; index += THREADS) {
        let x = input_at(row, first + index) - mean;
        squares += x * x;
    }
    let factor = inverseSqrt(workgroup_sum(squares, thread) / f32(args.group) + args.eps);
    for (var index = thread; index < args.group; index += THREADS) {
        let column = first + index;
        var x = (input_at(row, column) - mean) * factor;
{% if weight %}
        x *= weight_at(index);
{% endif %}
{% if bias %}
        x += bias_at(index);
{% endif %}
{% if gate %}
        x *= gate_at(row, column) * sigmoid(gate_at(row, column));
{% endif %}
{% if residual %}
        x += residual_at(row, column);
{% endif %}
        output[row * args.output_stride + column] = args.scale * x;
    }
}
