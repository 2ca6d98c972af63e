// Chooses a row's experts. One team takes the best that is left, `CHOSEN` times.
//
// A thread holds every `LANES`th expert's score and merit in registers.
// Grid: 1, rows.
{% include "include/reduce.wgsl" %}
{% include "include/activation.wgsl" %}

const SHARE = (EXPERTS + LANES - 1u) / LANES;
alias Share = array<f32, SHARE>;

var<workgroup> scores: array<f32, SHARE * LANES>;
var<workgroup> winners: array<u32, CHOSEN>;

{% if groups %}
const GROUP_SIZE = EXPERTS / GROUPS;
var<workgroup> all_merits: array<f32, SHARE * LANES>;
var<workgroup> ranks: array<f32, GROUPS>;

fn drop_worse_groups(merits: ptr<function, Share>, lane: u32) {
    for (var index = 0u; index < trips(SHARE); index++) {
        all_merits[index * LANES + lane] = merits[index];
    }
    workgroupBarrier();
    for (var group = lane; group < GROUPS; group += LANES) {
        var best = vec2(LOWEST);
        for (var index = 0u; index < GROUP_SIZE; index++) {
            let merit = all_merits[group * GROUP_SIZE + index];
            best = vec2(max(best.x, merit), max(best.y, min(best.x, merit)));
        }
        ranks[group] = best.x{{ " + best.y" if ranked_by == 2 else "" }};
    }
    workgroupBarrier();
    for (var index = 0u; index < trips(SHARE); index++) {
        let own = min((index * LANES + lane) / GROUP_SIZE, GROUPS - 1u);
        var better = 0u;
        for (var group = 0u; group < trips(GROUPS); group++) {
            better += u32(ranks[group] > ranks[own] || (ranks[group] == ranks[own] && group < own));
        }
        merits[index] = select(LOWEST, merits[index], better < KEPT);
    }
}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) lane: u32) {
    let row = group.y;
    var merits: Share;
    var highest = LOWEST;
    for (var index = 0u; index < trips(SHARE); index++) {
        merits[index] = input_at(row, min(index * LANES + lane, EXPERTS - 1u));
        highest = max(highest, merits[index]);
    }
{% if softmax %}
    highest = team_max(highest);
    var total = 0.0;
    for (var index = 0u; index < trips(SHARE); index++) {
        merits[index] = exp(min(merits[index] - highest, 0.0));
        total += select(0.0, merits[index], index * LANES + lane < EXPERTS);
    }
    total = team_sum(total);
{% endif %}
    for (var index = 0u; index < trips(SHARE); index++) {
        let expert = index * LANES + lane;
        let score = {{ "merits[index] / total" if softmax else "sigmoid(merits[index])" }};
        scores[expert] = score;
        let merit = score{% if selection_bias %} + selection_bias_at(min(expert, EXPERTS - 1u)){% endif %};
        merits[index] = select(LOWEST, merit, expert < EXPERTS);
    }
{% if groups %}
    drop_worse_groups(&merits, lane);
{% endif %}

    for (var slot = 0u; slot < trips(CHOSEN); slot++) {
        var best = LOWEST;
        var expert = 0u;
        for (var index = 0u; index < trips(SHARE); index++) {
            expert = select(expert, index * LANES + lane, merits[index] > best);
            best = max(best, merits[index]);
        }
        // The clamp keeps the index valid even if the logits were not numbers.
        let winner = min(team_min(select(NONE, expert, best == team_max(best))), EXPERTS - 1u);
        winners[slot] = winner;
        for (var index = 0u; index < trips(SHARE); index++) {
            merits[index] = select(merits[index], LOWEST, index * LANES + lane == winner);
        }
    }
    workgroupBarrier();

    var scale = args.scale;
{% if normalized %}
    var chosen_total = 1e-20;
    for (var slot = 0u; slot < trips(CHOSEN); slot++) {
        chosen_total += scores[winners[slot]];
    }
    scale /= chosen_total;
{% endif %}
    for (var slot = lane; slot < CHOSEN; slot += LANES) {
        let expert = winners[slot];
        output[row * args.output_stride + slot] = f32(expert);
        let weight = scores[expert] * scale{% if expert_scales %} * expert_scales_at(expert){% endif %};
        output[row * args.output_stride + SLOTS + slot] = weight;
    }
{% if slots > chosen %}
    output[row * args.output_stride + CHOSEN] = f32(EXPERTS);
    output[row * args.output_stride + SLOTS + CHOSEN] = {{ "sigmoid(shared_gate_at(row, 0u))" if shared_gate else "1.0" }};
{% endif %}
}
