{# IQ4_NL, IQ4_XS and IQ3_S, whose codes index a table. It lies behind the scales, because an array
   in the source would be copied for each thread. #}
{% macro level(index) %}
{% if ggml == "IQ3_S" %}
{% set entry = "grid_entry(run, run.words[%d] >> %du, %du)" | format(index // 16, index // 4 % 4 * 8, index // 4) %}
with_sign(({{ entry }} >> {{ index % 4 * 8 }}u) & 255u, run.words[2] << {{ 31 - index }}u)
{% else %}
bitcast<f32>(scales[args.codebook_start + ((run.words[{{ index // 8 }}] >> {{ index % 8 * 4 }}u) & 15u)])
{% endif %}
{% endmacro %}

{% macro functions() %}
{% from "formats/ggml.wgsl" import ggml_scales %}
{{ ggml_scales() }}

{% if ggml == "IQ3_S" %}
// Four magnitudes, a byte each.
fn grid_entry(run: Run, index: u32, quad: u32) -> u32 {
    return scales[args.codebook_start + ((index & 255u) | (((run_field(run) >> quad) & 16u) << 4u))];
}

fn with_sign(magnitude: u32, top_bit: u32) -> f32 {
    return bitcast<f32>(bitcast<u32>(f32(magnitude)) | (top_bit & 0x80000000u));
}
{% endif %}

fn scale_and_offset(run: Run) -> vec2<f32> {
    {% if ggml == "IQ3_S" %}
    return vec2(group_factors(run).x * (2.0 * field_part(run, 0u, 15u) + 1.0), 0.0);
    {% elif ggml == "IQ4_XS" %}
    return vec2(group_factors(run).x * (field_part(run, 0u, 63u) - 32.0), 0.0);
    {% else %}
    return vec2(group_factors(run).x, 0.0);
    {% endif %}
}
{% endmacro %}
