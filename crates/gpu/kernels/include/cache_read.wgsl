{# `load_PART` fetches 32 numbers of a token as they are stored, and `stage_PART` decodes them into
   the workgroup's `block` of f16. #}
{% macro reader(part, bits, levels, first_piece, scale_half) %}
{% set pieces = bits if turbo else 4 %}
{% set paired = levels and bits <= 3 %}
alias Stored{{ part | title }} = array<{{ "u32" if turbo else "vec4<u32>" }}, {{ pieces + 1 if turbo else pieces }}>;

fn load_stored_{{ part }}(start: u32, group: u32) -> Stored{{ part | title }} {
    return Stored{{ part | title }}(
    {% for piece in range(pieces) %}
        cache[piece_at(start, group, {{ first_piece + piece }}u)],
    {% endfor %}
    {% if turbo %}
        cache[piece_at(start, group, PIECES - 1u)],
    {% endif %}
    );
}

{% if levels %}
// Narrow codes are looked up two at a time.
var<workgroup> {{ part }}_table: array<vec2<f16>, {{ 4 ** bits if paired else 2 ** bits }}>;
{% endif %}

fn fill_{{ part }}_table(thread: u32) {
    {% if levels %}
    for (var codes = thread; codes < {{ 4 ** bits if paired else 2 ** bits }}u; codes += THREADS) {
        let levels = vec2({{ part | upper }}_LEVELS[codes % {{ 2 ** bits }}u], {{ part | upper }}_LEVELS[codes >> {{ bits }}u]);
        {{ part }}_table[codes] = vec2<f16>(levels);
    }
    {% endif %}
}

fn stage_{{ part }}(stored: Stored{{ part | title }}, token: u32, column: u32) {
    {% if turbo %}
    let scale = bitcast<vec2<f16>>(stored[{{ pieces }}]).{{ scale_half }};
    {% for pair in range(16) %}
        {% set word, low = pair * 2 * bits // 32, pair * 2 * bits % 32 %}
        {% if bits == 8 %}
    let levels{{ pair }} = bitcast<vec2<f16>>(((stored[{{ word }}] >> {{ low // 2 }}u) & 0x00ff00ffu) | 0x64006400u) - 1152h;
        {% else %}
    let codes{{ pair }} = (stored[{{ word }}] >> {{ low }}u){% if low + 2 * bits > 32 %} | (stored[{{ word + 1 }}] << {{ 32 - low }}u){% endif %};
            {% if paired %}
    let levels{{ pair }} = {{ part }}_table[codes{{ pair }} & {{ 4 ** bits - 1 }}u];
            {% else %}
    let levels{{ pair }} = vec2({{ part }}_table[codes{{ pair }} & {{ 2 ** bits - 1 }}u].x, {{ part }}_table[(codes{{ pair }} >> {{ bits }}u) & {{ 2 ** bits - 1 }}u].x);
            {% endif %}
        {% endif %}
    {% endfor %}
    {% endif %}
    {% for octet in range(4) %}
        {% if turbo %}
    let octet{{ octet }} = vec4({% for pair in range(4 * octet, 4 * octet + 4) %}bitcast<u32>(levels{{ pair }} * scale), {% endfor %});
        {% endif %}
    block_set_octet(token, column + {{ 8 * octet }}u, {{ ("octet%d" if turbo else "stored[%d]") | format(octet) }});
    {% endfor %}
}
{% endmacro %}

{{ reader("key", key_bits, key_levels, 0, "x") }}
{{ reader("value", value_bits, value_levels, value_piece, "y") }}
