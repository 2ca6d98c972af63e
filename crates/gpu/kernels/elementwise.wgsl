// An activation, with another value added or multiplied in, one number for each thread.
// Grid: columns, rows.
{% include "include/activation.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < args.width {
{% if factor %}
        let result = activate_gate(input_at(id.y, id.x), factor_at(id.y, id.x));
{% else %}
        let result = activate(input_at(id.y, id.x)){% if addend %} + addend_at(id.y, id.x){% endif %};
{% endif %}
        output[id.y * args.output_stride + id.x] = args.scale * result;
    }
}
