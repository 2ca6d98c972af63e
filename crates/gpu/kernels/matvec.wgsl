// A linear for a few tokens, in f32, bound by reading the weights once.
//
// A workgroup takes `TOKENS` tokens and a few bands of 8 weight rows. A thread takes one row in each
// of `BANDS` bands, and every `ACROSS`th run of it, and loads its next runs before it uses the last.
// The input passes through workgroup memory, `WINDOW` runs at a time: 8 quads and then their sum,
// which applies a run's offset in one step.
// Grid: bands, tokens, slots.
{% include "include/reduce.wgsl" %}
{% include "include/weights.wgsl" %}
{% include "include/linear_input.wgsl" %}
{% include "include/linear_output.wgsl" %}

const TEAMS = THREADS / LANES;
const CREW_TEAMS = ACROSS * 8u / LANES;
const CREW_ROWS = BANDS * 8u;
const ROWS = TEAMS / CREW_TEAMS * CREW_ROWS;

var<workgroup> staged: array<vec4<f32>, TOKENS * WINDOW * 9u>;
var<workgroup> team_sums: array<f32, TEAMS * TOKENS * CREW_ROWS>;
var<workgroup> team_squares: array<f32, TEAMS * TOKENS>;

// A crew is the teams that share rows.
fn row_sum(token: u32, row: u32) -> f32 {
    var sum = 0.0;
    for (var team = 0u; team < CREW_TEAMS; team++) {
        sum += team_sums[((row / CREW_ROWS * CREW_TEAMS + team) * TOKENS + token) * CREW_ROWS + row % CREW_ROWS];
    }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let first_token = group.y * TOKENS;
    let slot = group.z;
    let matrix = {{ "u32(routing_at(first_token, slot))" if routing else "slot" }};
    if !holds_matrix(matrix) {
        return;
    }
    let place = thread / 8u % ACROSS;
    let first_row = group.x * ROWS + thread / (8u * ACROSS) * CREW_ROWS + thread % 8u;
{% for band in range(bands) %}
    let row{{ band }} = stored_row(matrix, first_row + {{ 8 * band }}u);
    var next{{ band }} = load_run(row{{ band }}, min(place, args.runs - 1u));
{% endfor %}
    var sums: array<array<f32, BANDS>, TOKENS>;
    var squares: array<f32, TOKENS>;

    for (var first = 0u; first < args.runs; first += ACROSS) {
{% for band in range(bands) %}
        let run{{ band }} = next{{ band }};
{% endfor %}
        if first + ACROSS < args.runs {
{% for band in range(bands) %}
            next{{ band }} = load_run(row{{ band }}, min(first + ACROSS + place, args.runs - 1u));
{% endfor %}
        }
        if first % WINDOW == 0u {
{% set turns = (window * 8 + threads - 1) // threads %}
{% for turn in range(turns) %}
            let quad{{ turn }} = thread + {{ turn * threads }}u;
            let weights{{ turn }} = norm_weights(first * 8u + quad{{ turn }});
    {% for token in range(tokens) %}
            let x{{ turn }}_{{ token }} = input_quad(min(first_token + {{ token }}u, args.rows - 1u), slot, first * 8u + quad{{ turn }});
    {% endfor %}
{% endfor %}
            if first > 0u {
                workgroupBarrier();
            }
{% for turn in range(turns) %}
    {% for token in range(tokens) %}
            if {{ "true" if (turn + 1) * threads <= window * 8 else "quad%d < WINDOW * 8u" | format(turn) }} {
                let x = x{{ turn }}_{{ token }};
                squares[{{ token }}] += dot(x, x);
                let weighted = x * weights{{ turn }};
                let at = ({{ token }}u * WINDOW + quad{{ turn }} / 8u) * 9u;
                staged[at + thread % 8u] = weighted;
        {% if decoder == "affine" %}
                let total = strided_sum(weighted.x + weighted.y + weighted.z + weighted.w, 1u, 8u);
                if thread % 8u == 0u {
                    staged[at + 8u].x = total;
                }
        {% endif %}
            }
    {% endfor %}
{% endfor %}
            workgroupBarrier();
        }

        let at = (first % WINDOW + place) * 9u;
        var dots = array<array<f32, BANDS>, TOKENS>();
{% for quad in range(8) %}
        {
    {% for band in range(bands) %}
            let w{{ band }} = levels{{ quad }}(run{{ band }});
    {% endfor %}
    {% for token in range(tokens) %}
            let x{{ token }} = staged[at + {{ token * window * 9 + quad }}u];
        {% for band in range(bands) %}
            dots[{{ token }}][{{ band }}] = add_dot(dots[{{ token }}][{{ band }}], w{{ band }}, x{{ token }});
        {% endfor %}
    {% endfor %}
        }
{% endfor %}
{% for band in range(bands) %}
        let line{{ band }} = scale_and_offset(run{{ band }});
    {% for token in range(tokens) %}
        sums[{{ token }}][{{ band }}] += line{{ band }}.x * dots[{{ token }}][{{ band }}];
        {% if decoder == "affine" %}
        sums[{{ token }}][{{ band }}] += line{{ band }}.y * staged[at + {{ token * window * 9 + 8 }}u].x;
        {% endif %}
    {% endfor %}
{% endfor %}
    }

{% for token in range(tokens) %}
    {
        let at = thread / LANES * TOKENS + {{ token }}u;
    {% for band in range(bands) %}
        team_sums[at * CREW_ROWS + {{ 8 * band }}u + thread % 8u] = strided_sum(sums[{{ token }}][{{ band }}], 8u, LANES);
    {% endfor %}
    {% if normed %}
        team_squares[at] = team_sum(squares[{{ token }}]);
    {% endif %}
    }
{% endfor %}
    workgroupBarrier();

    for (var index = thread; index < TOKENS * ROWS / STACK; index += THREADS) {
        let token = index / (ROWS / STACK);
        let row = index % (ROWS / STACK) * STACK;
        let held_output = (group.x * ROWS + row) / STACK;
        if first_token + token < args.rows && held_output < args.outputs {
            var pair = vec2(row_sum(token, row), row_sum(token, row + STACK - 1u));
{% if normed %}
            var total = 0.0;
            for (var team = 0u; team < TEAMS; team++) {
                total += team_squares[team * TOKENS + token];
            }
            pair *= norm_factor(total);
{% endif %}
            emit(first_token + token, slot, matrix, held_output, pair);
        }
    }
}

fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}
