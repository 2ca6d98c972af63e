// The matvec for several tokens and 4-bit affine weights, where f32 arithmetic would be the limit.
//
// It multiplies pairs of f16, but only within a run: codes are exact once centred, the run's inputs
// are scaled so that nothing overflows, and runs add up in f32. Half a crew fetches a token's run of
// the input, an octet each, so a crew takes two tokens at a turn.
// Grid: bands, tokens, slots.
{% from "include/loops.wgsl" import levels %}
{% include "include/matvec_sums.wgsl" %}
{% set turns = range((tokens + 1) // 2) %}

// A run's 32 products with centred codes stay within f16.
const PEAK = 128.0;
const TURNS = (TOKENS + 1u) / 2u;
// The padding puts the crews of a team on different memory banks.
const CREW_OCTETS = TURNS * 8u + 1u;
// Both arrays have two places for each crew, used in turn, so that a pass needs just one barrier.
var<workgroup> staged: array<vec4<u32>, 2u * CREWS * CREW_OCTETS>;
// For each token: what undoes the scaling, and the sum of the inputs.
var<workgroup> run_factors: array<vec2<f32>, 2u * CREWS * TURNS * 2u>;

fn octet_dot(codes: array<vec2<f16>, 4>, octet: vec4<u32>, sum: vec2<f16>) -> vec2<f16> {
    var result = sum;
{% for pair in range(4) %}
    result = fma(codes[{{ pair }}], bitcast<vec2<f16>>(octet[{{ pair }}]), result);
{% endfor %}
    return result;
}

{% macro prefetch(first) %}
    let quad = {{ first }} * 8u + own_quad;
    next_weights = mat2x4(norm_weights(quad), norm_weights(quad + 1u));
{% for turn in turns %}
    next_inputs[{{ turn }}] = mat2x4(load_input(group, {{ 2 * turn }}u + half, quad), load_input(group, {{ 2 * turn }}u + half, quad + 1u));
{% endfor %}
    next_runs = load_runs(group, matrix, {{ first }}, thread);
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let matrix = matrix_of(group);
    if !holds_matrix(matrix) {
        return;
    }
    hide_constants(thread);
    let crew = thread / 8u;
    let half = thread / 4u % 2u;
    let own_quad = crew * 8u + thread % 4u * 2u;
    var next_weights: mat2x4<f32>;
    var next_inputs: array<mat2x4<f32>, TURNS>;
    var next_runs: Runs;
{{ prefetch("0u") }}
    var sums: Sums;
    var squares: array<f32, TURNS>;

    for (var first = 0u; first < args.runs; first += CREWS) {
        let place = first / CREWS % 2u * CREWS + crew;
        // Columns are whole runs, so a crew's are all real or all repeated.
        let real = f32(first + crew < args.runs);
{% for turn in turns %}
        let input{{ turn }} = next_inputs[{{ turn }}];
        squares[{{ turn }}] += real * add_dot(dot(input{{ turn }}[0], input{{ turn }}[0]), input{{ turn }}[1], input{{ turn }}[1]);
        let low{{ turn }} = input{{ turn }}[0] * next_weights[0];
        let high{{ turn }} = input{{ turn }}[1] * next_weights[1];
        let peaks{{ turn }} = max(abs(low{{ turn }}), abs(high{{ turn }}));
        var peak{{ turn }} = max(max(peaks{{ turn }}.x, peaks{{ turn }}.y), max(peaks{{ turn }}.z, max(peaks{{ turn }}.w, 1e-20)));
        var total{{ turn }} = dot(low{{ turn }} + high{{ turn }}, vec4(1.0));
{% endfor %}
{% call(bit) levels(1, 4) %}
    {% for turn in turns %}
        peak{{ turn }} = max(peak{{ turn }}, subgroupShuffleXor(peak{{ turn }}, {{ bit }}));
        total{{ turn }} += subgroupShuffleXor(total{{ turn }}, {{ bit }});
    {% endfor %}
{% endcall %}
{% for turn in turns %}
        staged[place * CREW_OCTETS + {{ 8 * turn }}u + thread % 8u] = zip_octet(low{{ turn }} * (PEAK / peak{{ turn }}), high{{ turn }} * (PEAK / peak{{ turn }}));
        run_factors[(place * TURNS + {{ turn }}u) * 2u + half] = real * vec2(peak{{ turn }} / PEAK, total{{ turn }});
{% endfor %}
        let runs = next_runs;
        if first + CREWS < args.runs {
{{ prefetch("(first + CREWS)") }}
        }
        // A crew reads only what it wrote.
        subgroupBarrier();

        var dots = array<array<vec2<f16>, BANDS>, TOKENS>();
{% for octet in range(4) %}
        {
    {% for band in range(bands) %}
            let codes{{ band }} = nibble_pairs(runs[{{ band }}].words[{{ octet }}], 8h);
    {% endfor %}
    {% for token in range(tokens) %}
            let x{{ token }} = staged[place * CREW_OCTETS + {{ 4 * token + octet }}u];
        {% for band in range(bands) %}
            dots[{{ token }}][{{ band }}] = octet_dot(codes{{ band }}, x{{ token }}, dots[{{ token }}][{{ band }}]);
        {% endfor %}
    {% endfor %}
        }
{% endfor %}
{% for band in range(bands) %}
        let scale{{ band }} = stored_scale(runs[{{ band }}]).x;
        let centre{{ band }} = stored_scale(runs[{{ band }}]).y + 8.0 * scale{{ band }};
{% endfor %}
{% for token in range(tokens) %}
        let factors{{ token }} = run_factors[place * TURNS * 2u + {{ token }}u];
    {% for band in range(bands) %}
        {
            let product = f32(dots[{{ token }}][{{ band }}].x + dots[{{ token }}][{{ band }}].y);
            sums[{{ token }}][{{ band }}] = fma(product, scale{{ band }} * factors{{ token }}.x, fma(centre{{ band }}, factors{{ token }}.y, sums[{{ token }}][{{ band }}]));
        }
    {% endfor %}
{% endfor %}
    }

{% for turn in turns if normed %}
    let squares{{ turn }} = strided_sum(strided_sum(squares[{{ turn }}], 1u, 4u), 8u, LANES);
    if {{ 2 * turn }}u + half < TOKENS {
        team_squares[thread / LANES * TOKENS + {{ 2 * turn }}u + half] = squares{{ turn }};
    }
{% endfor %}
    finish(group, matrix, thread, sums);
}
