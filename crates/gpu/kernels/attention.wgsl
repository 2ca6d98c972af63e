// Flash attention over pages, on tiles of f16, for prefill and for decoding with many queries.
//
// A workgroup takes one cache head and `QUERIES` of the queries that share it, counted through the
// heads of its group and then the rows of a sequence. It walks one split of their tokens, `BLOCK` at
// a time: keys and then values pass through workgroup memory in chunks of `CHUNK` columns, and each
// chunk is fetched while the one before is multiplied. Teams form a grid: down it they share out the
// queries, and across it the tokens for the scores and the columns for the results.
//
// Threads cannot reach into a tile, so rescaling the results is slow. Weights are therefore relative
// to a reference score that is raised only when a score passes it by `HEADROOM`.
//
// With a `key` operand it can first store the step's own tokens, which saves a dispatch in decoding.
// Grid: queries and splits, cache heads, sequences.
{% from "include/loops.wgsl" import repeat %}
{% import "include/tiles.wgsl" as tiles %}
{% import "include/heads.wgsl" as heads %}
{% include "include/reduce.wgsl" %}
{% include "include/step.wgsl" %}
{% include "include/activation.wgsl" %}
{% include "include/visibility.wgsl" %}
{% include "include/cache.wgsl" %}
{{ heads.common() }}
{{ heads.loader("query", query_norm_width, query_weight, query_rope) }}
{{ tiles.types() }}
{{ tiles.operands("queries", queries, width) }}
{{ tiles.operands("block", block, chunk) }}
{{ tiles.operands("weights", queries, block) }}
{{ tiles.sums("scores", queries * (block + 4)) }}
{% include "include/cache_read.wgsl" %}
{% if key %}
{% include "include/cache_write.wgsl" %}
{% endif %}
{% set query_tiles = range(queries // query_teams // tile) %}
{% set token_tiles = range(block // column_teams // tile) %}
{% set turns = range((block * chunk // 32 + threads - 1) // threads) %}
{% set sweep = column_teams * tile %}
{% set sweeps = range((value_width + sweep - 1) // sweep) %}
{% set row_threads = [threads // queries, block // 8, lanes] | min %}

const HEADROOM = 8.0;
const QUERY_PEAK = 256.0;
const SCORE_STRIDE = BLOCK + 4u;
// The threads that share a query in the softmax, and the columns that all teams' tiles cover.
const ROW_THREADS = {{ row_threads }}u;
const SWEEP = COLUMN_TEAMS * TILE;

// For each query: first what undoes its scaling, then what its results are multiplied by.
var<workgroup> factors: array<f32, QUERIES>;
// Apple's compiler is known to miscompile a plain flag that all threads branch on.
var<workgroup> rescaled_block: atomic<u32>;

fn stage_query(row: u32, head: u32, place: u32, lane: u32) {
    var numbers = load_query(row, head, lane);
    var peak = 1e-20;
    for (var index = 0u; index < trips(SHARE); index++) {
        peak = max(peak, abs(numbers[index]));
    }
    peak = team_max(peak);
    for (var index = 0u; index < trips(SHARE); index++) {
        let octet = gather_octet(numbers[index] * (QUERY_PEAK / peak));
        if lane % 8u == 0u {
            queries_set_octet(place, index * LANES + lane, octet);
        }
    }
    factors[place] = args.scale * peak / QUERY_PEAK;
}

{% for part in ["key", "value"] %}
fn stage_{{ part }}(stored: Stored{{ part | title }}, token: u32, column: u32) {
    let octets = {{ part }}_octets(stored);
    {% for octet in range(4) %}
    block_set_octet(token, column + {{ 8 * octet }}u, octets[{{ octet }}]);
    {% endfor %}
}
{% endfor %}

fn score_of(products: vec4<f32>, factor: f32) -> vec4<f32> {
{% if score_cap %}
    let x = products * factor;
    return vec4({% for part in "xyzw" %}soft_cap(x.{{ part }}, SCORE_CAP), {% endfor %}) * LOG2_E;
{% else %}
    return products * (factor * LOG2_E);
{% endif %}
}

fn rescale_sweep(thread: u32) {
    for (var index = thread * 4u; index < QUERIES * SWEEP; index += THREADS * 4u) {
        let at = index / SWEEP * SCORE_STRIDE + index % SWEEP;
        scores_set_quad(at, scores_quad(at) * factors[index / SWEEP]);
    }
}

fn emit_sweep(sequence: Sequence, first_query: u32, cache_head: u32, split: u32, first_column: u32, thread: u32) {
    let count = min(QUERIES, sequence.rows * GROUP - first_query);
    for (var index = thread * 4u; index < count * SWEEP; index += THREADS * 4u) {
        let place = index / SWEEP;
        let own_row = (first_query + place) / GROUP;
        let head = cache_head * GROUP + (first_query + place) % GROUP;
        let column = first_column + index % SWEEP;
        let quad = scores_quad(place * SCORE_STRIDE + index % SWEEP);
        for (var part = 0u; part < trips(4u); part++) {
            if is_whole() {
                emit(sequence.first_row + own_row, head, column + part, quad[part] * factors[place]);
            } else if column < VALUE_WIDTH {
                partials[partial_at(sequence, own_row, head, split) + column + part] = quad[part];
            }
        }
    }
}

// Otherwise `merge_attention` follows, which also undoes a compressed cache's rotation.
fn is_whole() -> bool {
    return {{ "false" if turbo else "args.splits == 1u" }};
}

{# Tokens outside the range are clamped into it, so that no stale page is ever read. #}
{% macro locate(first) %}
{% for turn in turns if not rolled_loops and (turn == 0 or threads % block) %}
    start{{ turn }} = cache_start(pages, cache_head, clamp({{ first }} + (thread + {{ turn * threads }}u) % BLOCK, range.x, range.y - 1u));
{% endfor %}
{% endmacro %}

{% macro fetch(part, first_column, part_width) %}
{% set groups = [chunk, part_width - first_column] | min // 32 %}
{% for turn in turns if not rolled_loops and turn * threads < groups * block %}
    next_{{ part }}{{ turn }} = load_stored_{{ part }}(start{{ turn if threads % block else 0 }}, {{ first_column // 32 }}u + min((thread + {{ turn * threads }}u) / BLOCK, {{ groups - 1 }}u));
{% endfor %}
{% endmacro %}

{# With `rolled_loops` nothing was fetched ahead. #}
{% macro stage(part, first_column, part_width) %}
{% set groups = [chunk, part_width - first_column] | min // 32 %}
{% if rolled_loops %}
    for (var index = thread; index < trips({{ groups }}u * BLOCK); index += THREADS) {
        let start = cache_start(pages, cache_head, clamp(first + index % BLOCK, range.x, range.y - 1u));
        stage_{{ part }}(load_stored_{{ part }}(start, {{ first_column // 32 }}u + index / BLOCK), index % BLOCK, index / BLOCK * 32u);
    }
{% endif %}
{% for turn in turns if not rolled_loops and turn * threads < groups * block %}
    if {{ "true" if (turn + 1) * threads <= groups * block else "thread < %du" | format(groups * block - turn * threads) }} {
        stage_{{ part }}(next_{{ part }}{{ turn }}, (thread + {{ turn * threads }}u) % BLOCK, (thread + {{ turn * threads }}u) / BLOCK * 32u);
    }
{% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) in_slice: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = group_of(in_slice);
    let sequence = nth_sequence(group.z);
    let cache_head = group.y;
    let split = group.x % args.splits;
    let all_queries = sequence.rows * GROUP;
    let query_blocks = (all_queries + QUERIES - 1u) / QUERIES;
    if group.x / args.splits >= query_blocks {
        return;
    }
    // The last queries see the most tokens, so they go first.
    let first_query = (query_blocks - 1u - group.x / args.splits) * QUERIES;
    let count = min(QUERIES, all_queries - first_query);
    let split_start = first_split_token(sequence) + split * args.span;
    let range = vec2(
        max(visible(sequence, first_query / GROUP).x, split_start),
        min(visible(sequence, (first_query + count - 1u) / GROUP).y, split_start + args.span),
    );
    if range.x >= range.y {
        return;
    }
    hide_constants(thread);
    let lane = thread % LANES;
    let team = thread / LANES;
    let pages = page_table(sequence, args.pool);
    let first_block = range.x / PAGE_TOKENS * PAGE_TOKENS;
{% for turn in turns %}
    var start{{ turn }}: u32;
    var next_key{{ turn }}: StoredKey;
    var next_value{{ turn }}: StoredValue;
{% endfor %}
{{ locate("first_block") }}
{% if key %}
    if args.stores != 0u {
        store_own_tokens(sequence, cache_head, range, thread);
    }
{% else %}
{{ fetch("key", 0, width) }}
{% endif %}
    for (var place = team; place < count; place += THREADS / LANES) {
        let index = first_query + place;
        stage_query(sequence.first_row + index / GROUP, cache_head * GROUP + index % GROUP, place, lane);
    }
    fill_key_table(thread);
    fill_value_table(thread);
    atomicStore(&rescaled_block, NONE);
{% if key %}
    storageBarrier();
{{ fetch("key", 0, width) }}
{% endif %}
    workgroupBarrier();

    // This thread's part in the softmax. A place with no query sees no token.
    let place = thread / ROW_THREADS;
    let own_row = (first_query + min(place, count - 1u)) / GROUP;
    let own_visible = visible(sequence, own_row);
    let own_start = max(own_visible.x, range.x);
    let own_tokens = select(0u, max(min(own_visible.y, range.y), own_start) - own_start, place < count);
    let query_factor = factors[min(place, count - 1u)];
    var reference = LOWEST;
    var total = 0.0;

    let team_query = team / COLUMN_TEAMS * (QUERIES / QUERY_TEAMS);
    let team_column = team % COLUMN_TEAMS * TILE;
    let team_scores = team_query * SCORE_STRIDE + team_column;
{% for i in query_tiles %}
    {% for column in range(0, width, tile) if held_queries %}
    let held{{ i }}_{{ column }} = queries_left(team_query + {{ i * tile }}u, {{ column }}u, lane);
    {% endfor %}
    {% for j in sweeps %}
    var result{{ i }}_{{ j }} = Sums();
    {% endfor %}
{% endfor %}

    for (var first = first_block; first < range.y; first += BLOCK) {
{% for i in query_tiles %}
    {% for j in token_tiles %}
        var products{{ i }}_{{ j }} = Sums();
    {% endfor %}
{% endfor %}
{% for first_column in range(0, width, chunk) %}
{{ stage("key", first_column, width) }}
{{ fetch("value", 0, value_width) if loop.last else fetch("key", first_column + chunk, width) }}
        workgroupBarrier();
    {% call(known_column) repeat("column", [chunk, width - first_column] | min, tile) %}
        {% for i in query_tiles %}
            {% if held_queries %}
            let query{{ i }} = held{{ i }}_{{ first_column + known_column }};
            {% else %}
            let query{{ i }} = queries_left(team_query + {{ i * tile }}u, {{ first_column }}u + column, lane);
            {% endif %}
        {% endfor %}
        {% for j in token_tiles %}
            let keys{{ j }} = block_right_transposed(team_column + {{ j * sweep }}u, column, lane);
            {% for i in query_tiles %}
            products{{ i }}_{{ j }} = multiply_add(query{{ i }}, keys{{ j }}, products{{ i }}_{{ j }});
            {% endfor %}
        {% endfor %}
    {% endcall %}
    {% if not loop.last %}
        workgroupBarrier();
    {% endif %}
{% endfor %}
{% for i in query_tiles %}
    {% for j in token_tiles %}
        scores_store(team_scores + {{ i * tile * (block + 4) + j * sweep }}u, SCORE_STRIDE, lane, products{{ i }}_{{ j }});
    {% endfor %}
{% endfor %}
        workgroupBarrier();

{% set quads = range(block // row_threads // 4) %}
        // Places past the last query keep whatever they hold: their results are never written.
        if place < count {
            var peaks = vec4(LOWEST);
{% for quad in quads %}
            let column{{ quad }} = (thread % ROW_THREADS + {{ quad // 2 }}u * ROW_THREADS) * 8u + {{ quad % 2 * 4 }}u;
            let seen{{ quad }} = first + column{{ quad }} - own_start + vec4(0u, 1u, 2u, 3u) < vec4(own_tokens);
            let score{{ quad }} = score_of(scores_quad(place * SCORE_STRIDE + column{{ quad }}), query_factor);
            peaks = max(peaks, select(vec4(LOWEST), score{{ quad }}, seen{{ quad }}));
{% endfor %}
            let peak = strided_max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), 1u, ROW_THREADS);
            var factor = 1.0;
            if peak > reference + HEADROOM {
                if reference > LOWEST {
                    factor = exp2(max(reference - peak, -120.0));
                    atomicStore(&rescaled_block, first);
                }
                reference = peak;
            }
            factors[place] = factor;
            var added = vec4(0.0);
{% for quad in quads %}
            let weight{{ quad }} = select(vec4(0.0), exp2(min(score{{ quad }} - reference, vec4(HEADROOM))), seen{{ quad }});
            added += weight{{ quad }};
    {% if quad % 2 %}
            let low{{ quad }} = bitcast<vec2<u32>>(vec4<f16>(weight{{ quad - 1 }}));
            weights_set_octet(place, column{{ quad - 1 }}, vec4(low{{ quad }}, bitcast<vec2<u32>>(vec4<f16>(weight{{ quad }}))));
    {% endif %}
{% endfor %}
            total = total * factor + (added.x + added.y) + (added.z + added.w);
        }

{% for first_column in range(0, value_width, chunk) %}
{{ stage("value", first_column, value_width) }}
    {% if loop.last %}
        if first + BLOCK < range.y {
{{ locate("first + BLOCK") }}
{{ fetch("key", 0, width) }}
        }
    {% else %}
{{ fetch("value", first_column + chunk, value_width) }}
    {% endif %}
        workgroupBarrier();
    {% if loop.first %}
        if atomicLoad(&rescaled_block) == first {
        {% for j in sweeps %}
            {% for i in query_tiles %}
            scores_store(team_scores + {{ i * tile }}u * SCORE_STRIDE, SCORE_STRIDE, lane, result{{ i }}_{{ j }});
            {% endfor %}
            workgroupBarrier();
            rescale_sweep(thread);
            workgroupBarrier();
            {% for i in query_tiles %}
            result{{ i }}_{{ j }} = scores_load(team_scores + {{ i * tile }}u * SCORE_STRIDE, SCORE_STRIDE, lane);
            {% endfor %}
            workgroupBarrier();
        {% endfor %}
        }
    {% endif %}
    {% call(_) repeat("token", block, tile) %}
        {% for i in query_tiles %}
            let weights{{ i }} = weights_left(team_query + {{ i * tile }}u, token, lane);
        {% endfor %}
        {% for j in sweeps if first_column <= j * sweep and j * sweep < first_column + chunk %}
            let values{{ j }} = block_right(token, team_column + {{ j * sweep - first_column }}u, lane);
            {% for i in query_tiles %}
            result{{ i }}_{{ j }} = multiply_add(weights{{ i }}, values{{ j }}, result{{ i }}_{{ j }});
            {% endfor %}
        {% endfor %}
    {% endcall %}
        workgroupBarrier();
{% endfor %}
    }

    total = strided_sum(total, 1u, ROW_THREADS);
    if place < count && thread % ROW_THREADS == 0u {
        let head = cache_head * GROUP + (first_query + place) % GROUP;
        if is_whole() {
            factors[place] = normaliser(head, reference, total);
        } else {
            let at = partial_at(sequence, own_row, head, split) + VALUE_WIDTH;
            partials[at] = reference;
            partials[at + 1u] = total;
        }
    }
{% for j in sweeps %}
    {% for i in query_tiles %}
    scores_store(team_scores + {{ i * tile }}u * SCORE_STRIDE, SCORE_STRIDE, lane, result{{ i }}_{{ j }});
    {% endfor %}
    workgroupBarrier();
    emit_sweep(sequence, first_query, cache_head, split, {{ j * sweep }}u, thread);
    workgroupBarrier();
{% endfor %}
}
