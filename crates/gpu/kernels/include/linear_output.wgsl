{# The epilogue of a linear. A gated one stores each row of the gate before its row of the main
   matrix, so `STACK` stored rows make one output. A binding holds `args.matrices` whole matrices of
   experts or heads, or some outputs of a single matrix. #}
{% include "include/activation.wgsl" %}

fn holds_matrix(matrix: u32) -> bool {
    return matrix - args.first_matrix < args.matrices;
}

// The stored row for one of a matrix's rows, or for its last if there are fewer.
fn stored_row(matrix: u32, row: u32) -> u32 {
    let rows = (args.outputs * STACK + 7u) / 8u * 8u;
    return (matrix - args.first_matrix) * rows + min(row, rows - 1u);
}

// `sums` are those of the output's first and last stored row.
fn outcome(row: u32, matrix: u32, held_output: u32, sums: vec2<f32>) -> f32 {
    let column = args.first_output + held_output;
    let bias_index = matrix * args.outputs + column;
{% if summed %}
    var result = sums.y;
    {% if bias %}
    for (var slot = 0u; slot < args.slots; slot++) {
        result += routing_at(row, args.slots + slot) * bias_at(u32(routing_at(row, slot)) * args.outputs + column);
    }
    {% endif %}
    {% if shared_expert %}
    result += shared_expert_at(row, column){% if shared_gate %} * sigmoid(shared_gate_at(row, 0u)){% endif %};
    {% endif %}
{% else %}
    let main_sum = sums.y{% if bias %} + bias_at(bias_index){% endif %};
    {% if stack == 2 %}
    let result = activate_gate(sums.x{% if gate_bias %} + gate_bias_at(bias_index){% endif %}, main_sum);
    {% else %}
    let result = activate(main_sum);
    {% endif %}
{% endif %}
    return result{% if residual %} + residual_at(row, column){% endif %};
}

// Where the first output that this binding holds goes.
fn output_start(row: u32, slot: u32) -> u32 {
    return row * args.output_stride + slot * args.output_step + args.first_output;
}

fn emit(row: u32, slot: u32, matrix: u32, held_output: u32, sums: vec2<f32>) {
    output[output_start(row, slot) + held_output] = outcome(row, matrix, held_output, sums);
}
