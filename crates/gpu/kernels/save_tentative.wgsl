// Keeps the inputs of a draft's rows, side by side, for the step that replays the accepted ones.
//
// It runs after the recurrent kernel, whose workgroups may still be reading the rows saved before.
// Grid: columns, tentative rows, sequences.
{% include "include/step.wgsl" %}

fn saved_number(row: u32, saved_column: u32) -> f32 {
    var column = saved_column;
{% for name in operands %}
    if column < args.{{ name }}_width {
        return {{ name }}_at(row, column);
    }
    column -= args.{{ name }}_width;
{% endfor %}
    return 0.0;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let sequence = nth_sequence(id.z);
    if id.x < args.width && id.y < sequence.tentative {
        let row = sequence.first_row + sequence.rows - sequence.tentative + id.y;
        saved[(sequence.destination * MAX_TENTATIVE + id.y) * args.width + id.x] = saved_number(row, id.x);
    }
}
