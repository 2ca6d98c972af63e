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
fn emit(row: u32, slot: u32, matrix: u32, held_output: u32, sums: vec2<f32>) {
    let column = args.first_output + held_output;
    let bias_index = matrix * args.outputs + column;
    let main_sum = sums.y{% if bias %} + bias_at(bias_index){% endif %};
{% if stack == 2 %}
    let result = activate_gate(sums.x{% if gate_bias %} + gate_bias_at(bias_index){% endif %}, main_sum);
{% else %}
    let result = activate(main_sum);
{% endif %}
    let at = row * args.output_stride + slot * args.output_step + column;
    output[at] = result{% if residual %} + residual_at(row, column){% endif %};
}
