{# The scales of GGUF's types, laid out as `kiln_program::ggml` says. Three decoders share this. #}
{% macro ggml_scales() %}
// The word with `d`, the one or two words with the run's field, and the run's place in its group.
fn load_scale(row: u32, run: u32) -> vec4<u32> {
    {% if field_bits == 0 %}
    return vec4(scale_word(row, run / 2u), 0u, 0u, run % 2u);
    {% else %}
    let first = run / 8u * {{ header_words }}u;
    let place = run % 8u;
        {% if field_bits == 6 %}
    return vec4(scale_word(row, first), scale_word(row, first + 1u), 0u, place);
        {% elif field_bits == 12 %}
    return vec4(scale_word(row, first), scale_word(row, first + 1u), scale_word(row, first + 2u + place / 4u), place);
        {% else %}
    return vec4(scale_word(row, first), scale_word(row, first + 1u + place / 2u), 0u, place);
        {% endif %}
    {% endif %}
}

// `d` and `dmin`.
fn group_factors(run: Run) -> vec2<f32> {
    return vec2<f32>(bitcast<vec2<f16>>(run.scale.x{{ " >> (16u * run.scale.w)" if field_bits == 0 else "" }}));
}

{% if field_bits > 0 %}
// Bits past the field's own are another run's.
fn run_field(run: Run) -> u32 {
    let place = run.scale.w;
    {% if field_bits == 6 %}
    return ((run.scale.y >> (4u * place)) & 15u) | ((run.scale.x >> (12u + 2u * place)) & 48u);
    {% elif field_bits == 12 %}
    return ((run.scale.y >> (4u * place)) & 15u) | ((run.scale.z >> (place % 4u * 8u)) << 4u);
    {% else %}
    return run.scale.y >> (place % 2u * 16u);
    {% endif %}
}

fn field_part(run: Run, shift: u32, mask: u32) -> f32 {
    return f32((run_field(run) >> shift) & mask);
}
{% endif %}
{% endmacro %}
