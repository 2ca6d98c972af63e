// Copies the numbers of each head that pass by a per-head linear, one for each thread.
// Grid: carried columns of all heads, rows.
@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < args.width {
        let head = id.x / args.carried;
        let number = input_at(id.y, (head + 1u) * args.columns + id.x);
        output[id.y * args.output_stride + (head + 1u) * args.outputs + id.x] = number;
    }
}
