{# What the kernels of the gated delta rule share. `state` is [slots, heads, columns, padded key
   width], and a row of `saved` holds the query, key, value, decay and beta side by side. #}
{% include "include/reduce.wgsl" %}
{% include "include/step.wgsl" %}
{% include "include/activation.wgsl" %}

const PADDED = (KEY_WIDTH + 31u) / 32u * 32u;
const SLOT_QUADS = VALUE_HEADS * VALUE_WIDTH * PADDED / 4u;
// The quads of a key for each thread of a team.
const SHARE = (PADDED / 4u + LANES - 1u) / LANES;

{% for name, start in [
    ("query", "0u"),
    ("key", "KEY_HEADS * KEY_WIDTH"),
    ("value", "2u * KEY_HEADS * KEY_WIDTH"),
    ("decay", "2u * KEY_HEADS * KEY_WIDTH + VALUE_HEADS * VALUE_WIDTH"),
    ("beta", "2u * KEY_HEADS * KEY_WIDTH + VALUE_HEADS * (VALUE_WIDTH + 1u)"),
] %}
// The replayed tokens come before the step's.
fn {{ name }}_of(sequence: Sequence, token: u32, column: u32) -> f32 {
    {% if saved %}
    if token < sequence.replay {
        let width = 2u * KEY_HEADS * KEY_WIDTH + VALUE_HEADS * (VALUE_WIDTH + 2u);
        return saved[(sequence.source * MAX_TENTATIVE + token) * width + {{ start }} + column];
    }
    {% endif %}
    return {{ name }}_at(sequence.first_row + token - sequence.replay, column);
}
{% endfor %}

{% for name in ["query", "key"] %}
fn {{ name }}_quad(sequence: Sequence, token: u32, head: u32, quad: u32) -> vec4<f32> {
    let columns = quad * 4u + vec4(0u, 1u, 2u, 3u);
    let at = {{ "head % KEY_HEADS" if tiled else "head / (VALUE_HEADS / KEY_HEADS)" }} * KEY_WIDTH + min(columns, vec4(KEY_WIDTH - 1u));
    let numbers = vec4({% for part in "xyzw" %}{{ name }}_of(sequence, token, at.{{ part }}), {% endfor %});
    return {{ "numbers" if key_width % (4 * lanes) == 0 else "select(vec4(0.0), numbers, columns < vec4(KEY_WIDTH))" }};
}
{% endfor %}

// The share of the state that a token keeps, and its beta, from its decay and beta as given.
fn rates_of(given: vec2<f32>, head: u32) -> vec2<f32> {
    let rate = decay_rate_at(head) * softplus(given.x + decay_bias_at(head));
    return vec2(exp(-min(rate, 80.0)), sigmoid(given.y));
}
