// The indices of a row's best scores, in rising order, one workgroup for each row.
//
// A radix selection finds the least score that is taken, `DIGIT_BITS` at a time, with a thread for
// each digit. Each thread then counts the winners in its own run of the row, and writes them.
// Grid: 1, rows.
{% include "include/step.wgsl" %}

var<workgroup> digit_counts: array<atomic<u32>, THREADS>;
var<workgroup> team_totals: array<u32, THREADS / LANES>;
// The digit in which the last place falls, and how many places are left for that digit.
var<workgroup> last_digit: atomic<u32>;
var<workgroup> places_left: atomic<u32>;

// Whole numbers in the scores' order, best first.
fn rank_of(row: u32, index: u32) -> u32 {
    let bits = bitcast<u32>(scores_at(row, index));
    return select(bits ^ 0x7fffffffu, bits, bits >= 0x80000000u);
}

// The sum over the threads before this one.
fn sum_before(own: u32, thread: u32) -> u32 {
    var before = 0u;
    var total = own;
{% for bit in [1, 2, 4, 8, 16] if bit < lanes %}
    let other{{ bit }} = subgroupShuffleXor(total, {{ bit }}u);
    before += select(0u, other{{ bit }}, (thread & {{ bit }}u) != 0u);
    total += other{{ bit }};
{% endfor %}
    if thread % LANES == 0u {
        team_totals[thread / LANES] = total;
    }
    workgroupBarrier();
    for (var team = 0u; team < thread / LANES; team++) {
        before += team_totals[team];
    }
    workgroupBarrier();
    return before;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) id: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let row = id.y;
    let sequence = row_sequence(row);
    let candidates = min((sequence.context + row - sequence.first_row + 1u) / GROUP, args.width);
    let count = args.output_stride;
    if candidates <= count {
        for (var index = thread; index < count; index += THREADS) {
            output[row * count + index] = f32(index);
        }
        return;
    }

    // The bits of the last rank that is taken, as far as they are `known`.
    var last = 0u;
    var known = 0u;
    var places = count;
    for (var done = 0u; done < trips(32u); done += DIGIT_BITS) {
        let shift = 32u - min(done + DIGIT_BITS, 32u);
        atomicStore(&digit_counts[thread], 0u);
        workgroupBarrier();
        for (var first = thread; first < candidates; first += 4u * THREADS) {
            let ranks = vec4({% for turn in range(4) %}rank_of(row, min(first + {{ turn }}u * THREADS, candidates - 1u)), {% endfor %});
{% for turn in range(4) %}
            if first + {{ turn }}u * THREADS < candidates && (ranks[{{ turn }}] & known) == last {
                atomicAdd(&digit_counts[(ranks[{{ turn }}] >> shift) % THREADS], 1u);
            }
{% endfor %}
        }
        workgroupBarrier();
        let own = atomicLoad(&digit_counts[thread]);
        let better = sum_before(own, thread);
        if better < places && places <= better + own {
            atomicStore(&last_digit, thread);
            atomicStore(&places_left, places - better);
        }
        workgroupBarrier();
        last |= atomicLoad(&last_digit) << shift;
        known |= (THREADS - 1u) << shift;
        places = atomicLoad(&places_left);
    }

    // `places` are left for those that tie with the last.
    let run = (candidates + THREADS - 1u) / THREADS;
    let end = min((thread + 1u) * run, candidates);
    var found = vec2(0u);
    for (var index = thread * run; index < end; index++) {
        let rank = rank_of(row, index);
        found += vec2(u32(rank < last), u32(rank == last));
    }
    var winners = sum_before(found.x, thread);
    var ties = sum_before(found.y, thread);
    for (var index = thread * run; index < end; index++) {
        let rank = rank_of(row, index);
        if rank < last || (rank == last && ties < places) {
            output[row * count + winners + min(ties, places)] = f32(index);
        }
        winners += u32(rank < last);
        ties += u32(rank == last);
    }
}
