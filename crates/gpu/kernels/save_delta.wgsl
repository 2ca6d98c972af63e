// Keeps the inputs of tentative rows, after a delta kernel whose workgroups share a head.
// Grid: 1, value heads, sequences.
{% include "include/delta_inputs.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    save_tentative(nth_sequence(group.z), group.y, thread);
}
