// A linear for many tokens, on tiles of f16.
//
// A workgroup takes `TOKENS` packed inputs and `ROWS` weight rows, `DEPTH` columns at a time: it
// decodes them into workgroup memory, and loads the next into registers while its teams multiply.
// With few tokens the columns are split between workgroups, and `finish_matmul` adds up `partials`.
// For experts the tokens are a batch that `group_experts` made.
// Grid: tokens or batches, rows, splits or heads.
{% from "include/loops.wgsl" import repeat %}
{% import "include/tiles.wgsl" as tiles %}
{% include "include/weights.wgsl" %}
{% include "include/linear_output.wgsl" %}
{{ tiles.types() }}
{{ tiles.operands("inputs", tokens, depth) }}
{{ tiles.operands("weights", rows, depth) }}
{% set token_tiles = tokens // token_teams // tile %}
{% set pitch = token_teams * tile %}
{% set row_tiles = rows // row_teams // tile %}
{% set input_turns = (tokens * depth // 8 + threads - 1) // threads %}
{% set weight_turns = (rows * depth // 32 + threads - 1) // threads %}
{{ tiles.sums_access("results", 1) }}
{% if splittable %}
{{ tiles.sums_access("partials", 1) }}
{% endif %}

const OCTETS = DEPTH / 8u;
const RUNS = DEPTH / 32u;

// One tile for each team.
var<workgroup> results: array<f32, THREADS / LANES * TILE * TILE>;

// For each token: its row, where its outputs start, and the bits of its factor.
var<workgroup> items: array<vec3<u32>, TOKENS>;

struct Batch {
    matrix: u32,
    first: u32,
    end: u32,
}

// The row and the slot of one of a batch's tokens.
fn item_of(batch: Batch, token: u32) -> vec2<u32> {
    let index = min(batch.first + token, batch.end - 1u);
{% if routed %}
    let choice = batches[args.order + index];
    return vec2(choice / args.slots, choice % args.slots);
{% else %}
    return vec2(index, batch.matrix);
{% endif %}
}

fn packed_row(item: vec2<u32>) -> u32 {
    return item.x * args.packed_slots + min(item.y, args.packed_slots - 1u);
}

// Threads cannot reach into a tile, so the epilogue goes through workgroup memory.
fn emit_tile(batch: Batch, first_token: u32, first_row: u32, thread: u32, sums: Sums) {
    const TURNS = TILE * TILE / STACK / LANES;
    let start = thread / LANES * TILE * TILE;
    subgroupBarrier();
    results_store(start, TILE, thread % LANES, sums);
    subgroupBarrier();
    let first_index = thread % LANES * STACK;
    let held_output = (first_row + first_index % TILE) / STACK;
    // All loads come before the first store, so that they are in flight together.
    var outcomes: array<f32, TURNS>;
    for (var turn = 0u; turn < trips(TURNS); turn++) {
        let index = turn * LANES * STACK + first_index;
        let item = items[first_token + index / TILE];
        let pair = vec2(results[start + index], results[start + index + STACK - 1u]);
        outcomes[turn] = outcome(item.x, batch.matrix, min(held_output, args.outputs - 1u), pair * bitcast<f32>(item.z));
    }
    for (var turn = 0u; turn < trips(TURNS); turn++) {
        let token = first_token + (turn * LANES * STACK + first_index) / TILE;
        if batch.first + token < batch.end && held_output < args.outputs {
            output[items[token].y + held_output] = outcomes[turn];
        }
    }
}

{% macro prefetch(step) %}
{% for turn in range(input_turns) %}
    next_input{{ turn }} = packed_input[input_start{{ turn }} + {{ step }} * OCTETS];
{% endfor %}
{% for turn in range(weight_turns) %}
    next_run{{ turn }} = load_run(stored_row{{ turn }}, min({{ step }} * RUNS + thread / 8u % RUNS, args.runs - 1u));
{% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
{% if routed %}
    if group.x >= batches[0] {
        return;
    }
    let batch = Batch(batches[1u + 3u * group.x], batches[2u + 3u * group.x], batches[3u + 3u * group.x]);
{% else %}
    let batch = Batch({{ "0u" if splittable else "group.z" }}, group.x * TOKENS, args.rows);
{% endif %}
    if !holds_matrix(batch.matrix) {
        return;
    }
    hide_constants(thread);
    let first_step = {{ "group.z * args.span" if splittable else "0u" }};
    let end_step = min(first_step + args.span, (args.runs + RUNS - 1u) / RUNS);
{% for turn in range(input_turns) %}
    let token{{ turn }} = (thread + {{ turn * threads }}u) / OCTETS % TOKENS;
    let input_start{{ turn }} = packed_row(item_of(batch, token{{ turn }})) * args.octets + thread % OCTETS;
    var next_input{{ turn }}: vec4<u32>;
{% endfor %}
{% for turn in range(weight_turns) %}
    let row{{ turn }} = ((thread + {{ turn * threads }}u) / (8u * RUNS) * 8u + thread % 8u) % ROWS;
    let stored_row{{ turn }} = stored_row(batch.matrix, group.y * ROWS + row{{ turn }});
    var next_run{{ turn }}: Run;
{% endfor %}
{{ prefetch("first_step") }}
    for (var token = thread; token < TOKENS; token += THREADS) {
        let item = item_of(batch, token);
        items[token] = vec3(item.x, output_start(item.x, item.y), bitcast<u32>(factors[packed_row(item)]));
    }
    // Tiles past the batch's end are skipped. Teams take turns at tiles, so they share what is left.
    let count = batch.end - batch.first;

    let lane = thread % LANES;
    let team_token = thread / LANES / ROW_TEAMS * TILE;
    let team_row = thread / LANES % ROW_TEAMS * (ROWS / ROW_TEAMS);
{% for i in range(token_tiles) %}
    {% for j in range(row_tiles) %}
    var sums{{ i }}_{{ j }} = Sums();
    {% endfor %}
{% endfor %}
    for (var step = first_step; step < end_step; step++) {
{% for turn in range(input_turns) %}
        inputs_set_octet(token{{ turn }}, thread % OCTETS * 8u, next_input{{ turn }});
{% endfor %}
{% for turn in range(weight_turns) %}
        if {{ "true" if (turn + 1) * threads <= rows * depth // 32 else "thread + %du < ROWS * RUNS" | format(turn * threads) }} {
    {% for octet in range(4) %}
            weights_set_octet(row{{ turn }}, thread / 8u % RUNS * 32u + {{ 8 * octet }}u, weight_octet{{ octet }}(next_run{{ turn }}));
    {% endfor %}
        }
{% endfor %}
        workgroupBarrier();
        let next_step = min(step + 1u, end_step - 1u);
{{ prefetch("next_step") }}
{% for used in range(token_tiles, 0, -1) if routed or used == token_tiles %}
        {{ "if %du < count" | format((used - 1) * pitch) if routed and used > 1 else "" }} {
    {% call(_) repeat("column", depth, tile) %}
        {% for j in range(row_tiles) %}
            let right{{ j }} = weights_right_transposed(team_row + {{ j * tile }}u, column, lane);
        {% endfor %}
        {% for i in range(used) %}
            let left{{ i }} = inputs_left(team_token + {{ i * pitch }}u, column, lane);
            {% for j in range(row_tiles) %}
            sums{{ i }}_{{ j }} = multiply_add(left{{ i }}, right{{ j }}, sums{{ i }}_{{ j }});
            {% endfor %}
        {% endfor %}
    {% endcall %}
        }{{ " else" if routed and used > 1 else "" }}
{% endfor %}
        workgroupBarrier();
    }

    let first_row = group.y * ROWS + team_row;
{% if splittable %}
    if args.splits > 1u {
        let tokens = (args.rows + TOKENS - 1u) / TOKENS * TOKENS;
        let start = (group.z * tokens + batch.first + team_token) * args.partial_stride + first_row;
    {% for i in range(token_tiles) %}
        {% for j in range(row_tiles) %}
        partials_store(start + {{ i * pitch }}u * args.partial_stride + {{ j * tile }}u, args.partial_stride, lane, sums{{ i }}_{{ j }});
        {% endfor %}
    {% endfor %}
        return;
    }
{% endif %}
{% for i in range(token_tiles) %}
    if {{ i * pitch }}u < count {
    {% for j in range(row_tiles) %}
        emit_tile(batch, team_token + {{ i * pitch }}u, first_row + {{ j * tile }}u, thread, sums{{ i }}_{{ j }});
    {% endfor %}
    }
{% endfor %}
}
