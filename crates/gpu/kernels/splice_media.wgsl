// Copies rows, and puts those of the media store in or on them, one number for each thread.
// Grid: columns, rows.
{% include "include/step.wgsl" %}

@compute @workgroup_size(THREADS)
fn main(@builtin(global_invocation_id) id: vec3<u32>) {
    if id.x < args.width {
        var result = input_at(id.y, id.x);
        if row_media(id.y) != NONE {
            result {{ "+=" if added else "=" }} media[row_media(id.y) * args.media_width + args.column + id.x];
        }
        output[id.y * args.output_stride + id.x] = result;
    }
}
