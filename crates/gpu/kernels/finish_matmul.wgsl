// Adds up the splits of a matmul and applies its epilogue, one output for each thread.
//
// `partials` is [splits, tokens, stored rows], the last two padded to whole workgroups of the matmul.
// Grid: outputs, rows.
{% include "include/linear_output.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x >= args.outputs {
        return;
    }
    let tokens = (args.rows + args.tile_tokens - 1u) / args.tile_tokens * args.tile_tokens;
    var sums = vec2(0.0);
    for (var first = 0u; first < args.splits; first += 4u) {
{% for index in range(4) %}
        {
            let split = first + {{ index }}u;
            let at = (min(split, args.splits - 1u) * tokens + id.y) * args.partial_stride + id.x * STACK;
            sums += select(vec2(0.0), vec2(partials[at], partials[at + STACK - 1u]), split < args.splits);
        }
{% endfor %}
    }
    emit(id.y, 0u, 0u, id.x, sums * factors[id.y]);
}
