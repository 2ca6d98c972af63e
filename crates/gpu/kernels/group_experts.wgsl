// Sorts the choices of all rows by expert, and cuts them into batches of at most `TOKENS`.
//
// `batches` holds their count, then (expert, first, end) for each, and from `args.order` on the
// sorted choices, as row * slots + slot. The order within an expert varies, and changes no result.
// Grid: one workgroup.
var<workgroup> counts: array<atomic<u32>, EXPERTS>;
var<workgroup> cursors: array<atomic<u32>, EXPERTS>;
var<workgroup> choices_placed: atomic<u32>;
var<workgroup> batches_placed: atomic<u32>;

fn expert_of(choice: u32) -> u32 {
    return min(u32(routing_at(choice / args.slots, choice % args.slots)), EXPERTS - 1u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        atomicStore(&counts[expert], 0u);
    }
    if thread == 0u {
        atomicStore(&choices_placed, 0u);
        atomicStore(&batches_placed, 0u);
    }
    workgroupBarrier();
    for (var choice = thread; choice < args.rows * args.slots; choice += THREADS) {
        atomicAdd(&counts[expert_of(choice)], 1u);
    }
    workgroupBarrier();
    for (var expert = thread; expert < EXPERTS; expert += THREADS) {
        let count = atomicLoad(&counts[expert]);
        let start = atomicAdd(&choices_placed, count);
        atomicStore(&cursors[expert], start);
        var batch = atomicAdd(&batches_placed, (count + TOKENS - 1u) / TOKENS);
        for (var first = start; first < start + count; first += TOKENS) {
            batches[1u + 3u * batch] = expert;
            batches[2u + 3u * batch] = first;
            batches[3u + 3u * batch] = start + count;
            batch++;
        }
    }
    workgroupBarrier();
    for (var choice = thread; choice < args.rows * args.slots; choice += THREADS) {
        batches[args.order + atomicAdd(&cursors[expert_of(choice)], 1u)] = choice;
    }
    if thread == 0u {
        batches[0] = atomicLoad(&batches_placed);
    }
}
