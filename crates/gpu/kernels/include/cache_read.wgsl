{# `load_stored_PART` fetches a group of 32 numbers of a token as they are stored, and `PART_octets`
   decodes them into f16. `load_value_octet` and `value_octet` do the same for 8 numbers. #}

{# Two numbers before their scale. `codes` has theirs in its lowest bits, or for 8 bits in its
   first and third bytes. #}
{% macro pair_of(part, bits, codes) %}
{% if bits == 8 %}
(bitcast<vec2<f16>>(({{ codes }} & 0x00ff00ffu) | in_a_register(0x64006400u)) - 1152h)
{% elif bits <= 3 %}
{{ part }}_table[{{ codes }} & {{ 4 ** bits - 1 }}u]
{% else %}
vec2({{ part }}_table[{{ codes }} & {{ 2 ** bits - 1 }}u].x, {{ part }}_table[({{ codes }} >> {{ bits }}u) & {{ 2 ** bits - 1 }}u].x)
{% endif %}
{% endmacro %}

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

fn {{ part }}_octets(stored: Stored{{ part | title }}) -> array<vec4<u32>, 4> {
    {% if turbo %}
    let scale = bitcast<vec2<f16>>(stored[{{ pieces }}]).{{ scale_half }};
        {% for pair in range(16) %}
            {% set word, low = pair * 2 * bits // 32, pair * 2 * bits % 32 %}
    let codes{{ pair }} = (stored[{{ word }}] >> {{ low // 2 if bits == 8 else low }}u){% if low + 2 * bits > 32 %} | (stored[{{ word + 1 }}] << {{ 32 - low }}u){% endif %};
    let pair{{ pair }} = bitcast<u32>({{ pair_of(part, bits, "codes" ~ pair) | trim }} * scale);
        {% endfor %}
    return array({% for first in range(0, 16, 4) %}vec4({% for pair in range(first, first + 4) %}pair{{ pair }}, {% endfor %}), {% endfor %});
    {% else %}
    // For Metal, naga makes two types of an array and its alias.
    return array(stored[0], stored[1], stored[2], stored[3]);
    {% endif %}
}
{% endmacro %}

{{ reader("key", key_bits, key_levels, 0, "x") }}
{{ reader("value", value_bits, value_levels, value_piece, "y") }}

{% if turbo %}
// The word in which its codes start, the next one, and the scales.
alias StoredOctet = vec3<u32>;

fn load_value_octet(start: u32, octet: u32) -> StoredOctet {
    let first = piece_at(start, octet / 4u, VALUE_PIECE + octet % 4u * VALUE_BITS / 4u);
    let second = {{ "0u" if value_bits in [2, 4] else "cache[first + PAGE_TOKENS]" }};
    return vec3(cache[first], second, cache[piece_at(start, octet / 4u, PIECES - 1u)]);
}

fn value_octet(stored: StoredOctet, octet: u32) -> vec4<u32> {
    let scale = bitcast<vec2<f16>>(stored.z).y;
    {% if value_bits == 8 %}
    let codes = vec4(stored.x, stored.x >> 8u, stored.y, stored.y >> 8u);
    {% else %}
    let low = octet * VALUE_BITS % 4u * 8u;
    let codes = vec4((stored.x >> low) | ((stored.y << 1u) << (31u - low))) >> (2u * VALUE_BITS * vec4(0u, 1u, 2u, 3u));
    {% endif %}
    return vec4({% for pair in "xyzw" %}bitcast<u32>({{ pair_of("value", value_bits, "codes." ~ pair) | trim }} * scale), {% endfor %});
}
{% else %}
alias StoredOctet = vec4<u32>;

fn load_value_octet(start: u32, octet: u32) -> StoredOctet {
    return cache[piece_at(start, octet / 4u, VALUE_PIECE + octet % 4u)];
}

fn value_octet(stored: StoredOctet, octet: u32) -> vec4<u32> {
    return stored;
}
{% endif %}
