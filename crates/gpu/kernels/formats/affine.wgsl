{# scale * code + bias. A code is moved to the top of the mantissa of 1.0, which is faster than
   converting it, so a level is 1 + code / 2^bits. #}
{% macro level(index) %}
{% set word = index * bits // 32 %}
{% set low = index * bits % 32 %}
{% set shift = 23 - bits - low %}
{% if low + bits > 32 %}
{% set moved = "(((run.words[%d] >> %du) | (run.words[%d] << %du)) << %du)" | format(word, low, word + 1, 32 - low, 23 - bits) %}
{% else %}
{% set moved = "(run.words[%d] %s %du)" | format(word, "<<" if shift >= 0 else ">>", shift | abs) %}
{% endif %}
bitcast<f32>(({{ moved }} & {{ (2 ** bits - 1) * 2 ** (23 - bits) }}u) | in_a_register(0x3f800000u))
{% endmacro %}

{% macro functions() %}
{% if ggml %}
{% from "formats/ggml.wgsl" import ggml_scales %}
{{ ggml_scales() }}

fn stored_scale(run: Run) -> vec2<f32> {
    {% if field_bits == 0 %}
    return group_factors(run).x * vec2(1.0, -{{ 2 ** (bits - 1) }}.0);
    {% else %}
    return group_factors(run) * vec2(field_part(run, 0u, 63u), -field_part(run, 6u, 63u));
    {% endif %}
}
{% else %}
fn load_scale(row: u32, run: u32) -> vec2<u32> {
    let group = run / {{ group // 32 }}u;
    {% if float == "f32" %}
    return vec2(scale_word(row, 2u * group), scale_word(row, 2u * group + 1u));
    {% else %}
    return vec2(scale_word(row, group), 0u);
    {% endif %}
}

fn stored_scale(run: Run) -> vec2<f32> {
    {% if float == "f32" %}
    return bitcast<vec2<f32>>(run.scale);
    {% elif float == "f16" %}
    return vec2<f32>(bitcast<vec2<f16>>(run.scale.x));
    {% else %}
    return bitcast<vec2<f32>>(vec2(run.scale.x << 16u, run.scale.x & 0xffff0000u));
    {% endif %}
}
{% endif %}

fn scale_and_offset(run: Run) -> vec2<f32> {
    let stored = stored_scale(run);
    let scale = stored.x * {{ 2 ** bits }}.0;
    return vec2(scale, stored.y - scale);
}

// The levels of half a word's 4-bit codes, two for each shift. The first of each pair lands in the
// mantissa of 16.0, so its level is 15 too high.
fn paired_levels(word: u32, upper: bool) -> vec4<f32> {
    let moved = select(vec2(word << 15u, word << 7u), vec2(word >> 1u, word >> 9u), upper);
    let masks = vec2(0x78000u, 0x780000u);
    let bases = vec2(in_a_register(0x41800000u), in_a_register(0x3f800000u));
    return bitcast<vec4<f32>>((moved.xxyy & masks.xyxy) | bases.xyxy);
}

// A word's 4-bit codes less `centre`, in the order of `zip_octet`. Two at a time, they become the
// last bits of the f16 numbers 1024 or 64.
fn nibble_pairs(word: u32, centre: f16) -> array<vec2<f16>, 4> {
    return array(
    {% for pair in range(4) %}
        {% set mask, base, bias = ("0x00f000f0u", "0x54005400u", "64h") if pair % 2 else ("0x000f000fu", "0x64006400u", "1024h") %}
        bitcast<vec2<f16>>(((word >> {{ pair // 2 * 8 }}u) & {{ mask }}) | in_a_register({{ base }})) - ({{ bias }} + centre),
    {% endfor %}
    );
}

// Centred, because a large offset's rounding would move all of a group's weights alike.
fn nibble_octet(word: u32, line: vec2<f32>) -> vec4<u32> {
    let stored = vec2<f16>(vec2(line.x, line.y + 8.0 * line.x));
    let codes = nibble_pairs(word, 8h);
    return vec4({% for pair in range(4) %}bitcast<u32>(fma(codes[{{ pair }}], stored.xx, stored.yy)), {% endfor %});
}
{% endmacro %}
