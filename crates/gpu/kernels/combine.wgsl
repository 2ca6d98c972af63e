// Weighs and adds the results of a row's experts, one number for each thread.
// Grid: columns, rows.
{% include "include/activation.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= args.width {
        return;
    }
    var result = 0.0;
    for (var slot = 0u; slot < CHOSEN; slot++) {
        result += routing_at(id.y, CHOSEN + slot) * input_at(id.y, slot * args.width + id.x);
    }
{% if shared_expert %}
    result += shared_expert_at(id.y, id.x){% if shared_gate %} * sigmoid(shared_gate_at(id.y, 0u)){% endif %};
{% endif %}
{% if residual %}
    result += residual_at(id.y, id.x);
{% endif %}
    output[id.y * args.output_stride + id.x] = result;
}
