{# mxfp4 and mxfp8, with an E8M0 scale for each run, and nvfp4, with an E4M3 scale for each half.
   A small float's bits, moved into an f16, are that number times a power of two. #}
{% macro level(index) %}
{% set code = "run.words[%d] >> %du" | format(index * bits // 32, index * bits % 32) %}
{{ "e2m1" if bits == 4 else "e4m3" }}({{ code }}){% if group == 16 %} * e4m3(run.scale.x >> (run.scale.y + {{ index // 16 * 8 }}u)){% endif %}
{% endmacro %}

{% macro functions() %}
fn e2m1(code: u32) -> f32 {
    return f32(bitcast<vec2<f16>>(((code & 7u) << 9u) | ((code & 8u) << 12u)).x) * 16384.0;
}

fn e4m3(code: u32) -> f32 {
    return f32(bitcast<vec2<f16>>(((code & 127u) << 7u) | ((code & 128u) << 8u)).x) * 256.0;
}

// The word that holds the run's scales, and their first bit.
fn load_scale(row: u32, run: u32) -> vec2<u32> {
    let byte = run * {{ 32 // group }}u;
    return vec2(scale_word(row, byte / 4u), byte % 4u * 8u);
}

fn scale_and_offset(run: Run) -> vec2<f32> {
    {% if group == 16 %}
    return vec2(1.0, 0.0);
    {% else %}
    return vec2(bitcast<f32>(((run.scale.x >> run.scale.y) & 255u) << 23u), 0.0);
    {% endif %}
}
{% endmacro %}
