// Norms, turns and encodes keys and values into their pages, one head for each team.
// Grid: heads, rows.
{% import "include/heads.wgsl" as heads %}
{% include "include/reduce.wgsl" %}
{% include "include/step.wgsl" %}
{{ heads.common() }}
{% include "include/cache.wgsl" %}
{% include "include/cache_write.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    store_head(row_sequence(group.y), group.y, group.x, vec2(0u, GROUPS), lane);
}
