{# Opens every kernel. It declares what the host's `Call` named, so that the two cannot disagree. #}
enable f16;
{% if cooperative %}
enable wgpu_cooperative_matrix;
// naga cannot see that branches on loaded numbers are taken by whole workgroups.
diagnostic(off, derivative_uniformity);
{% endif %}

{% for name, literal in literals %}
const {{ name | upper }} = {{ literal }};
{% endfor %}
const NONE = 0xffffffffu;
// Stands for minus infinity, which Metal's fast math does not keep.
const LOWEST = -1e30f;

struct Arguments {
{% for name, type in arguments %}
    {{ name }}: {{ type }},
{% endfor %}
}
var<immediate> args: Arguments;

{% for name, access, element in bindings %}
@group(0) @binding({{ loop.index0 }}) var<storage, {{ access }}> {{ name }}: array<{{ element }}>;
{% endfor %}

{% for name in operands %}
fn {{ name }}_at(row: u32, column: u32) -> f32 {
    return {{ name }}[row * args.{{ name }}_stride + args.{{ name }}_start + column];
}
{% endfor %}
{% for name in vector_names %}
fn {{ name }}_at(index: u32) -> f32 {
    return vectors[args.{{ name }} + index];
}
{% endfor %}

// The bound of a short loop. With `rolled_loops` it is hidden from the compiler, which then cannot
// unroll the loop: a software adapter takes milliseconds to compile each load or store.
fn trips(count: u32) -> u32 {
    return count{{ " + (args.rows >> 31u)" if rolled_loops else "" }};
}

// NVIDIA's compiler merges an AND and an OR into one instruction only if one of their constants is
// in a register, and keeps it there only if it may differ between threads. A kernel that masks many
// codes calls `hide_constants` first, to make it look so.
var<private> hidden_zero: u32;

fn hide_constants(thread: u32) {
    hidden_zero = thread * (args.rows >> 31u);
}

fn in_a_register(bits: u32) -> u32 {
    return bits + hidden_zero;
}

fn add_dot(sum: f32, a: vec4<f32>, b: vec4<f32>) -> f32 {
    return fma(a.w, b.w, fma(a.z, b.z, fma(a.y, b.y, fma(a.x, b.x, sum))));
}

fn pack_pair(pair: vec2<f32>) -> u32 {
    return bitcast<u32>(vec2<f16>(pair));
}

// An octet is eight f16 numbers. This order, 0 4 1 5 2 6 3 7, is the one in which 4-bit codes
// unpack fastest; a dot product does not mind as long as both sides use it.
fn zip_octet(low: vec4<f32>, high: vec4<f32>) -> vec4<u32> {
    return vec4(
        pack_pair(vec2(low.x, high.x)), pack_pair(vec2(low.y, high.y)),
        pack_pair(vec2(low.z, high.z)), pack_pair(vec2(low.w, high.w)),
    );
}
