// Copies one half of a buffer to the other, to measure the memory's bandwidth.
// Grid: blocks of `4 * THREADS` quads.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first = group.x * 4u * THREADS + thread;
{% for turn in range(4) %}
    let quad{{ turn }} = data[first + {{ turn }}u * THREADS];
{% endfor %}
{% for turn in range(4) %}
    data[args.quads + first + {{ turn }}u * THREADS] = quad{{ turn }};
{% endfor %}
}
