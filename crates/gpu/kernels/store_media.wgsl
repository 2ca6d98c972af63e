// Copies each row into the media store, one number for each thread.
// Grid: columns, rows.
@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    let media_row = tables[args.table + id.y];
    if id.x < args.width && media_row != NONE {
        media[media_row * args.media_width + args.column + id.x] = input_at(id.y, id.x);
    }
}
