{# The end of a matvec whose threads each have sums of their own. #}
{% from "include/loops.wgsl" import levels %}
{% include "include/matvec_rows.wgsl" %}

alias Sums = array<array<f32, BANDS>, TOKENS>;

var<workgroup> team_sums: array<f32, TEAMS * TOKENS * ROWS>;

fn row_sum(token: u32, row: u32) -> f32 {
    var sum = 0.0;
    for (var team = 0u; team < TEAMS; team++) {
        sum += team_sums[(team * TOKENS + token) * ROWS + row];
    }
    return sum;
}

fn finish(group: vec3<u32>, matrix: u32, thread: u32, own_sums: Sums) {
    var sums = own_sums;
{% call(bit) levels(8, lanes) %}
    {% for token in range(tokens) %}
        {% for band in range(bands) %}
    sums[{{ token }}][{{ band }}] += subgroupShuffleXor(sums[{{ token }}][{{ band }}], {{ bit }});
        {% endfor %}
    {% endfor %}
{% endcall %}
{% for token in range(tokens) %}
    {% for band in range(bands) %}
    team_sums[(thread / LANES * TOKENS + {{ token }}u) * ROWS + {{ 8 * band }}u + thread % 8u] = sums[{{ token }}][{{ band }}];
    {% endfor %}
{% endfor %}
    workgroupBarrier();
    emit_rows(group, matrix, thread);
}
