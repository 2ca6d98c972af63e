{# The input of a linear, four columns at a time. A row has one slot, or one for each head or chosen
   expert. Loads are clamped and not skipped, so that several can be in flight. #}
fn clamped_quad(row: u32, slot: u32, quad: u32) -> vec4<f32> {
    let start = row * args.input_stride + args.input_start + slot * args.input_step;
{% if aligned %}
    return input[start / 4u + min(quad, args.columns / 4u - 1u)];
{% else %}
    let at = start + min(4u * quad + vec4(0u, 1u, 2u, 3u), vec4(args.columns - 1u));
    return vec4(input[at.x], input[at.y], input[at.z], input[at.w]);
{% endif %}
}

// Apart from the load, so that a prefetch need not wait for memory.
fn within_columns(numbers: vec4<f32>, quad: u32) -> vec4<f32> {
{% if aligned %}
    return select(vec4(0.0), numbers, quad < args.columns / 4u);
{% else %}
    return select(vec4(0.0), numbers, 4u * quad + vec4(0u, 1u, 2u, 3u) < vec4(args.columns));
{% endif %}
}

fn input_quad(row: u32, slot: u32, quad: u32) -> vec4<f32> {
    return within_columns(clamped_quad(row, slot, quad), quad);
}

// A fused RMS norm is two factors: its weights on the input, and one number on each result.
fn norm_weights(quad: u32) -> vec4<f32> {
{% if norm_weight %}
    return vector_quads[args.norm_weight / 4u + min(quad, (args.columns - 1u) / 4u)];
{% else %}
    return vec4(1.0);
{% endif %}
}

{% if normed %}
fn norm_factor(squares: f32) -> f32 {
    return args.norm_scale * inverseSqrt(squares / f32(args.columns) + args.eps);
}
{% endif %}
