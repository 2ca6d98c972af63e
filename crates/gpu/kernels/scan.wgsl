// Mamba-2's selective scan, token by token, with the state in registers.
//
// Eight threads share a column of a head's matrix, and a workgroup takes `COLUMNS` of them. It stages
// `BLOCK` tokens at a time. No token waits for the sums of the one before, so a long span needs no
// other kernel. `state` is [slots, heads, columns, padded key width], and a row of `saved` holds the
// query, key, value and step side by side.
// Grid: columns, heads, sequences.
{% from "include/loops.wgsl" import levels %}
{% include "include/step.wgsl" %}
{% include "include/activation.wgsl" %}
{% set quads = range((key_width + 31) // 32) %}

const QUADS = (KEY_WIDTH + 31u) / 32u * 8u;
const SLOT_QUADS = VALUE_HEADS * VALUE_WIDTH * QUADS;
const COLUMNS = THREADS / 8u;

var<workgroup> queries: array<vec4<f32>, BLOCK * QUADS>;
var<workgroup> keys: array<vec4<f32>, BLOCK * QUADS>;
// For each column: the share of it that is kept, what is written to it, its skip term and its gate.
var<workgroup> terms: array<vec4<f32>, BLOCK * COLUMNS>;

{% for name, start in [
    ("query", "0u"),
    ("key", "KEY_HEADS * KEY_WIDTH"),
    ("value", "2u * KEY_HEADS * KEY_WIDTH"),
    ("time_step", "2u * KEY_HEADS * KEY_WIDTH + VALUE_HEADS * VALUE_WIDTH"),
] %}
// The replayed tokens come before the step's.
fn {{ name }}_of(sequence: Sequence, token: u32, column: u32) -> f32 {
    {% if saved %}
    if token < sequence.replay {
        let width = 2u * KEY_HEADS * KEY_WIDTH + VALUE_HEADS * (VALUE_WIDTH + 1u);
        return saved[(sequence.source * MAX_TENTATIVE + token) * width + {{ start }} + column];
    }
    {% endif %}
    return {{ name }}_at(sequence.first_row + token - sequence.replay, column);
}
{% endfor %}

{% for name in ["query", "key"] %}
fn {{ name }}_quad(sequence: Sequence, token: u32, head: u32, quad: u32) -> vec4<f32> {
    let columns = quad * 4u + vec4(0u, 1u, 2u, 3u);
    let at = head / (VALUE_HEADS / KEY_HEADS) * KEY_WIDTH + min(columns, vec4(KEY_WIDTH - 1u));
    let numbers = vec4({% for part in "xyzw" %}{{ name }}_of(sequence, token, at.{{ part }}), {% endfor %});
    return {{ "numbers" if key_width % 32 == 0 else "select(vec4(0.0), numbers, columns < vec4(KEY_WIDTH))" }};
}
{% endfor %}

fn row_of(sequence: Sequence, token: u32) -> u32 {
    return sequence.first_row + token - min(token, sequence.replay);
}

fn terms_of(sequence: Sequence, token: u32, head: u32, column: u32) -> vec4<f32> {
    let number = value_of(sequence, token, head * VALUE_WIDTH + column);
    let gating = gate_at(row_of(sequence, token), head * VALUE_WIDTH + column);
    let given = time_step_of(sequence, token, head) + step_bias_at(head);
    let delta = min(max(softplus(given), args.least_step), args.most_step);
    let kept = exp(-min(decay_rate_at(head) * delta, 80.0));
    return vec4(kept, delta * number, skip_at(head) * number, gating * sigmoid(gating));
}

{% macro commit() %}
    if column < VALUE_WIDTH {
    {% for quad in quads %}
        state[sequence.destination * SLOT_QUADS + own + {{ 8 * quad }}u] = memory{{ quad }};
    {% endfor %}
    }
{% endmacro %}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let sequence = nth_sequence(group.z);
    let head = group.y;
    let column = group.x * COLUMNS + thread / 8u;
    let own = (head * VALUE_WIDTH + min(column, VALUE_WIDTH - 1u)) * QUADS + thread % 8u;
{% for quad in quads %}
    var memory{{ quad }} = vec4(0.0);
{% endfor %}
    if sequence.source != NONE {
{% for quad in quads %}
        memory{{ quad }} = state[sequence.source * SLOT_QUADS + own + {{ 8 * quad }}u];
{% endfor %}
    }
    let tokens = sequence.replay + sequence.rows;
    for (var first = 0u; first < tokens; first += BLOCK) {
        let count = min(BLOCK, tokens - first);
        for (var index = thread; index < count * QUADS; index += THREADS) {
            let key_numbers = key_quad(sequence, first + index / QUADS, head, index % QUADS);
            queries[index] = query_quad(sequence, first + index / QUADS, head, index % QUADS);
            keys[index] = key_numbers;
        }
        // From the other end, so that no thread waits for both kinds of load of a single token.
        for (var index = THREADS - 1u - thread; index < count * COLUMNS; index += THREADS) {
            let staged = min(group.x * COLUMNS + index % COLUMNS, VALUE_WIDTH - 1u);
            terms[index] = terms_of(sequence, first + index / COLUMNS, head, staged);
        }
        workgroupBarrier();
        for (var place = 0u; place < count; place++) {
            let token = first + place;
            if token == tokens - sequence.tentative {
{{ commit() }}
            }
            let at = place * QUADS + thread % 8u;
            let term = terms[place * COLUMNS + thread / 8u];
            var products = vec4(0.0);
{% for quad in quads %}
            memory{{ quad }} = memory{{ quad }} * term.x + keys[at + {{ 8 * quad }}u] * term.y;
            products += memory{{ quad }} * queries[at + {{ 8 * quad }}u];
{% endfor %}
            var answer = (products.x + products.y) + (products.z + products.w);
{% call(bit) levels(1, 8) %}
            answer += subgroupShuffleXor(answer, {{ bit }});
{% endcall %}
            if thread % 8u == 0u && column < VALUE_WIDTH && token >= sequence.replay {
                output[row_of(sequence, token) * args.output_stride + head * VALUE_WIDTH + column] = (answer + term.z) * term.w;
            }
        }
        workgroupBarrier();
    }
    if sequence.tentative == 0u {
{{ commit() }}
    }
}
