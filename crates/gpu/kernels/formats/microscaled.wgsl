{# mxfp4 and mxfp8, with an E8M0 scale for each run, and nvfp4, with an E4M3 or f16 for each half.
   A small float's bits, moved into an f16, are that number times a power of two. #}
{% macro level(index) %}
{% set word, low = index * bits // 32, index * bits % 32 %}
{% set scaled = " * vec2(half_run_scale(run, %du))" | format(index // 16) if group == 16 and not float else "" %}
f32(({{ "e2m1" if bits == 4 else "e4m3" }}_pair(run.words[{{ word }}], {{ low % 16 }}u){{ scaled }}).{{ "xy"[low // 16] }}){{ " * f32(bitcast<vec2<f16>>(run.scale.x).%s)" | format("xy"[index // 16]) if float else "" }}
{% endmacro %}

{% macro functions() %}
// The codes at bit `low` of each half of a word, times 2^-14.
fn e2m1_pair(word: u32, low: u32) -> vec2<f16> {
    let magnitudes = select(word >> 3u, word << (9u - min(low, 9u)), low < 9u) & 0x0e000e00u;
    return bitcast<vec2<f16>>(((word << (12u - low)) & in_a_register(0x80008000u)) | magnitudes);
}

// Likewise, times 2^-8.
fn e4m3_pair(word: u32, low: u32) -> vec2<f16> {
    let high = word << (8u - low);
    return bitcast<vec2<f16>>((high & in_a_register(0x80008000u)) | ((high >> 1u) & 0x3f803f80u));
}

// Times 2^7, so that its product with any code is exact in f16.
fn half_run_scale(run: Run, half: u32) -> f16 {
    return e4m3_pair(run.scale.x >> run.scale.y, 8u * half).x * 32768h;
}

// The word that holds the run's scales, and their first bit.
fn load_scale(row: u32, run: u32) -> vec2<u32> {
    let byte = run * {{ 4 if float else 32 // group }}u;
    return vec2(scale_word(row, byte / 4u), byte % 4u * 8u);
}

fn scale_and_offset(run: Run) -> vec2<f32> {
    {% if group == 16 %}
    return vec2({{ 16384 if float else 128 }}.0, 0.0);
    {% else %}
    return vec2(bitcast<f32>(((run.scale.x >> run.scale.y) & 255u) << 23u) * {{ 16384 if bits == 4 else 256 }}.0, 0.0);
    {% endif %}
}
{% endmacro %}
