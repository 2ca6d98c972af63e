// A linear for up to 8 tokens, on tiles of f16, still bound by reading the weights once.
//
// A team passes its crews' runs of the inputs, and then of each band, through a slab of its own, so
// teams meet only at the ends. What counts is the traffic through that slab. So a tile of 16 has two
// `FOLDS`, each with all 8 tokens or rows of half the crews, and only its diagonal blocks are used.
//
// Tiles cannot be rescaled on the way. So a token's scale comes from its first columns, with room to
// spare, and if a later one overflows all the same, the workgroup starts again.
// Grid: bands, tokens, slots.
{% from "include/loops.wgsl" import levels %}
{% import "include/tiles.wgsl" as tiles %}
{% include "include/matvec_rows.wgsl" %}
{% set depth = 32 * lanes // tile %}
{{ tiles.types() }}
{{ tiles.operands("slabs", threads // lanes * tile, depth) }}
{{ tiles.sums_access("results", 1) }}

const SAMPLED_PEAK = 4.0;
const MOST_F16 = 65504.0;
const FOLDS = TILE / 8u;

var<workgroup> team_peaks: array<f32, TEAMS * TOKENS>;
// Each team's tiles of `GATHERED` bands.
var<workgroup> results: array<f32, GATHERED * TEAMS * TILE * TILE>;
var<workgroup> totals: array<f32, TOKENS * ROWS>;

fn peak_of(quad: vec4<f32>, earlier: f32) -> f32 {
    return max(max(abs(quad.x), abs(quad.y)), max(abs(quad.z), max(abs(quad.w), earlier)));
}

fn token_peak(token: u32) -> f32 {
    var peak = 1e-20;
    for (var team = 0u; team < trips(TEAMS); team++) {
        peak = max(peak, team_peaks[team * TOKENS + token]);
    }
    return peak;
}

// Two tokens that are staged together lie on different memory banks.
fn row_of_token(token: u32) -> u32 {
    return token / 2u + token % 2u * 4u;
}

fn stage(thread: u32, row: u32, octet: u32, numbers: vec4<u32>) {
    let crew = thread % LANES / 8u;
    slabs_set_octet(thread / LANES * TILE + crew % FOLDS * 8u + row, crew / FOLDS * 32u + 8u * octet, numbers);
}

// Neighbours trade their quads of two tokens, so that each has an octet of one.
fn stage_inputs(thread: u32, token: u32, first: vec4<f32>, second: vec4<f32>) {
    let odd = thread % 2u == 1u;
    let quads = array(bitcast<vec2<u32>>(vec4<f16>(first)), bitcast<vec2<u32>>(vec4<f16>(second)));
    let given = select(quads[1], quads[0], odd);
    let taken = vec2(subgroupShuffleXor(given.x, 1u), subgroupShuffleXor(given.y, 1u));
    let low = bitcast<vec4<f16>>(select(quads[0], taken, odd));
    let high = bitcast<vec4<f16>>(select(taken, quads[1], odd));
    let zipped = vec4({% for part in "xyzw" %}bitcast<u32>(vec2(low.{{ part }}, high.{{ part }})), {% endfor %});
    stage(thread, row_of_token(token + thread % 2u), thread % 8u / 2u, zipped);
}

// Adds up all teams' sums of so many bands, which are in `results`.
fn gather(first_band: u32, bands: u32, thread: u32) {
    workgroupBarrier();
    for (var index = thread; index < bands * TOKENS * 8u; index += THREADS) {
        let band = index / 8u / TOKENS;
        let token = index / 8u % TOKENS;
        var total = 0.0;
        for (var part = 0u; part < trips(TEAMS * FOLDS); part++) {
            let corner = (band * TEAMS + part / FOLDS) * TILE * TILE + part % FOLDS * 8u * (TILE + 1u);
            total += results[corner + row_of_token(token) * TILE + index % 8u];
        }
        totals[token * ROWS + (first_band + band) * 8u + index % 8u] = total;
    }
    workgroupBarrier();
}

fn row_sum(token: u32, row: u32) -> f32 {
    return totals[token * ROWS + row] * (token_peak(token) / SAMPLED_PEAK);
}

{% macro fetch_inputs(quad) %}
    next_weights = norm_weights({{ quad }});
{% for token in range(tokens) %}
    next_inputs[{{ token }}] = load_input(group, {{ token }}u, {{ quad }});
{% endfor %}
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let matrix = matrix_of(group);
    if !holds_matrix(matrix) {
        return;
    }
    hide_constants(thread);
    let lane = thread % LANES;
    let team = thread / LANES;
    var next_weights: vec4<f32>;
    var next_inputs: array<vec4<f32>, TOKENS>;
    var next_runs: Runs;
    var peaks: array<f32, TOKENS>;
    var squares: array<f32, TOKENS>;
{% for band in range(bands) %}
    var sums{{ band }}: Sums;
{% endfor %}

    for (var attempt = 0u; attempt < trips(2u); attempt++) {
{{ fetch_inputs("thread") }}
        next_runs = load_runs(group, matrix, 0u, thread);
{% for token in range(tokens) %}
        peaks[{{ token }}] = peak_of(next_inputs[{{ token }}] * next_weights, peaks[{{ token }}]);
{% endfor %}
{% call(bit) levels(1, lanes) %}
    {% for token in range(tokens) %}
        peaks[{{ token }}] = max(peaks[{{ token }}], subgroupShuffleXor(peaks[{{ token }}], {{ bit }}));
    {% endfor %}
{% endcall %}
{% for token in range(tokens) %}
        team_peaks[team * TOKENS + {{ token }}u] = peaks[{{ token }}];
{% endfor %}
        workgroupBarrier();
        let own_scale = SAMPLED_PEAK / token_peak(lane % TOKENS);
{% for token in range(tokens) %}
        let scale{{ token }} = subgroupShuffle(own_scale, {{ token }}u);
        squares[{{ token }}] = 0.0;
{% endfor %}
{% for band in range(bands) %}
        sums{{ band }} = Sums();
{% endfor %}

        for (var first = 0u; first < args.runs; first += CREWS) {
            let more = first + CREWS < args.runs;
            let runs = next_runs;
            if more {
                next_runs = load_runs(group, matrix, first + CREWS, thread);
            }
            let quad = first * 8u + thread;
{% for token in range(tokens) %}
            let input{{ token }} = within_columns(next_inputs[{{ token }}], quad);
            squares[{{ token }}] = add_dot(squares[{{ token }}], input{{ token }}, input{{ token }});
            let weighted{{ token }} = input{{ token }} * next_weights;
            peaks[{{ token }}] = peak_of(weighted{{ token }}, peaks[{{ token }}]);
            let scaled{{ token }} = weighted{{ token }} * scale{{ token }};
{% endfor %}
{% for token in range(0, tokens, 2) %}
            stage_inputs(thread, {{ token }}u, scaled{{ token }}, scaled{{ [token + 1, tokens - 1] | min }});
{% endfor %}
            if more {
{{ fetch_inputs("quad + THREADS") }}
            }
            subgroupBarrier();
{% for column in range(0, depth, tile) %}
            let left{{ column }} = slabs_left(team * TILE, {{ column }}u, lane);
{% endfor %}
            subgroupBarrier();
{% for band in range(bands) %}
    {% for octet in range(4) %}
            stage(thread, lane % 8u, {{ octet }}u, weight_octet{{ octet }}(runs[{{ band }}]));
    {% endfor %}
            subgroupBarrier();
    {% for column in range(0, depth, tile) %}
            sums{{ band }} = multiply_add(left{{ column }}, slabs_right_transposed(team * TILE, {{ column }}u, lane), sums{{ band }});
    {% endfor %}
            subgroupBarrier();
{% endfor %}
        }

        var highest = 0.0;
{% for token in range(tokens) %}
        highest = max(highest, peaks[{{ token }}] * scale{{ token }});
{% endfor %}
        // The broadcast shows NVIDIA's compiler that a team stays together, which makes its barriers free.
        if subgroupBroadcastFirst(workgroup_max(highest, thread)) <= MOST_F16 {
            break;
        }
    }

    share_squares(squares, thread);
{% for chunk in range(bands) | batch(gathered) %}
    {% for band in chunk %}
    results_store(({{ loop.index0 }}u * TEAMS + team) * TILE * TILE, TILE, lane, sums{{ band }});
    {% endfor %}
    gather({{ chunk[0] }}u, {{ chunk | length }}u, thread);
{% endfor %}
    emit_rows(group, matrix, thread);
}
