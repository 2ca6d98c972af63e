{# What the kernels of the gated delta rule share. `state` is [slots, heads, columns, padded key
   width]. `saved` is [slots, rows, heads], each with a key, value, decay and beta of its own, so
   that a workgroup with a whole head can write what no other reads. #}
{% include "include/reduce.wgsl" %}
{% include "include/step.wgsl" %}
{% include "include/activation.wgsl" %}

const PADDED = (KEY_WIDTH + 31u) / 32u * 32u;
const SLOT_QUADS = VALUE_HEADS * VALUE_WIDTH * PADDED / 4u;
// The quads of a key for each thread of a team.
const SHARE = (PADDED / 4u + LANES - 1u) / LANES;
const SAVED_WIDTH = KEY_WIDTH + VALUE_WIDTH + 2u;

// The replayed tokens come before the step's. They have no results, so the first row stands in.
fn row_of(sequence: Sequence, token: u32) -> u32 {
    return sequence.first_row + token - min(token, sequence.replay);
}

fn saved_start(slot: u32, token: u32, head: u32) -> u32 {
    return ((slot * MAX_TENTATIVE + token) * VALUE_HEADS + head) * SAVED_WIDTH;
}

fn key_start(head: u32) -> u32 {
    return {{ "head % KEY_HEADS" if tiled else "head / (VALUE_HEADS / KEY_HEADS)" }} * KEY_WIDTH;
}

{% macro replayed(numbers) %}
{% if saved %}
    if token < sequence.replay {
        let start = saved_start(sequence.source, token, head);
        return {{ numbers }};
    }
{% endif %}
{% endmacro %}

fn key_numbers(sequence: Sequence, token: u32, head: u32, at: vec4<u32>) -> vec4<f32> {
{{ replayed("vec4(saved[start + at.x], saved[start + at.y], saved[start + at.z], saved[start + at.w])") }}
    return vec4({% for part in "xyzw" %}key_at(row_of(sequence, token), key_start(head) + at.{{ part }}), {% endfor %});
}

fn query_numbers(sequence: Sequence, token: u32, head: u32, at: vec4<u32>) -> vec4<f32> {
    return vec4({% for part in "xyzw" %}query_at(row_of(sequence, token), key_start(head) + at.{{ part }}), {% endfor %});
}

{% for name in ["query", "key"] %}
fn {{ name }}_quad(sequence: Sequence, token: u32, head: u32, quad: u32) -> vec4<f32> {
    let columns = quad * 4u + vec4(0u, 1u, 2u, 3u);
    let numbers = {{ name }}_numbers(sequence, token, head, min(columns, vec4(KEY_WIDTH - 1u)));
    return {{ "numbers" if key_width % (4 * lanes) == 0 else "select(vec4(0.0), numbers, columns < vec4(KEY_WIDTH))" }};
}
{% endfor %}

fn value_of(sequence: Sequence, token: u32, head: u32, column: u32) -> f32 {
{{ replayed("saved[start + KEY_WIDTH + column]") }}
    return value_at(row_of(sequence, token), head * VALUE_WIDTH + column);
}

fn decay_and_beta(sequence: Sequence, token: u32, head: u32) -> vec2<f32> {
{{ replayed("vec2(saved[start + SAVED_WIDTH - 2u], saved[start + SAVED_WIDTH - 1u])") }}
    return vec2(decay_at(row_of(sequence, token), head), beta_at(row_of(sequence, token), head));
}

{% if saves %}
// Keeps a head's inputs of the tentative rows, for the step that replays the accepted ones.
fn save_tentative(sequence: Sequence, head: u32, thread: u32) {
    for (var index = thread; index < sequence.tentative * SAVED_WIDTH; index += THREADS) {
        let token = index / SAVED_WIDTH;
        let column = index % SAVED_WIDTH;
        let row = sequence.first_row + sequence.rows - sequence.tentative + token;
        let key_number = key_at(row, key_start(head) + min(column, KEY_WIDTH - 1u));
        let value_number = value_at(row, head * VALUE_WIDTH + min(column - KEY_WIDTH, VALUE_WIDTH - 1u));
        let rate = select(decay_at(row, head), beta_at(row, head), column == SAVED_WIDTH - 1u);
        let later = select(value_number, rate, column >= SAVED_WIDTH - 2u);
        saved[saved_start(sequence.destination, token, head) + column] = select(later, key_number, column < KEY_WIDTH);
    }
}
{% endif %}

// The share of the state that a token keeps, and its beta, from its decay and beta as given.
fn rates_of(given: vec2<f32>, head: u32) -> vec2<f32> {
    let rate = decay_rate_at(head) * softplus(given.x + decay_bias_at(head));
    return vec2(exp(-min(rate, 80.0)), sigmoid(given.y));
}
