{# Reductions whose result every thread gets. A team is `LANES` threads of one subgroup.

   Those of integers always use shuffles: NVIDIA's driver 580 can run its own instruction for them in
   just the threads that use the result. #}
{% for name, type, native, step in [
    ("sum", "f32", "subgroupAdd", "x + other"),
    ("max", "f32", "subgroupMax", "max(x, other)"),
    ("min", "u32", none, "min(x, other)"),
    ("or", "u32", none, "x | other"),
] %}
// Over the threads whose indices differ only in the bits from `low` up to, but without, `high`.
fn strided_{{ name }}(own: {{ type }}, low: u32, high: u32) -> {{ type }} {
    var x = own;
    {% for bit in [1, 2, 4, 8, 16] if bit < lanes %}
    if low <= {{ bit }}u && {{ bit }}u < high {
        let other = subgroupShuffleXor(x, {{ bit }}u);
        x = {{ step }};
    }
    {% endfor %}
    return x;
}

fn team_{{ name }}(own: {{ type }}) -> {{ type }} {
    {% if whole_subgroups and native %}
    return {{ native }}(own);
    {% else %}
    return strided_{{ name }}(own, 1u, LANES);
    {% endif %}
}

{% if name != "or" %}
var<workgroup> team_{{ name }}_results: array<{{ type }}, THREADS / LANES>;

fn workgroup_{{ name }}(own: {{ type }}, thread: u32) -> {{ type }} {
    {% if threads == lanes %}
    return team_{{ name }}(own);
    {% else %}
    let team_result = team_{{ name }}(own);
    if thread % LANES == 0u {
        team_{{ name }}_results[thread / LANES] = team_result;
    }
    workgroupBarrier();
    var x = {{ "0f" if name == "sum" else "own" }};
    for (var team = thread % LANES; team < THREADS / LANES; team += LANES) {
        let other = team_{{ name }}_results[team];
        x = {{ step }};
    }
    workgroupBarrier();
    return team_{{ name }}(x);
    {% endif %}
}
{% endif %}
{% endfor %}
