// Norms, turns and stores the key of the group that a row completes, one team for each row.
// Grid: 1, rows.
{% import "include/heads.wgsl" as heads %}
{% include "include/reduce.wgsl" %}
{% include "include/step.wgsl" %}
{% include "include/index.wgsl" %}
{{ heads.common() }}
{{ heads.loader("key", key_norm_width, key_weight, key_rope, group - 1) }}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let sequence = row_sequence(id.y);
    let token = sequence.context + id.y - sequence.first_row;
    if token % GROUP != GROUP - 1u {
        return;
    }
    let start = key_start(sequence, token / GROUP);
    var head = load_key(id.y, 0u, lane);
    for (var index = 0u; index < trips(SHARE); index++) {
        let octet = gather_octet(clamp(head[index], -65504.0, 65504.0));
        if lane % 8u == 0u {
            cache[start + (index * LANES + lane) / 8u * PAGE_GROUPS] = octet;
        }
    }
}
