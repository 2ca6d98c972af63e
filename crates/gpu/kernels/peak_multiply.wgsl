// Multiplies tiles that stay in registers, to measure the arithmetic limit of the matmul.
// Each team does 8 products in each of `args.rounds` rounds.
{% import "include/tiles.wgsl" as tiles %}
{{ tiles.types() }}
{{ tiles.operands("numbers", 8 * tile, tile) }}
{{ tiles.sums_access("data", 1) }}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    for (var index = thread; index < TILE * TILE; index += THREADS) {
        // Zeros would draw less power than real operands, and run faster.
        let quad = sin(f32(index) * vec4(1.0, 2.0, 3.0, 5.0));
        numbers_set_octet(index / (TILE / 8u), index % (TILE / 8u) * 8u, zip_octet(quad, quad.wzyx));
    }
    workgroupBarrier();
    let lane = thread % LANES;
    let right = numbers_right_transposed(0u, 0u, lane);
{% for index in range(8) %}
    let left{{ index }} = numbers_left({{ index }}u * TILE, 0u, lane);
    var sums{{ index }} = Sums();
{% endfor %}
    for (var turn = 0u; turn < args.rounds; turn++) {
{% for index in range(8) %}
        sums{{ index }} = multiply_add(left{{ index }}, right, sums{{ index }});
{% endfor %}
    }
{% for index in range(8) %}
    data_store({{ index }}u * TILE * TILE, TILE, lane, sums{{ index }});
{% endfor %}
}
