// Flash attention over pages, on tiles of f16, for prefill and for decoding with many queries.
//
// A workgroup takes one cache head and `QUERIES` of the queries that share it, counted through the
// heads of its group and then the rows of a sequence. It walks one split of their tokens, `BLOCK` at
// a time: keys and then values pass through workgroup memory in chunks of `CHUNK` columns. While one
// is multiplied, the next waits in registers or in the second of `BUFFERS`. Teams form a grid: down it
// they share out the queries, and across it the tokens for the scores and the columns for the results.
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
{% set row_threads = [threads // queries, block // 8, lanes] | min %}
{# Queries that teams hold in registers get there through the memory of the blocks. #}
{% set staged = [tile, [queries, buffers * block * (chunk + 8) // (width + 8) // tile * tile] | min] | max if held_queries else queries %}
{% set score_stride = block + (8 if vector_tiles and not turbo and row_threads == 2 else 4) %}
{{ tiles.memory("block", [buffers * block * (chunk + 8), staged * (width + 8) if held_queries else 0] | max) }}
{{ tiles.view("block", "block", chunk) }}
{{ tiles.view("queries", "block", width) if held_queries else tiles.operands("queries", queries, width) }}
{{ tiles.operands("weights", queries, block) }}
{{ tiles.sums("scores", queries * score_stride) }}
{% include "include/cache_read.wgsl" %}
{% if key %}
{% include "include/cache_write.wgsl" %}
{% endif %}
{% set query_tiles = range(queries // query_teams // tile) %}
{% set token_tiles = range(block // column_teams // tile) %}
{% set turns = range((block * chunk // 32 + threads - 1) // threads) %}
{% set sweep = column_teams * tile %}
{% set sweeps = range((value_width + sweep - 1) // sweep) %}
{% set key_chunks = (width + chunk - 1) // chunk %}
{% set chunks = key_chunks + (value_width + chunk - 1) // chunk %}
{% set page_turns = range(0 if rolled_loops else turns | length if threads % block else 1) %}

const HEADROOM = 8.0;
const QUERY_PEAK = 256.0;
const SCORE_STRIDE = {{ score_stride }}u;
// The reference before any score, far above a masked one.
const UNSET = LOWEST / 2.0;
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
            queries_set_octet(place % {{ staged }}u, index * LANES + lane, octet);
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
{% macro token_of(first, index) %}cached_token(clamp({{ first }} + {{ index }} % BLOCK, range.x, range.y - 1u)){% endmacro %}

{# A block's pages are looked up one block ahead, so that no fetch waits for them. #}
{% macro look_up(first) %}
{% for turn in page_turns %}
    page{{ turn }} = page_of(pages, {{ token_of(first, "(thread + %du)" | format(turn * threads)) }});
{% endfor %}
{% endmacro %}

{# `index` counts the chunks from the first of the block at `first`, and on into the next block. #}
{% macro fetch(index) %}
{% set first = "first + %du" | format(index // chunks * block) %}
{% set part, own = ("key", index % chunks) if index % chunks < key_chunks else ("value", index % chunks - key_chunks) %}
{% set groups = [chunk, (width if part == "key" else value_width) - own * chunk] | min // 32 %}
    if {{ first }} < range.y {
{% if index % chunks == 0 %}
    {% for turn in page_turns %}
        start{{ turn }} = start_in_page(page{{ turn }}, cache_head, {{ token_of(first, "(thread + %du)" | format(turn * threads)) }});
    {% endfor %}
{{ look_up(first ~ " + BLOCK") }}
{% endif %}
{% for turn in turns if not rolled_loops and turn * threads < groups * block %}
        next_{{ part }}{{ turn }} = load_stored_{{ part }}(start{{ turn if threads % block else 0 }}, {{ own * chunk // 32 }}u + min((thread + {{ turn * threads }}u) / BLOCK, {{ groups - 1 }}u));
{% endfor %}
    }
{% endmacro %}

{# Moves a chunk into the buffer that starts at row `to`, and fetches the next. With `rolled_loops`
   nothing was fetched ahead. #}
{% macro advance(index, to) %}
{% set first = "first + %du" | format(index // chunks * block) %}
{% set part, own = ("key", index % chunks) if index % chunks < key_chunks else ("value", index % chunks - key_chunks) %}
{% set groups = [chunk, (width if part == "key" else value_width) - own * chunk] | min // 32 %}
{% if rolled_loops %}
    for (var index = thread; index < trips({{ groups }}u * BLOCK); index += THREADS) {
        let start = cache_start(pages, cache_head, {{ token_of(first, "index") }});
        stage_{{ part }}(load_stored_{{ part }}(start, {{ own * chunk // 32 }}u + index / BLOCK), {{ to }} + index % BLOCK, index / BLOCK * 32u);
    }
{% endif %}
{% for turn in turns if not rolled_loops and turn * threads < groups * block %}
    if {{ "true" if (turn + 1) * threads <= groups * block else "thread < %du" | format(groups * block - turn * threads) }} {
        stage_{{ part }}(next_{{ part }}{{ turn }}, {{ to }} + (thread + {{ turn * threads }}u) % BLOCK, (thread + {{ turn * threads }}u) / BLOCK * 32u);
    }
{% endfor %}
{{ fetch(index + 1) }}
{% endmacro %}

{# Goes around the multiplication of a chunk, which lies at row `side` of the buffers. #}
{% macro with_chunk(index) %}
{% if buffers == 2 %}
{{ advance(index + 1, "(side ^ BLOCK)") }}
{{ caller() }}
    side ^= BLOCK;
{% else %}
{{ caller() }}
    workgroupBarrier();
{{ advance(index + 1, "0u") }}
{% endif %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) in_slice: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let group = group_of(in_slice);
    let sequence = walked_sequence(group.z);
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
    let team_query = team / COLUMN_TEAMS * (QUERIES / QUERY_TEAMS);
    var first = range.x / PAGE_TOKENS * PAGE_TOKENS;
{% for turn in turns %}
    var page{{ turn }}: u32;
    var start{{ turn }}: u32;
    var next_key{{ turn }}: StoredKey;
    var next_value{{ turn }}: StoredValue;
{% endfor %}
{{ look_up("first") }}
{% if key %}
    if args.stores != 0u {
        store_own_tokens(sequence, cache_head, range, thread);
    }
{% else %}
{{ fetch(0) }}
{% endif %}
    fill_key_table(thread);
    fill_value_table(thread);
    atomicStore(&rescaled_block, NONE);
{% for i in query_tiles if held_queries %}
    {% for column in range(0, width, tile) %}
    var held{{ i }}_{{ column }}: Left;
    {% endfor %}
{% endfor %}
    for (var first_place = 0u; first_place < QUERIES; first_place += {{ staged }}u) {
        for (var place = first_place + team; place < min(count, first_place + {{ staged }}u); place += THREADS / LANES) {
            let index = first_query + place;
            stage_query(sequence.first_row + index / GROUP, cache_head * GROUP + index % GROUP, place, lane);
        }
        workgroupBarrier();
{% if held_queries %}
    {% for i in query_tiles %}
        let own{{ i }} = team_query + {{ i * tile }}u - first_place;
        if own{{ i }} < {{ staged }}u {
        {% for column in range(0, width, tile) %}
            held{{ i }}_{{ column }} = queries_left(own{{ i }}, {{ column }}u, lane);
        {% endfor %}
        }
    {% endfor %}
        workgroupBarrier();
{% endif %}
    }
{% if key %}
    storageBarrier();
{{ fetch(0) }}
{% endif %}
{{ advance(0, "0u") }}

    // This thread's part in the softmax. A place with no query sees no token.
    let place = thread / ROW_THREADS;
    let own_row = (first_query + min(place, count - 1u)) / GROUP;
    let own_visible = visible(sequence, own_row);
    let own_start = max(own_visible.x, range.x);
    let own_tokens = select(0u, max(min(own_visible.y, range.y), own_start) - own_start, place < count);
    let query_factor = factors[min(place, count - 1u)];
    workgroupBarrier();
    var reference = UNSET;
    var side = 0u;
    var total = 0.0;

    let team_column = team % COLUMN_TEAMS * TILE;
    let team_scores = team_query * SCORE_STRIDE + team_column;
{% for i in query_tiles %}
    {% for j in sweeps %}
    var result{{ i }}_{{ j }} = Sums();
    {% endfor %}
{% endfor %}

    for (; first < range.y; first += BLOCK) {
{% for i in query_tiles %}
    {% for j in token_tiles %}
        var products{{ i }}_{{ j }} = Sums();
    {% endfor %}
{% endfor %}
{% for first_column in range(0, width, chunk) %}
{% set last = loop.last %}
{% call with_chunk(loop.index0) %}
    {% call(known_column) repeat("column", [chunk, width - first_column] | min, tile) %}
        {% for i in query_tiles %}
            {% if held_queries %}
            let query{{ i }} = held{{ i }}_{{ first_column + known_column }};
            {% else %}
            let query{{ i }} = queries_left(team_query + {{ i * tile }}u, {{ first_column }}u + column, lane);
            {% endif %}
        {% endfor %}
        {% for j in token_tiles %}
            let keys{{ j }} = block_right_transposed(side + team_column + {{ j * sweep }}u, column, lane);
            {% for i in query_tiles %}
            products{{ i }}_{{ j }} = multiply_add(query{{ i }}, keys{{ j }}, products{{ i }}_{{ j }});
            {% endfor %}
        {% endfor %}
    {% endcall %}
    {% for i in query_tiles if last %}
        {% for j in token_tiles %}
        scores_store(team_scores + {{ i * tile * score_stride + j * sweep }}u, SCORE_STRIDE, lane, products{{ i }}_{{ j }});
        {% endfor %}
    {% endfor %}
{% endcall %}
    {% if not last %}
        workgroupBarrier();
    {% elif buffers == 2 %}
        {# A team that has all the scores of its queries need not wait for the others. #}
        {{ "subgroup" if column_teams == 1 and row_threads * queries == threads else "workgroup" }}Barrier();
    {% endif %}
{% endfor %}

{% set quads = range(block // row_threads // 4) %}
        // Places past the last query keep whatever they hold: their results are never written.
        if place < count {
{% for quad in quads %}
            let column{{ quad }} = (thread % ROW_THREADS + {{ quad }}u * ROW_THREADS) * 4u;
            var score{{ quad }} = score_of(scores_quad(place * SCORE_STRIDE + column{{ quad }}), query_factor);
{% endfor %}
            if first < own_start || first + BLOCK > own_start + own_tokens {
{% for quad in quads %}
                let seen{{ quad }} = first + column{{ quad }} - own_start + vec4(0u, 1u, 2u, 3u) < vec4(own_tokens);
                score{{ quad }} = select(vec4(LOWEST), score{{ quad }}, seen{{ quad }});
{% endfor %}
            }
            var peaks = score0;
{% for quad in quads if quad %}
            peaks = max(peaks, score{{ quad }});
{% endfor %}
            let peak = strided_max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), 1u, ROW_THREADS);
            var factor = 1.0;
            if peak > reference + HEADROOM {
                if reference > UNSET {
                    factor = exp2(max(reference - peak, -120.0));
                    atomicStore(&rescaled_block, first);
                }
                reference = peak;
            }
            factors[place] = factor;
            var added = vec4(0.0);
{% for quad in quads %}
            let weight{{ quad }} = exp2(max(score{{ quad }} - reference, vec4(-120.0)));
            added += weight{{ quad }};
            weights_set_quad(place, column{{ quad }}, vec4<f16>(weight{{ quad }}));
{% endfor %}
            total = total * factor + (added.x + added.y) + (added.z + added.w);
        }
        workgroupBarrier();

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
{% for first_column in range(0, value_width, chunk) %}
{% call with_chunk(key_chunks + loop.index0) %}
    {% call(_) repeat("token", block, tile) %}
        {% for i in query_tiles %}
            let weights{{ i }} = weights_left(team_query + {{ i * tile }}u, token, lane);
        {% endfor %}
        {% for j in sweeps if first_column <= j * sweep and j * sweep < first_column + chunk %}
            let values{{ j }} = block_right(side + token, team_column + {{ j * sweep - first_column }}u, lane);
            {% for i in query_tiles %}
            result{{ i }}_{{ j }} = multiply_add(weights{{ i }}, values{{ j }}, result{{ i }}_{{ j }});
            {% endfor %}
        {% endfor %}
    {% endcall %}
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
