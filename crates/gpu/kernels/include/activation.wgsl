{# `activate` and `activate_gate`, as `Activation` defines them. Every exponent is clamped. #}
fn sigmoid(x: f32) -> f32 {
    return 1.0 / (1.0 + exp(-clamp(x, -80.0, 80.0)));
}

fn softplus(x: f32) -> f32 {
    let small = exp(-min(abs(x), 80.0));
    return max(x, 0.0) + select(log(1.0 + small), small * (1.0 - small * (0.5 - small / 3.0)), small < 0.02);
}

fn soft_cap(x: f32, cap: f32) -> f32 {
    return cap * (2.0 * sigmoid(2.0 * x / cap) - 1.0);
}

fn activate(x: f32) -> f32 {
{% if activation == "silu" %}
    return x * sigmoid(x);
{% elif activation == "gelu" %}
    // Abramowitz and Stegun, formula 7.1.26: the error function to within 1.5e-7.
    let z = min(abs(x) * 0.70710678, 9.0);
    let t = 1.0 / (1.0 + 0.3275911 * z);
    let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    let tail = 0.5 * t * series * exp(-z * z);
    return x * select(tail, 1.0 - tail, x > 0.0);
{% elif activation == "gelu_tanh" %}
    let near = clamp(x, -20.0, 20.0);
    return x * sigmoid(1.5957692 * (near + 0.044715 * near * near * near));
{% elif activation == "sigmoid" %}
    return sigmoid(x);
{% elif activation == "softplus" %}
    return softplus(x);
{% elif activation == "relu_squared" %}
    return max(x, 0.0) * max(x, 0.0);
{% elif activation == "signed_root" %}
    return select(select(0.0, -1.0, x < 0.0), 1.0, x > 0.0) * sqrt(max(abs(x), 1e-6));
{% elif activation == "soft_cap" %}
    return soft_cap(x, CAP);
{% elif activation == "clamp" %}
    return min(max(x, FLOOR), CEILING);
{% elif activation == "clamped_swish" %}
    return min(x, LIMIT) * sigmoid(ALPHA * min(x, LIMIT));
{% else %}
    return x;
{% endif %}
}

fn activate_gate(gate_input: f32, up: f32) -> f32 {
{% if activation == "clamped_swish" %}
    return activate(gate_input) * (min(max(up, -LIMIT), LIMIT) + 1.0);
{% else %}
    return activate(gate_input) * up;
{% endif %}
}
