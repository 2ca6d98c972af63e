// Merges the splits of one query's attention, and undoes a compressed cache's rotation.
//
// Each thread weighs one split, so there are at most `THREADS`. The teams then share out the splits
// to add them up, and the first team finishes the head.
// Grid: query heads, rows of a sequence, sequences.
{% import "include/heads.wgsl" as heads %}
{% include "include/reduce.wgsl" %}
{% include "include/step.wgsl" %}
{% include "include/activation.wgsl" %}
{% include "include/visibility.wgsl" %}
{{ heads.common() }}

const TEAMS = THREADS / LANES;
var<workgroup> split_weights: array<f32, THREADS>;
var<workgroup> team_results: array<f32, TEAMS * WIDTH>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let sequence = walked_sequence(group.z);
    if group.y >= sequence.rows {
        return;
    }
    let tokens = visible(sequence, group.y) - first_split_token(sequence);
    let first_split = tokens.x / args.span;
    let splits = (tokens.y - 1u) / args.span + 1u - first_split;
    let start = partial_at(sequence, group.y, group.x, first_split);

    let own = start + min(thread, splits - 1u) * PARTIAL_WIDTH + VALUE_WIDTH;
    let own_total = partials[own + 1u];
    let reference = workgroup_max(partials[own], thread);
    let weight = select(0.0, exp2(max(partials[own] - reference, -120.0)), thread < splits);
    split_weights[thread] = weight;
    let total = workgroup_sum(weight * own_total, thread);
    workgroupBarrier();

    let lane = thread % LANES;
    var head: Head;
    for (var first = thread / LANES; first < splits; first += 4u * TEAMS) {
        for (var turn = 0u; turn < trips(4u); turn++) {
            let split = first + turn * TEAMS;
            let at = start + min(split, splits - 1u) * PARTIAL_WIDTH + lane;
            for (var index = 0u; index < trips(SHARE); index++) {
                head[index] += split_weights[split] * partials[at + index * LANES];
            }
        }
    }
    for (var index = 0u; index < trips(SHARE); index++) {
        team_results[thread / LANES * WIDTH + index * LANES + lane] = head[index];
    }
    workgroupBarrier();
    if thread >= LANES {
        return;
    }
    for (var team = 1u; team < min(TEAMS, splits); team++) {
        for (var index = 0u; index < trips(SHARE); index++) {
            head[index] += team_results[team * WIDTH + index * LANES + lane];
        }
    }
{% if turbo %}
    hadamard(&head, lane);
    flip_signs(&head, lane);
{% endif %}
    let factor = normaliser(group.x, reference, total);
    for (var index = 0u; index < trips(SHARE); index++) {
        emit(sequence.first_row + group.y, group.x, index * LANES + lane, head[index] * factor);
    }
}
