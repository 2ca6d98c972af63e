{# f32, f16 and bf16, which have no scale. #}
{% macro level(index) %}
{% if float == "f32" %}
bitcast<f32>(run.words[{{ index }}])
{% elif float == "f16" %}
f32(bitcast<vec2<f16>>(run.words[{{ index // 2 }}]).{{ "xy"[index % 2] }})
{% else %}
bitcast<f32>(run.words[{{ index // 2 }}] {{ "& 0xffff0000u" if index % 2 else "<< 16u" }})
{% endif %}
{% endmacro %}

{% macro functions() %}
fn load_scale(row: u32, run: u32) -> vec2<u32> {
    return vec2(0u);
}

fn scale_and_offset(run: Run) -> vec2<f32> {
    return vec2(1.0, 0.0);
}
{% endmacro %}
