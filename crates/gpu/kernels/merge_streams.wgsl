// The weighted sum of a row's streams, one number for each thread.
// Grid: columns, rows.
@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < args.width {
        var sum = 0.0;
        for (var stream = 0u; stream < trips(STREAMS); stream++) {
            let column = stream * args.width + id.x;
            sum += weights_at(id.y, column) * input_at(id.y, column);
        }
        output[id.y * args.output_stride + id.x] = sum;
    }
}
