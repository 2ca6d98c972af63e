// The gated delta rule for long spans, in chunks of four tokens, with the state in registers.
//
// A chunk's keys and queries all meet the state S as it was before the chunk, so no token waits for
// the one before. With G[i] the share of S left after token i, and D[i][j] that of token j's update:
//
//     u[i] = beta[i] * (v[i] - G[i] k[i]·S - Σ(j < i) D[i][j] k[i]·k[j] u[j])
//     output[i] = G[i] q[i]·S + Σ(j <= i) D[i][j] q[i]·k[j] u[j]
//     S = G[3] S + Σ D[3][j] k[j] u[j]
//
// Eight threads share a column of a head's matrix, and a workgroup takes `COLUMNS` of them. Each team
// prepares one chunk of a block, and fetches its next while all go through the block.
// Grid: columns, value heads, sequences.
{% from "include/loops.wgsl" import levels, repeat %}
{% include "include/delta_inputs.wgsl" %}
{% set quads = range((key_width + 31) // 32) %}

const COLUMNS = THREADS / 8u;
const CHUNKS = THREADS / LANES;
// Neighbouring threads take neighbouring columns, so that they read the same part of a key.
const TEAM_COLUMNS = LANES / 8u;
const VALUE_SHARE = (COLUMNS + LANES - 1u) / LANES;

// A chunk's terms that do not depend on the column, with beta folded in, are nine quads. `EARLIER` has
// the factors of u[0], u[1] and u[2] in the later u, and starts with G[3]. `ANSWER` has the factors of
// all u in each output.
const RECALL = 0u;
const EARLIER = 1u;
const UPDATE = 4u;
const ANSWER = 5u;

var<workgroup> queries: array<vec4<f32>, CHUNKS * PADDED>;
var<workgroup> keys: array<vec4<f32>, CHUNKS * PADDED>;
var<workgroup> values: array<vec4<f32>, CHUNKS * COLUMNS>;
var<workgroup> terms: array<vec4<f32>, CHUNKS * 9u>;
var<workgroup> products: array<f32, CHUNKS * 24u>;

var<private> next_queries: array<array<vec4<f32>, SHARE>, 4>;
var<private> next_keys: array<array<vec4<f32>, SHARE>, 4>;
var<private> next_values: array<vec4<f32>, VALUE_SHARE>;
// Of token `lane % 4`.
var<private> next_rates: vec2<f32>;

fn fetch(sequence: Sequence, first: u32, group: vec3<u32>, lane: u32) {
    let last = sequence.replay + sequence.rows - 1u;
    let own = min(first + lane % 4u, last);
    next_rates = decay_and_beta(sequence, own, group.y);
{% call(_) repeat("place", 4) %}
    let token = min(first + place, last);
    for (var index = 0u; index < trips(SHARE); index++) {
        next_queries[place][index] = query_quad(sequence, token, group.y, index * LANES + lane);
        next_keys[place][index] = key_quad(sequence, token, group.y, index * LANES + lane);
    }
    for (var index = 0u; index < trips(VALUE_SHARE); index++) {
        let column = min(group.x * COLUMNS + index * LANES + lane, VALUE_WIDTH - 1u);
        next_values[index][place] = value_of(sequence, token, group.y, column);
    }
{% endcall %}
}

fn own_dot(a: array<vec4<f32>, SHARE>, b: array<vec4<f32>, SHARE>) -> f32 {
    return {% for index in range((quads | length * 8 + lanes - 1) // lanes) %}{{ " + " if index else "" }}dot(a[{{ index }}], b[{{ index }}]){% endfor %};
}

{# Where q[i]·q[i] is among a chunk's products, and for j <= i, k[i]·k[j] and q[i]·k[j]. #}
{% macro place_of(pair, i, j) %}{{ i if pair == "qq" else {"kk": 4, "qk": 14}[pair] + i * (i + 1) // 2 + j }}{% endmacro %}
{% macro product(pair, i, j) %}products[chunk * 24u + {{ place_of(pair, i, j) }}u]{% endmacro %}

// Each level halves the sums that a thread holds, so all 24 take 27 shuffles.
fn multiply_pairs(chunk: u32, lane: u32) {
{% for i in range(4) %}
    var sum{{ place_of("qq", i, i) }} = own_dot(next_queries[{{ i }}], next_queries[{{ i }}]);
    {% for j in range(i + 1) %}
    var sum{{ place_of("kk", i, j) }} = own_dot(next_keys[{{ i }}], next_keys[{{ j }}]);
    var sum{{ place_of("qk", i, j) }} = own_dot(next_queries[{{ i }}], next_keys[{{ j }}]);
    {% endfor %}
{% endfor %}
{% for half, bit in [(12, lanes // 2), (6, lanes // 4), (3, lanes // 8)] %}
    let upper{{ half }} = (lane & {{ bit }}u) != 0u;
    {% for low in range(half) %}
    sum{{ low }} = select(sum{{ low }}, sum{{ low + half }}, upper{{ half }}) + subgroupShuffleXor(select(sum{{ low + half }}, sum{{ low }}, upper{{ half }}), {{ bit }}u);
    {% endfor %}
{% endfor %}
{% call(bit) levels(1, lanes // 8) %}
    {% for index in range(3) %}
    sum{{ index }} += subgroupShuffleXor(sum{{ index }}, {{ bit }});
    {% endfor %}
{% endcall %}
{% for index in range(3) %}
    products[chunk * 24u + lane / TEAM_COLUMNS * 3u + {{ index }}u] = sum{{ index }};
{% endfor %}
    subgroupBarrier();
}

// Tokens from `end` on leave the state as it is.
fn stage(first: u32, end: u32, chunk: u32, head: u32, lane: u32, subgroup_lane: u32) {
    let own = select(vec2(1.0, 0.0), rates_of(next_rates, head), first + lane % 4u < end);
{% for name, part in [("kept", "x"), ("beta", "y")] %}
    let {{ name }}s = vec4({% for i in range(4) %}subgroupShuffle(own.{{ part }}, subgroup_lane - lane + {{ i }}u), {% endfor %});
{% endfor %}
    multiply_pairs(chunk, lane);
    let key_factors = inverseSqrt(1e-6 + vec4({% for i in range(4) %}{{ product("kk", i, i) }}, {% endfor %}));
    let query_factors = inverseSqrt((1e-6 + vec4({% for i in range(4) %}{{ product("qq", i, i) }}, {% endfor %})) * f32(KEY_WIDTH));
    // The columns of D.
    let left3 = vec4(0.0, 0.0, 0.0, 1.0);
    let left2 = vec4(0.0, 0.0, 1.0, kepts.w);
    let left1 = vec4(0.0, 1.0, kepts.z * left2.zw);
    let left0 = vec4(1.0, kepts.y * left1.yzw);
    let left = kepts.x * left0;
    if lane == 0u {
        terms[chunk * 9u + RECALL] = betas * left;
        terms[chunk * 9u + UPDATE] = vec4(left0.w, left1.w, left2.w, 1.0);
{% for i in range(4) %}
        let answer{{ i }} = vec4({% for j in range(4) %}{{ "left%d[%d] * %s" | format(j, i, product("qk", i, j)) if j <= i else "0.0" }}, {% endfor %});
        terms[chunk * 9u + ANSWER + {{ i }}u] = answer{{ i }} * key_factors * query_factors[{{ i }}];
{% endfor %}
{% for j in range(3) %}
        let earlier{{ j }} = vec4({% for i in range(4) %}{{ product("kk", i, j) if i > j else "0.0" }}, {% endfor %}) * left{{ j }} * betas * key_factors * key_factors[{{ j }}];
        terms[chunk * 9u + EARLIER + {{ j }}u] = vec4(left.w, earlier{{ j }}.yzw);
{% endfor %}
    }
{% call(_) repeat("place", 4) %}
    for (var index = 0u; index < trips(SHARE); index++) {
        let quad = index * LANES + lane;
        if quad < PADDED / 4u {
            queries[chunk * PADDED + place * PADDED / 4u + quad] = next_queries[place][index] * (query_factors[place] * left[place]);
            keys[chunk * PADDED + place * PADDED / 4u + quad] = next_keys[place][index] * key_factors[place];
        }
    }
{% endcall %}
    for (var index = 0u; index < trips(VALUE_SHARE); index++) {
        if index * LANES + lane < COLUMNS {
            values[chunk * COLUMNS + index * LANES + lane] = betas * next_values[index];
        }
    }
}

// Of four sums over a column's threads, each gets that of token `part % 4`.
fn own_sum(sums: vec4<f32>, part: u32) -> f32 {
    let sent = select(sums.zw, sums.xy, (part & 2u) != 0u);
    let pair = select(sums.xy, sums.zw, (part & 2u) != 0u)
        + vec2(subgroupShuffleXor(sent.x, 2u * TEAM_COLUMNS), subgroupShuffleXor(sent.y, 2u * TEAM_COLUMNS));
    let odd = (part & 1u) != 0u;
    let half = select(pair.x, pair.y, odd) + subgroupShuffleXor(select(pair.y, pair.x, odd), TEAM_COLUMNS);
    return half + subgroupShuffleXor(half, 4u * TEAM_COLUMNS);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_invocation_id) subgroup_lane: u32,
) {
    let sequence = nth_sequence(group.z);
    let lane = thread % LANES;
    let team = thread / LANES;
    let part = lane / TEAM_COLUMNS;
    let own_column = team * TEAM_COLUMNS + lane % TEAM_COLUMNS;
    let column = group.x * COLUMNS + own_column;
    let own = (group.y * VALUE_WIDTH + min(column, VALUE_WIDTH - 1u)) * PADDED / 4u + part;
    fetch(sequence, 4u * team, group, lane);
{% for quad in quads %}
    var memory{{ quad }} = vec4(0.0);
    if sequence.source != NONE {
        memory{{ quad }} = state[sequence.source * SLOT_QUADS + own + {{ 8 * quad }}u];
    }
{% endfor %}
    let tokens = sequence.replay + sequence.rows;
    let settled = tokens - sequence.tentative;
    var first = 0u;
    loop {
        if first == settled && column < VALUE_WIDTH {
{% for quad in quads %}
            state[sequence.destination * SLOT_QUADS + own + {{ 8 * quad }}u] = memory{{ quad }};
{% endfor %}
        }
        if first == tokens {
            break;
        }
        let end = min(first + 4u * CHUNKS, select(tokens, settled, first < settled));
        stage(first + 4u * team, end, team, group.y, lane, subgroup_lane);
        fetch(sequence, end + 4u * team, group, lane);
        workgroupBarrier();
        for (var chunk = 0u; first + 4u * chunk < end; chunk++) {
            var recalled = vec4(0.0);
            var answers = vec4(0.0);
{% for quad in quads %}
    {% for i in range(4) %}
            let at{{ i }}_{{ quad }} = chunk * PADDED + {{ i }}u * PADDED / 4u + {{ 8 * quad }}u + part;
            let key{{ i }}_{{ quad }} = keys[at{{ i }}_{{ quad }}];
            recalled[{{ i }}] = add_dot(recalled[{{ i }}], key{{ i }}_{{ quad }}, memory{{ quad }});
    {% endfor %}
{% endfor %}
{% call(bit) levels(lanes // 8, lanes) %}
            recalled += vec4({% for i in "xyzw" %}subgroupShuffleXor(recalled.{{ i }}, {{ bit }}), {% endfor %});
{% endcall %}
{% for quad in quads %}
    {% for i in range(4) %}
            answers[{{ i }}] = add_dot(answers[{{ i }}], queries[at{{ i }}_{{ quad }}], memory{{ quad }});
    {% endfor %}
{% endfor %}
            var updates = values[chunk * COLUMNS + own_column] - terms[chunk * 9u + RECALL] * recalled;
{% for j in range(3) %}
            let earlier{{ j }} = terms[chunk * 9u + EARLIER + {{ j }}u];
    {% for i in range(j + 1, 4) %}
            updates[{{ i }}] -= earlier{{ j }}[{{ i }}] * updates[{{ j }}];
    {% endfor %}
{% endfor %}
            let weights = updates * terms[chunk * 9u + UPDATE];
{% for quad in quads %}
            memory{{ quad }} = memory{{ quad }} * earlier0.x{% for i in range(4) %} + key{{ i }}_{{ quad }} * weights[{{ i }}]{% endfor %};
{% endfor %}
            let result = own_sum(answers, part) + dot(terms[chunk * 9u + ANSWER + part % 4u], updates);
            let token = first + 4u * chunk + part;
            if part < 4u && token < end && token >= sequence.replay && column < VALUE_WIDTH {
                let row = row_of(sequence, token);
                output[row * args.output_stride + group.y * VALUE_WIDTH + column] = result;
            }
        }
        workgroupBarrier();
        first = end;
    }
}
