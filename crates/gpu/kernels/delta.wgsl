// The gated delta rule, token by token, with the state in registers.
//
// Eight threads share a column of a head's matrix, and a workgroup takes `COLUMNS` of them. Its
// teams normalise `BLOCK` tokens at a time into workgroup memory: one each for decoding, more for
// long spans. `state` is [slots, heads, columns, padded key width], and a row of `saved` holds the
// query, key, value, decay and beta side by side.
// Grid: columns, value heads, sequences.
{% include "include/reduce.wgsl" %}
{% include "include/step.wgsl" %}
{% include "include/activation.wgsl" %}

const COLUMNS = THREADS / 8u;
const QUADS = (KEY_WIDTH + 31u) / 32u;
const PADDED = QUADS * 32u;

var<workgroup> queries: array<vec4<f32>, BLOCK * PADDED / 4u>;
var<workgroup> keys: array<vec4<f32>, BLOCK * PADDED / 4u>;
var<workgroup> values: array<f32, BLOCK * COLUMNS>;
// The decay and beta of each token.
var<workgroup> rates: array<vec2<f32>, BLOCK>;

{% for name, start in [
    ("query", "0u"),
    ("key", "KEY_HEADS * KEY_WIDTH"),
    ("value", "2u * KEY_HEADS * KEY_WIDTH"),
    ("decay", "2u * KEY_HEADS * KEY_WIDTH + VALUE_HEADS * VALUE_WIDTH"),
    ("beta", "2u * KEY_HEADS * KEY_WIDTH + VALUE_HEADS * (VALUE_WIDTH + 1u)"),
] %}
// The replayed tokens come before the step's.
fn {{ name }}_of(sequence: Sequence, token: u32, column: u32) -> f32 {
    {% if saved %}
    if token < sequence.replay {
        let width = 2u * KEY_HEADS * KEY_WIDTH + VALUE_HEADS * (VALUE_WIDTH + 2u);
        return saved[(sequence.source * MAX_TENTATIVE + token) * width + {{ start }} + column];
    }
    {% endif %}
    return {{ name }}_at(sequence.first_row + token - sequence.replay, column);
}
{% endfor %}

fn softplus(x: f32) -> f32 {
    let small = exp(-min(abs(x), 80.0));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

fn stage(sequence: Sequence, token: u32, place: u32, group: vec3<u32>, lane: u32) {
    let head = group.y;
    let start = {{ "head % KEY_HEADS" if tiled else "head / (VALUE_HEADS / KEY_HEADS)" }} * KEY_WIDTH;
    const SHARE = (PADDED / 4u + LANES - 1u) / LANES;
    var own_queries = array<vec4<f32>, SHARE>();
    var own_keys = array<vec4<f32>, SHARE>();
    var squares = vec2(0.0);
    for (var index = 0u; index < trips(SHARE); index++) {
        let columns = (index * LANES + lane) * 4u + vec4(0u, 1u, 2u, 3u);
        let at = start + min(columns, vec4(KEY_WIDTH - 1u));
{% for name, own in [("query", "own_queries"), ("key", "own_keys")] %}
        let {{ name }}_quad = vec4({% for part in "xyzw" %}{{ name }}_of(sequence, token, at.{{ part }}), {% endfor %});
        {{ own }}[index] = select(vec4(0.0), {{ name }}_quad, columns < vec4(KEY_WIDTH));
{% endfor %}
        squares += vec2(dot(own_queries[index], own_queries[index]), dot(own_keys[index], own_keys[index]));
    }
    for (var column = lane; column < COLUMNS; column += LANES) {
        let at = head * VALUE_WIDTH + min(group.x * COLUMNS + column, VALUE_WIDTH - 1u);
        values[place * COLUMNS + column] = value_of(sequence, token, at);
    }
    let rate = decay_rate_at(head) * softplus(decay_of(sequence, token, head) + decay_bias_at(head));
    rates[place] = vec2(exp(-min(rate, 80.0)), sigmoid(beta_of(sequence, token, head)));
    let factors = inverseSqrt(vec2(team_sum(squares.x), team_sum(squares.y)) + 1e-6);
    for (var index = 0u; index < trips(SHARE); index++) {
        let quad = index * LANES + lane;
        if quad < PADDED / 4u {
            queries[place * PADDED / 4u + quad] = own_queries[index] * (factors.x * inverseSqrt(f32(KEY_WIDTH)));
            keys[place * PADDED / 4u + quad] = own_keys[index] * factors.y;
        }
    }
}

fn total(quad: vec4<f32>) -> f32 {
    return strided_sum((quad.x + quad.y) + (quad.z + quad.w), 1u, 8u);
}

{% macro commit() %}
    if column < VALUE_WIDTH {
    {% for quad in range((key_width + 31) // 32) %}
        state[sequence.destination * SLOT_QUADS + own + {{ 8 * quad }}u] = memory{{ quad }};
    {% endfor %}
    }
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
{% set quads = range((key_width + 31) // 32) %}
    const SLOT_QUADS = VALUE_HEADS * VALUE_WIDTH * PADDED / 4u;
    let sequence = nth_sequence(group.z);
    let column = group.x * COLUMNS + thread / 8u;
    let own = (group.y * VALUE_WIDTH + min(column, VALUE_WIDTH - 1u)) * PADDED / 4u + thread % 8u;
{% for quad in quads %}
    var memory{{ quad }} = vec4(0.0);
{% endfor %}
    if sequence.source != NONE {
{% for quad in quads %}
        memory{{ quad }} = state[sequence.source * SLOT_QUADS + own + {{ 8 * quad }}u];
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
            var recalled = vec4(0.0);
{% for quad in quads %}
            let key{{ quad }} = keys[at + {{ 8 * quad }}u];
            recalled += key{{ quad }} * memory{{ quad }};
{% endfor %}
            let correction = rate.y * (values[place * COLUMNS + thread / 8u] - rate.x * total(recalled));
            var answer = vec4(0.0);
{% for quad in quads %}
            memory{{ quad }} = memory{{ quad }} * rate.x + key{{ quad }} * correction;
            answer += queries[at + {{ 8 * quad }}u] * memory{{ quad }};
{% endfor %}
            let result = total(answer);
            if thread % 8u == 0u && column < VALUE_WIDTH && token >= sequence.replay {
                let row = sequence.first_row + token - sequence.replay;
                output[row * args.output_stride + group.y * VALUE_WIDTH + column] = result;
            }
        }
        workgroupBarrier();
    }
    if sequence.tentative == 0u {
{{ commit() }}
    }
}
