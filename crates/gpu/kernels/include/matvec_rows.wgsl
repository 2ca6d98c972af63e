{# What the matvecs share: how threads find their weights, and how their sums become outputs.

   A workgroup takes `TOKENS` tokens and `BANDS` bands of 8 weight rows. Eight threads make a crew,
   which takes every `CREWS`th run of those rows, and a thread has one row in each band.

   A `summed` product weighs and adds the results of a token's experts: it walks their runs as if
   they lay side by side in one matrix. #}
{% from "include/loops.wgsl" import levels %}
{% include "include/reduce.wgsl" %}
{% include "include/weights.wgsl" %}
{% include "include/linear_input.wgsl" %}
{% include "include/linear_output.wgsl" %}

const TEAMS = THREADS / LANES;
const CREWS = THREADS / 8u;
const ROWS = BANDS * 8u;

// Of each token's input, for a fused norm.
var<workgroup> team_squares: array<f32, TEAMS * TOKENS>;

alias Runs = array<Run, BANDS>;

fn matrix_of(group: vec3<u32>) -> u32 {
    return {{ "u32(routing_at(group.y * TOKENS, group.z))" if routing and not summed else "group.z" }};
}

fn all_runs() -> u32 {
    return args.runs{{ " * args.slots" if summed else "" }};
}

// What a quad of the input is multiplied by.
fn input_weights(group: vec3<u32>, quad: u32) -> vec4<f32> {
{% if summed %}
    return vec4(routing_at(group.y, args.slots + min(quad / 8u, all_runs() - 1u) / args.runs));
{% else %}
    return norm_weights(quad);
{% endif %}
}

fn load_input(group: vec3<u32>, token: u32, quad: u32) -> vec4<f32> {
    return clamped_quad(min(group.y * TOKENS + token, args.rows - 1u), group.z, quad);
}

fn load_runs(group: vec3<u32>, own_matrix: u32, first_run: u32, thread: u32) -> Runs {
    let index = min(first_run + thread / 8u, all_runs() - 1u);
{% if summed %}
    let matrix = u32(routing_at(group.y, index / args.runs));
    let run = index % args.runs;
{% else %}
    let matrix = own_matrix;
    let run = index;
{% endif %}
    return Runs(
{% for band in range(bands) %}
        load_run(stored_row(matrix, group.x * ROWS + {{ 8 * band }}u + thread % 8u), run),
{% endfor %}
    );
}

fn share_squares(own: array<f32, TOKENS>, thread: u32) {
    var squares = own;
{% call(bit) levels(1, lanes) %}
    {% for token in range(tokens) if normed %}
    squares[{{ token }}] += subgroupShuffleXor(squares[{{ token }}], {{ bit }});
    {% endfor %}
{% endcall %}
{% for token in range(tokens) if normed %}
    team_squares[thread / LANES * TOKENS + {{ token }}u] = squares[{{ token }}];
{% endfor %}
}

// The kernel defines `row_sum`.
fn emit_rows(group: vec3<u32>, matrix: u32, thread: u32) {
    for (var index = thread; index < TOKENS * ROWS / STACK; index += THREADS) {
        let token = index / (ROWS / STACK);
        let row = index % (ROWS / STACK) * STACK;
        let held_output = (group.x * ROWS + row) / STACK;
        if group.y * TOKENS + token < args.rows && held_output < args.outputs {
            var pair = vec2(row_sum(token, row), row_sum(token, row + STACK - 1u));
{% if normed %}
            var total = 0.0;
            for (var team = 0u; team < TEAMS; team++) {
                total += team_squares[team * TOKENS + token];
            }
            pair *= norm_factor(total);
{% endif %}
            emit(group.y * TOKENS + token, group.z, matrix, held_output, pair);
        }
    }
}
