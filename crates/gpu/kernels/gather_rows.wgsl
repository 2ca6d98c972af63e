// Makes each row from the rows that a table names, one number for each thread.
// Grid: columns, rows.
fn tapped(row: u32, tap: u32, column: u32) -> f32 {
    let source = tables[args.table + row * args.taps + tap];
    if source == NONE {
        return 0.0;
    }
    return input_at(source, column);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < args.width {
{% if summed %}
        var result = 0.0;
        for (var tap = 0u; tap < args.taps; tap++) {
            result += tapped(id.y, tap, id.x);
        }
{% else %}
        let columns = args.width / args.taps;
        let result = tapped(id.y, id.x / columns, id.x % columns);
{% endif %}
        output[id.y * args.output_stride + id.x] = result;
    }
}
