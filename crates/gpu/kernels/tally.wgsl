// Counts a command buffer that ran to its end, in steps of `STRIDE`.
// Grid: one workgroup.
@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    if thread == 0u {
        tally[0] += STRIDE;
    }
}
