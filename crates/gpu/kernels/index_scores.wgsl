// An indexer's scores. The teams stage a row's queries, and then each thread takes one group's key.
// Grid: groups, rows.
{% from "include/loops.wgsl" import repeat %}
{% import "include/heads.wgsl" as heads %}
{% include "include/reduce.wgsl" %}
{% include "include/step.wgsl" %}
{% include "include/index.wgsl" %}
{{ heads.common() }}
{{ heads.loader("query", query_norm_width, query_weight, query_rope) }}

var<workgroup> queries: array<vec4<f32>, QUERY_HEADS * WIDTH / 4u>;

fn stage_query(row: u32, head: u32, lane: u32) {
    var numbers = load_query(row, head, lane);
    for (var index = 0u; index < trips(SHARE); index++) {
        let x = numbers[index];
        let quad = vec4(x, subgroupShuffleXor(x, 1u), subgroupShuffleXor(x, 2u), subgroupShuffleXor(x, 3u));
        if lane % 4u == 0u {
            queries[(head * WIDTH + index * LANES + lane) / 4u] = quad;
        }
    }
}

fn score(start: u32) -> f32 {
    var products: array<f32, QUERY_HEADS>;
    for (var first = 0u; first < trips(WIDTH / 8u); first += 4u) {
        // Four loads are under way before the first is used.
        var octets = array({% for octet in range(4) %}cache[start + (first + {{ octet }}u) * PAGE_GROUPS], {% endfor %});
{% call(_) repeat("octet", 4) %}
        let low = vec4<f32>(bitcast<vec4<f16>>(octets[octet].xy));
        let high = vec4<f32>(bitcast<vec4<f16>>(octets[octet].zw));
    {% call(_) repeat("head", query_heads) %}
        let at = head * WIDTH / 4u + 2u * (first + octet);
        products[head] = add_dot(add_dot(products[head], queries[at], low), queries[at + 1u], high);
    {% endcall %}
{% endcall %}
    }
    var total = 0.0;
{% call(_) repeat("head", query_heads) %}
    total += max(products[head], 0.0);
{% endcall %}
    return total;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = id.y;
    let sequence = row_sequence(row);
    let candidates = (sequence.context + row - sequence.first_row + 1u) / GROUP;
    let first = (id.x + args.first_group) * THREADS;
    var result = 0.0;
    if first < candidates {
        let start = key_start(sequence, min(first + thread, candidates - 1u));
        for (var head = thread / LANES; head < QUERY_HEADS; head += THREADS / LANES) {
            stage_query(row, head, thread % LANES);
        }
        workgroupBarrier();
        result = select(0.0, score(start), first + thread < candidates);
    }
    if first + thread < args.output_stride {
        output[row * args.output_stride + first + thread] = result;
    }
}
