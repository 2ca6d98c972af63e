// A linear for a few tokens, in f32, bound by reading the weights once.
//
// Each thread of a crew fetches one quad of the crew's run of the input, and they share them through
// workgroup memory. A thread loads its next runs and quads before it uses the last.
// Grid: bands, tokens, slots.
{% from "include/loops.wgsl" import levels %}
{% include "include/matvec_sums.wgsl" %}
{# It costs a sum for each token, and saves shifts in each band. #}
{% set paired = decoder == "affine" and bits == 4 and bands >= 2 * tokens %}

// The padding puts the crews of a team on different memory banks.
const CREW_QUADS = TOKENS * 8u + 1u;
var<workgroup> staged: array<vec4<f32>, CREWS * CREW_QUADS>;

{% macro prefetch(first) %}
    next_weights = input_weights(group, {{ first }} * 8u + thread);
{% for token in range(tokens) %}
    next_inputs[{{ token }}] = load_input(group, {{ token }}u, {{ first }} * 8u + thread);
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
    var next_weights: vec4<f32>;
    var next_inputs: array<vec4<f32>, TOKENS>;
    var next_runs: Runs;
{{ prefetch("0u") }}
    let crew = thread / 8u * CREW_QUADS;
    var sums: Sums;
    var squares: array<f32, TOKENS>;

    for (var first = 0u; first < all_runs(); first += CREWS) {
{% for token in range(tokens) %}
        let input{{ token }} = within_columns(next_inputs[{{ token }}], first * 8u + thread);
        squares[{{ token }}] = add_dot(squares[{{ token }}], input{{ token }}, input{{ token }});
        let weighted{{ token }} = input{{ token }} * next_weights;
        staged[crew + {{ 8 * token }}u + thread % 8u] = weighted{{ token }};
    {% if decoder == "affine" %}
        // A run's offset applies to the sum of its inputs.
        var total{{ token }} = dot(weighted{{ token }}, vec4(1.0));
    {% endif %}
    {% if paired %}
        var excess{{ token }} = 15.0 * (weighted{{ token }}.x + weighted{{ token }}.z);
    {% endif %}
{% endfor %}
        let runs = next_runs;
        if first + CREWS < all_runs() {
{{ prefetch("(first + CREWS)") }}
        }
{% call(bit) levels(1, 8) %}
    {% for token in range(tokens) if decoder == "affine" %}
        total{{ token }} += subgroupShuffleXor(total{{ token }}, {{ bit }});
        {% if paired %}
        excess{{ token }} += subgroupShuffleXor(excess{{ token }}, {{ bit }});
        {% endif %}
    {% endfor %}
{% endcall %}
        // A crew reads only what it wrote.
        subgroupBarrier();

        var dots = Sums();
{% for quad in range(8) %}
        {
    {% for band in range(bands) %}
        {% if paired %}
            let w{{ band }} = paired_levels(runs[{{ band }}].words[{{ quad // 2 }}], {{ "true" if quad % 2 else "false" }});
        {% else %}
            let w{{ band }} = levels{{ quad }}(runs[{{ band }}]);
        {% endif %}
    {% endfor %}
    {% for token in range(tokens) %}
            let x{{ token }} = staged[crew + {{ 8 * token + quad }}u];
        {% for band in range(bands) %}
            dots[{{ token }}][{{ band }}] = add_dot(dots[{{ token }}][{{ band }}], w{{ band }}, x{{ token }});
        {% endfor %}
    {% endfor %}
        }
{% endfor %}
{% for band in range(bands) %}
        let line{{ band }} = scale_and_offset(runs[{{ band }}]);
    {% for token in range(tokens) %}
        sums[{{ token }}][{{ band }}] += line{{ band }}.x * (dots[{{ token }}][{{ band }}]{{ " - excess" ~ token if paired else "" }});
        {% if decoder == "affine" %}
        sums[{{ token }}][{{ band }}] += line{{ band }}.y * total{{ token }};
        {% endif %}
    {% endfor %}
{% endfor %}
        subgroupBarrier();
    }

    share_squares(squares, thread);
    finish(group, matrix, thread, sums);
}
