// Looks up a row of a table, one run for each thread. Entries of another binding are left to it.
// Grid: runs, rows, heads of n-grams.
{% include "include/step.wgsl" %}
{% include "include/weights.wgsl" %}
{% if hashing %}
{% include "include/ngrams.wgsl" %}
{% endif %}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
{% if by_token %}
    var entry = row_token(id.y);
    if entry >= PICKED {
        // A pick from logits that were not finite names no token.
        entry = min(picked[entry - PICKED], args.last_token);
    }
{% elif hashing %}
    let entry = ngram_entry(id.y, id.z);
{% else %}
    let entry = row_position(id.y, args.axis);
{% endif %}
    if id.x >= args.runs || entry - args.first_output >= args.outputs {
        return;
    }
    let run = load_run(entry - args.first_output, id.x);
    let line = scale_and_offset(run);
    var levels = array({% for quad in range(8) %}levels{{ quad }}(run), {% endfor %});
    for (var index = 0u; index < trips(32u); index++) {
        let column = id.x * 32u + index;
        if column < args.width {
            output[id.y * args.output_stride + id.z * args.width + column] = args.scale * (levels[index / 4u][index % 4u] * line.x + line.y);
        }
    }
}
