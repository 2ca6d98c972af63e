// The gated delta rule, token by token, with the state in registers.
//
// Eight threads share `TURNS` columns of a head's matrix, and a workgroup takes `COLUMNS` of them.
// Its teams normalise `BLOCK` tokens at a time into workgroup memory. With a `gate` it has all of
// a head's columns, and also does the gated norm that follows and keeps the tentative rows.
// Grid: columns, value heads, sequences.
{% from "include/loops.wgsl" import levels %}
{% include "include/delta_inputs.wgsl" %}
{% set quads = range((key_width + 31) // 32) %}

const COLUMNS = THREADS / 8u * TURNS;

var<workgroup> queries: array<vec4<f32>, BLOCK * PADDED / 4u>;
var<workgroup> keys: array<vec4<f32>, BLOCK * PADDED / 4u>;
var<workgroup> values: array<f32, BLOCK * COLUMNS>;
var<workgroup> rates: array<vec2<f32>, BLOCK>;
{% if gate %}
var<workgroup> answers: array<f32, BLOCK * COLUMNS>;
// The norm's weight and gate together.
var<workgroup> gains: array<f32, BLOCK * COLUMNS>;
{% endif %}

fn stage(sequence: Sequence, token: u32, place: u32, group: vec3<u32>, lane: u32) {
    let head = group.y;
    var own_queries = array<vec4<f32>, SHARE>();
    var own_keys = array<vec4<f32>, SHARE>();
    var squares = vec2(0.0);
    let given = decay_and_beta(sequence, token, head);
    for (var index = 0u; index < trips(SHARE); index++) {
        own_queries[index] = query_quad(sequence, token, head, index * LANES + lane);
        own_keys[index] = key_quad(sequence, token, head, index * LANES + lane);
        squares += vec2(dot(own_queries[index], own_queries[index]), dot(own_keys[index], own_keys[index]));
    }
    for (var index = 0u; index < trips((COLUMNS + LANES - 1u) / LANES); index++) {
        let own = min(index * LANES + lane, COLUMNS - 1u);
        let column = min(group.x * COLUMNS + own, VALUE_WIDTH - 1u);
        values[place * COLUMNS + own] = value_of(sequence, token, head, column);
{% if gate %}
        let gating = gate_at(row_of(sequence, token), head * VALUE_WIDTH + column);
        gains[place * COLUMNS + own] = activate(gating){{ " * weight_at(column)" if weight else "" }};
{% endif %}
    }
    rates[place] = rates_of(given, head);
{% call(bit) levels(1, lanes) %}
    squares += vec2(subgroupShuffleXor(squares.x, {{ bit }}), subgroupShuffleXor(squares.y, {{ bit }}));
{% endcall %}
    let factors = inverseSqrt(squares + 1e-6);
    for (var index = 0u; index < trips(SHARE); index++) {
        let quad = index * LANES + lane;
        if quad < PADDED / 4u {
            queries[place * PADDED / 4u + quad] = own_queries[index] * (factors.x * inverseSqrt(f32(KEY_WIDTH)));
            keys[place * PADDED / 4u + quad] = own_keys[index] * factors.y;
        }
    }
}

fn emit(sequence: Sequence, token: u32, head: u32, column: u32, result: f32) {
    if column < VALUE_WIDTH && token >= sequence.replay {
        output[row_of(sequence, token) * args.output_stride + head * VALUE_WIDTH + column] = result;
    }
}

{% if gate %}
fn emit_normed(sequence: Sequence, token: u32, place: u32, head: u32, lane: u32) {
    var squares = 0.0;
    for (var column = lane; column < VALUE_WIDTH; column += LANES) {
        squares += answers[place * COLUMNS + column] * answers[place * COLUMNS + column];
    }
    let factor = inverseSqrt(team_sum(squares) / f32(VALUE_WIDTH) + args.eps);
    for (var column = lane; column < VALUE_WIDTH; column += LANES) {
        let at = place * COLUMNS + column;
        emit(sequence, token, head, column, answers[at] * factor * gains[at]);
    }
}
{% endif %}

{# Makes each turn's `NAME` the dot product of its column with the staged key or query. #}
{% macro products(name, staged) %}
{% for turn in range(turns) %}
    var {{ name }}{{ turn }} = dot({% for quad in quads %}{{ " + " if quad else "" }}{{ staged }}{{ quad }} * memory{{ turn }}_{{ quad }}{% endfor %}, vec4(1.0));
{% endfor %}
{% call(bit) levels(1, 8) %}
    {% for turn in range(turns) %}
    {{ name }}{{ turn }} += subgroupShuffleXor({{ name }}{{ turn }}, {{ bit }});
    {% endfor %}
{% endcall %}
{% endmacro %}

{% macro commit() %}
{% for turn in range(turns) %}
    if group.x * COLUMNS + column{{ turn }} < VALUE_WIDTH {
    {% for quad in quads %}
        state[sequence.destination * SLOT_QUADS + own{{ turn }} + {{ 8 * quad }}u] = memory{{ turn }}_{{ quad }};
    {% endfor %}
    }
{% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let sequence = nth_sequence(group.z);
{% for turn in range(turns) %}
    let column{{ turn }} = (thread + {{ turn * threads }}u) / 8u;
    let own{{ turn }} = (group.y * VALUE_WIDTH + min(group.x * COLUMNS + column{{ turn }}, VALUE_WIDTH - 1u)) * PADDED / 4u + thread % 8u;
    {% for quad in quads %}
    var memory{{ turn }}_{{ quad }} = vec4(0.0);
    {% endfor %}
{% endfor %}
    if sequence.source != NONE {
{% for turn in range(turns) %}
    {% for quad in quads %}
        memory{{ turn }}_{{ quad }} = state[sequence.source * SLOT_QUADS + own{{ turn }} + {{ 8 * quad }}u];
    {% endfor %}
{% endfor %}
    }
    let tokens = sequence.replay + sequence.rows;
    for (var first = 0u; first < tokens; first += BLOCK) {
        let count = min(BLOCK, tokens - first);
        for (var place = thread / LANES; place < count; place += THREADS / LANES) {
            stage(sequence, first + place, place, group, thread % LANES);
        }
        workgroupBarrier();
        for (var place = 0u; place < count; place++) {
            let token = first + place;
            if token == tokens - sequence.tentative {
{{ commit() }}
            }
            let at = place * PADDED / 4u + thread % 8u;
            let rate = rates[place];
{% for quad in quads %}
            let key{{ quad }} = keys[at + {{ 8 * quad }}u];
{% endfor %}
{{ products("recalled", "key") }}
{% for turn in range(turns) %}
            let correction{{ turn }} = rate.y * (values[place * COLUMNS + column{{ turn }}] - rate.x * recalled{{ turn }});
    {% for quad in quads %}
            memory{{ turn }}_{{ quad }} = memory{{ turn }}_{{ quad }} * rate.x + key{{ quad }} * correction{{ turn }};
    {% endfor %}
{% endfor %}
            if token < sequence.replay {
                continue;
            }
{% for quad in quads %}
            let query{{ quad }} = queries[at + {{ 8 * quad }}u];
{% endfor %}
{{ products("result", "query") }}
            if thread % 8u == 0u {
{% for turn in range(turns) %}
    {% if gate %}
                answers[place * COLUMNS + column{{ turn }}] = result{{ turn }};
    {% else %}
                emit(sequence, token, group.y, group.x * COLUMNS + column{{ turn }}, result{{ turn }});
    {% endif %}
{% endfor %}
            }
        }
        workgroupBarrier();
{% if gate %}
        for (var place = thread / LANES; place < count; place += THREADS / LANES) {
            emit_normed(sequence, first + place, place, group.y, thread % LANES);
        }
        subgroupBarrier();
{% endif %}
    }
    if sequence.tentative == 0u {
{{ commit() }}
    }
{% if saves %}
    if sequence.tentative > 0u {
        storageBarrier();
        save_tentative(sequence, group.y, thread);
    }
{% endif %}
}
