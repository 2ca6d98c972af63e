// Attention for decoding, in f32, bound by reading the cache once.
//
// A workgroup takes one row, one cache head, `QUERIES` of the `GROUP` that share it, and one split of
// the tokens. Its teams take turns at blocks of `BLOCK` tokens, each with a softmax of its own, and
// meet only at the end. A block goes from the cache straight into registers:
//
// - For the scores, `ACROSS` threads take a token each, and `PARTS` share out its groups of 32.
// - For the results, `SPREAD` threads take an octet of columns each, and `SLOTS` share out the tokens.
//
// With a `key` operand it can first store the step's own tokens, which saves a dispatch.
// Grid: rows of a sequence, their queries and splits; cache heads; sequences.
{% from "include/loops.wgsl" import levels, repeat %}
{% import "include/heads.wgsl" as heads %}
{% include "include/reduce.wgsl" %}
{% include "include/step.wgsl" %}
{% include "include/activation.wgsl" %}
{% include "include/visibility.wgsl" %}
{% include "include/cache.wgsl" %}
{{ heads.common() }}
{{ heads.loader("query", query_norm_width, query_weight, query_rope) }}
{% include "include/cache_read.wgsl" %}
{% if key %}
{% include "include/cache_write.wgsl" %}
{% endif %}
{% set key_turns = block * parts // lanes %}
{% set key_share = (width // 32 + parts - 1) // parts %}
{% set value_turns = block * spread // lanes %}
{% set value_share = (value_width // 8 + spread - 1) // spread %}

const TEAMS = THREADS / LANES;
const QUERY_BLOCKS = (GROUP + QUERIES - 1u) / QUERIES;
const ACROSS = LANES / PARTS;
const SLOTS = LANES / SPREAD;
const KEY_TURNS = {{ key_turns }}u;
const KEY_SHARE = {{ key_share }}u;
const VALUE_TURNS = {{ value_turns }}u;
const VALUE_SHARE = {{ value_share }}u;

// A group has 8 quads, and one more that puts the parts on different memory banks.
var<workgroup> staged_queries: array<vec4<f32>, QUERIES * GROUPS * 9u>;
// Each team's reference score and total weight for a query, and its results for `MERGED` queries.
var<workgroup> team_softmax: array<vec2<f32>, QUERIES * TEAMS>;
var<workgroup> team_results: array<vec4<f32>, MERGED * TEAMS * VALUE_WIDTH / 4u>;

// Past the end of the group, its last query is done again.
fn head_of(group: vec3<u32>, query: u32) -> u32 {
    return group.y * GROUP + min(group.x / args.splits % QUERY_BLOCKS * QUERIES + query, GROUP - 1u);
}

fn stage_query(row: u32, head: u32, query: u32, lane: u32) {
    var numbers = load_query(row, head, lane);
    for (var index = 0u; index < trips(SHARE); index++) {
        let x = numbers[index] * args.scale;
        let quad = vec4(x, subgroupShuffleXor(x, 1u), subgroupShuffleXor(x, 2u), subgroupShuffleXor(x, 3u));
        let column = index * LANES + lane;
        if lane % 4u == 0u {
            staged_queries[(query * GROUPS + column / 32u) * 9u + column % 32u / 4u] = quad;
        }
    }
}

fn widened(pairs: vec2<u32>) -> vec4<f32> {
    return vec4<f32>(bitcast<vec4<f16>>(pairs));
}

// A team adds up all teams' results for one query, and hands them on.
fn finish_query(sequence: Sequence, own_row: u32, head: u32, split: u32, query: u32, lane: u32) {
    var reference = LOWEST;
    for (var team = 0u; team < trips(TEAMS); team++) {
        reference = max(reference, team_softmax[query * TEAMS + team].x);
    }
    var total = 0.0;
    var results: Head;
    for (var team = 0u; team < trips(TEAMS); team++) {
        let softmax = team_softmax[query * TEAMS + team];
        let weight = exp2(max(softmax.x - reference, -120.0));
        total += weight * softmax.y;
        for (var index = 0u; index < trips(VALUE_WIDTH / LANES); index++) {
            results[index] += weight * team_results[((query % MERGED * TEAMS + team) * VALUE_WIDTH + index * LANES + lane) / 4u][lane % 4u];
        }
    }
    if args.splits > 1u {
        let at = partial_at(sequence, own_row, head, split);
        for (var index = 0u; index < trips(VALUE_WIDTH / LANES); index++) {
            partials[at + index * LANES + lane] = results[index];
        }
        if lane < 2u {
            partials[at + VALUE_WIDTH + lane] = select(total, reference, lane == 0u);
        }
        return;
    }
{% if turbo %}
    hadamard(&results, lane);
    flip_signs(&results, lane);
{% endif %}
    let factor = normaliser(head, reference, total);
    for (var index = 0u; index < trips(SHARE); index++) {
        emit(sequence.first_row + own_row, head, index * LANES + lane, results[index] * factor);
    }
}

{# Tokens outside the range are clamped into it, so that no stale page is ever read. #}
{% macro locate(first) %}
{% call(_) repeat("turn", key_turns) %}
    starts[turn] = cache_start(pages, cache_head, cached_token(clamp({{ first }} + turn * ACROSS + lane % ACROSS, range.x, range.y - 1u)));
{% endcall %}
{% endmacro %}

{% macro fetch_keys() %}
{% call(_) repeat("turn", key_turns) %}
    {% call(_) repeat("share", key_share) %}
    keys[turn][share] = load_stored_key(starts[turn], min(share * PARTS + lane / ACROSS, GROUPS - 1u));
    {% endcall %}
{% endcall %}
{% endmacro %}

{% macro fetch_values() %}
{% call(_) repeat("turn", value_turns) %}
    let start = subgroupShuffle(starts[turn * SLOTS / ACROSS], first_slot + turn * SLOTS % ACROSS);
    {% call(_) repeat("share", value_share) %}
    values[turn][share] = load_value_octet(start, min(share * SPREAD + lane / SLOTS, VALUE_WIDTH / 8u - 1u));
    {% endcall %}
{% endcall %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) in_slice: vec3<u32>,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_invocation_id) subgroup_lane: u32,
) {
    let group = group_of(in_slice);
    let sequence = walked_sequence(group.z);
    let cache_head = group.y;
    let split = group.x % args.splits;
    let own_row = group.x / args.splits / QUERY_BLOCKS;
    let pages = page_table(sequence, args.pool);
    let split_start = first_split_token(sequence) + split * args.span;
    let seen = visible(sequence, min(own_row, sequence.rows - 1u));
    let range = vec2(max(seen.x, split_start), min(seen.y, split_start + args.span));
    if own_row >= sequence.rows || range.x >= range.y {
        return;
    }
    hide_constants(thread);
    let lane = thread % LANES;
    let team = thread / LANES;
    // The thread that has the score of this one's first value.
    let first_slot = subgroup_lane - lane + lane % SLOTS;
    let first_block = (range.x / BLOCK + team) * BLOCK;

    var starts: array<u32, KEY_TURNS>;
    var keys: array<array<StoredKey, KEY_SHARE>, KEY_TURNS>;
    var values: array<array<StoredOctet, VALUE_SHARE>, VALUE_TURNS>;
{{ locate("first_block") }}
    for (var query = team; query < QUERIES; query += TEAMS) {
        stage_query(sequence.first_row + own_row, head_of(group, query), query, lane);
    }
    fill_key_table(thread);
    fill_value_table(thread);
{% if key %}
    if args.stores != 0u && range.y > sequence.context {
        store_own_tokens(sequence, cache_head, range, thread);
        storageBarrier();
    }
{% endif %}
{{ fetch_keys() }}
{{ fetch_values() }}
    workgroupBarrier();

    var references = array({% for _ in range(queries) %}LOWEST, {% endfor %});
    var totals: array<f32, QUERIES>;
    var results: array<array<mat2x4<f32>, VALUE_SHARE>, QUERIES>;
    for (var first = first_block; first < range.y; first += TEAMS * BLOCK) {
        let more = first + TEAMS * BLOCK < range.y;
{{ locate("first + TEAMS * BLOCK") }}
        var scores = array<array<f32, KEY_TURNS>, QUERIES>();
{% call(_) repeat("share", key_share) %}
        let key_group = share * PARTS + lane / ACROSS;
        if {{ "true" if key_share * parts == width // 32 else "key_group < GROUPS" }} {
    {% for turn in range(key_turns) %}
            var octets{{ turn }} = key_octets(keys[{{ turn }}][share]);
    {% endfor %}
    {% call(_) repeat("quad", 8) %}
        {% for turn in range(key_turns) %}
            let octet{{ turn }} = octets{{ turn }}[quad / 2u];
            let key{{ turn }} = widened(select(octet{{ turn }}.xy, octet{{ turn }}.zw, quad % 2u == 1u));
        {% endfor %}
        {% call(_) repeat("query", queries) %}
            let numbers = staged_queries[(query * GROUPS + key_group) * 9u + quad];
            {% for turn in range(key_turns) %}
            scores[query][{{ turn }}] = add_dot(scores[query][{{ turn }}], numbers, key{{ turn }});
            {% endfor %}
        {% endcall %}
    {% endcall %}
        }
{% endcall %}
        if more {
{{ fetch_keys() }}
        }

        // The scores become weights.
{% call(bit) levels(lanes // parts, lanes) %}
    {% call(_) repeat("query", queries) %}
        {% for turn in range(key_turns) %}
        scores[query][{{ turn }}] += subgroupShuffleXor(scores[query][{{ turn }}], {{ bit }});
        {% endfor %}
    {% endcall %}
{% endcall %}
{% for turn in range(key_turns) %}
        let seen{{ turn }} = first + {{ turn }}u * ACROSS + lane % ACROSS - range.x < range.y - range.x;
{% endfor %}
        var peaks = references;
{% call(_) repeat("query", queries) %}
    {% for turn in range(key_turns) %}
        scores[query][{{ turn }}] = {{ ("soft_cap(scores[query][%d], SCORE_CAP)" if score_cap else "scores[query][%d]") | format(turn) }} * LOG2_E;
        peaks[query] = max(peaks[query], select(LOWEST, scores[query][{{ turn }}], seen{{ turn }}));
    {% endfor %}
{% endcall %}
{% call(bit) levels(1, lanes // parts) %}
    {% call(_) repeat("query", queries) %}
        peaks[query] = max(peaks[query], subgroupShuffleXor(peaks[query], {{ bit }}));
    {% endcall %}
{% endcall %}
{% call(_) repeat("query", queries) %}
        let peak = peaks[query];
        let factor = exp2(max(references[query] - peak, -120.0));
        references[query] = peak;
        totals[query] *= factor;
    {% for turn in range(key_turns) %}
        scores[query][{{ turn }}] = select(0.0, exp2(clamp(scores[query][{{ turn }}] - peak, -120.0, 0.0)), seen{{ turn }});
        totals[query] += scores[query][{{ turn }}];
    {% endfor %}
    {% call(_) repeat("share", value_share) %}
        results[query][share] *= factor;
    {% endcall %}
{% endcall %}

{% call(_) repeat("turn", value_turns) %}
    {% for share in range(value_share) %}
        let octet{{ share }} = value_octet(values[turn][{{ share }}], {{ share }}u * SPREAD + lane / SLOTS);
        let value{{ share }} = mat2x4(widened(octet{{ share }}.xy), widened(octet{{ share }}.zw));
    {% endfor %}
    {% call(_) repeat("query", queries) %}
        let weight = subgroupShuffle(scores[query][turn * SLOTS / ACROSS], first_slot + turn * SLOTS % ACROSS);
        {% for share in range(value_share) %}
            {% for half in range(2) %}
        results[query][{{ share }}][{{ half }}] = fma(value{{ share }}[{{ half }}], vec4(weight), results[query][{{ share }}][{{ half }}]);
            {% endfor %}
        {% endfor %}
    {% endcall %}
{% endcall %}
        if more {
{{ fetch_values() }}
        }
    }

{% call(bit) levels(1, lanes // parts) %}
    {% call(_) repeat("query", queries) %}
    totals[query] += subgroupShuffleXor(totals[query], {{ bit }});
    {% endcall %}
{% endcall %}
{% call(bit) levels(1, lanes // spread) %}
    {% call(_) repeat("query", queries) %}
        {% call(_) repeat("index", 2 * value_share) %}
    let own = results[query][index / 2u][index % 2u];
    results[query][index / 2u][index % 2u] = own + vec4({% for part in "xyzw" %}subgroupShuffleXor(own.{{ part }}, {{ bit }}), {% endfor %});
        {% endcall %}
    {% endcall %}
{% endcall %}
{% call(_) repeat("first_query", queries, merged) %}
    if first_query > 0u {
        workgroupBarrier();
    }
    {% call(_) repeat("place", merged) %}
        let query = min(first_query + place, QUERIES - 1u);
        team_softmax[query * TEAMS + team] = vec2(references[query], totals[query]);
        {% call(_) repeat("index", 2 * value_share) %}
        let quad = results[query][index / 2u][index % 2u];
        let octet = index / 2u * SPREAD + lane / SLOTS;
        if lane % SLOTS == 0u && octet < VALUE_WIDTH / 8u {
            team_results[(place * TEAMS + team) * (VALUE_WIDTH / 4u) + 2u * octet + index % 2u] = quad;
        }
        {% endcall %}
    {% endcall %}
    workgroupBarrier();
    for (var query = first_query + team; query < min(first_query + MERGED, QUERIES); query += TEAMS) {
        finish_query(sequence, own_row, head_of(group, query), split, query, lane);
    }
{% endcall %}
}
