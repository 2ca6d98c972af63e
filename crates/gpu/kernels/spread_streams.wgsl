// Adds a row to each stream, through that stream's gate, one number for each thread.
// Grid: columns of all streams, rows.
{% include "include/activation.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < args.width {
        var result = args.scale * input_at(id.y, id.x % args.columns);
{% if gates %}
        result *= sigmoid(gates_at(id.y, id.x / args.columns));
{% endif %}
        output[id.y * args.output_stride + id.x] = result{% if residual %} + residual_at(id.y, id.x){% endif %};
    }
}
