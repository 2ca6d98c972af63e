{# Q2_K, Q3_K and Q6_K, which scale each half of a run on its own. So a level is the whole weight. #}
{% macro level(index) %}
{% from "formats/affine.wgsl" import level as affine_level %}
fma({{ affine_level(index) | trim }}, half_line(run, {{ index // 16 }}u).x, half_line(run, {{ index // 16 }}u).y)
{% endmacro %}

{% macro functions() %}
{% from "formats/ggml.wgsl" import ggml_scales %}
{{ ggml_scales() }}

// The scale and the offset for the levels of `affine.wgsl`.
fn half_line(run: Run, which: u32) -> vec2<f32> {
    let factors = group_factors(run);
    {% if ggml == "Q2_K" %}
    let scale = 4.0 * factors.x * field_part(run, 8u * which, 15u);
    return vec2(scale, -scale - factors.y * field_part(run, 8u * which + 4u, 15u));
    {% else %}
        {% if ggml == "Q3_K" %}
    let steps = field_part(run, 6u * which, 63u) - 32.0;
        {% else %}
    let steps = f32(bitcast<i32>(run_field(run) << (24u - 8u * which)) >> 24u);
        {% endif %}
    let scale = {{ 2 ** bits }}.0 * factors.x * steps;
    return vec2(scale, -1.5 * scale);
    {% endif %}
}

fn scale_and_offset(run: Run) -> vec2<f32> {
    return vec2(1.0, 0.0);
}
{% endmacro %}
