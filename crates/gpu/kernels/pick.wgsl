// Chooses a token from a row of logits, as `pick.rs` of the program crate defines it.
//
// One workgroup takes a row. Greedy choice is one pass. For top-k, the k-th best of the threads' own
// maxima bounds the cut from below, which leaves few enough runners to list in workgroup memory.
// Edits are made in place and undone at the end. `requests` is laid out by `picks.rs`.
// Grid: rows.
{% include "include/reduce.wgsl" %}

const HOPELESS_NATS = 26.0;
const LIST = 2u * THREADS;

var<workgroup> listed_tokens: array<u32, LIST>;
var<workgroup> listed_logits: array<f32, LIST>;
var<workgroup> listed_count: atomic<u32>;

var<private> row_start: u32;
var<private> mask: u32;
// How many runners the list holds, or `NONE` while they are the whole row.
var<private> listed: u32 = NONE;
// The highest of the logits that this thread has read, as bits without the sign. Fast math may drop a
// test for infinity or NaN that is made on floats.
var<private> largest_bits: u32;

fn raw_logit(token: u32) -> f32 {
    let logit = logits[row_start + token];
    largest_bits = max(largest_bits, bitcast<u32>(logit) << 1u);
    return logit;
}

struct Runner {
    token: u32,
    logit: f32,
}

fn is_allowed(token: u32) -> bool {
    let within = min(token, args.vocabulary - 1u);
    return ((requests[mask + within / 32u] >> (within % 32u)) & 1u) == 1u;
}

fn unmasked_runner(token: u32) -> Runner {
    return Runner(token, select(LOWEST, raw_logit(min(token, args.vocabulary - 1u)), token < args.vocabulary));
}

{# Runs the body for each of this thread's runners, with several loads in flight. #}
{% macro each_runner() %}
    for (var first = thread; first < min(listed, args.vocabulary); first += {{ unroll }}u * THREADS) {
        var runners: array<Runner, {{ unroll }}>;
        if listed == NONE {
    {% for turn in range(unroll) %}
            runners[{{ turn }}] = unmasked_runner(first + {{ turn }}u * THREADS);
    {% endfor %}
            // A branch between the loads would make each wait for the one before.
            if mask != NONE {
    {% for turn in range(unroll) %}
                runners[{{ turn }}].logit = select(LOWEST, runners[{{ turn }}].logit, is_allowed(runners[{{ turn }}].token));
    {% endfor %}
            }
        } else {
    {% for turn in range(unroll) %}
            runners[{{ turn }}] = listed_runner(first + {{ turn }}u * THREADS);
    {% endfor %}
        }
    {% for turn in range(unroll) %}
        {
            let runner = runners[{{ turn }}];
{{ caller() }}
        }
    {% endfor %}
    }
{% endmacro %}

fn listed_runner(index: u32) -> Runner {
    return Runner(listed_tokens[index % LIST], select(LOWEST, listed_logits[index % LIST], index < listed));
}

// Maps floats to integers of the same order, and back.
fn ordered(logit: f32) -> u32 {
    let bits = bitcast<u32>(logit);
    return select(bits | 0x80000000u, ~bits, bits > 0x80000000u);
}

fn from_ordered(order: u32) -> f32 {
    return bitcast<f32>(select(~order, order & 0x7fffffffu, order >= 0x80000000u));
}

// The logit of the k-th best runner, or `floor` if that is higher, by bisection.
fn kth_best(k: u32, floor: f32, highest: f32, thread: u32) -> f32 {
    var low = ordered(floor);
    var high = ordered(highest);
    while low < high {
        let middle = high - (high - low) / 2u;
        var count = 0.0;
        var least = NONE;
{% call each_runner() %}
            if ordered(runner.logit) >= middle {
                count += 1.0;
                least = min(least, ordered(runner.logit));
            }
{% endcall %}
        count = workgroup_sum(count, thread);
        if count == f32(k) {
            return from_ordered(workgroup_min(least, thread));
        }
        if count > f32(k) {
            low = middle;
        } else {
            high = middle - 1u;
        }
    }
    return from_ordered(low);
}

fn top_k_cut(k: u32, own_best: f32, floor: f32, highest: f32, thread: u32) -> f32 {
    listed_logits[thread] = own_best;
    listed = THREADS;
    atomicStore(&listed_count, 0u);
    workgroupBarrier();
    let bound = kth_best(k, floor, highest, thread);
    workgroupBarrier();
    listed = NONE;
{% call each_runner() %}
            if runner.logit >= bound {
                let place = atomicAdd(&listed_count, 1u);
                if place < LIST {
                    listed_tokens[place] = runner.token;
                    listed_logits[place] = runner.logit;
                }
            }
{% endcall %}
    workgroupBarrier();
    let count = atomicLoad(&listed_count);
    listed = select(NONE, count, count <= LIST);
    return kth_best(k, bound, highest, thread);
}

fn scramble(seed: u32) -> u32 {
    var bits = (seed ^ (seed >> 16u)) * 0x85ebca6bu;
    bits = (bits ^ (bits >> 13u)) * 0xc2b2ae35u;
    return bits ^ (bits >> 16u);
}

fn race_draw(key: vec2<u32>, token: u32) -> f32 {
    return min((f32(scramble(scramble(token ^ key.x) + key.y)) + 0.5) / 4294967296.0, 0.99999994);
}

// -ln(1 - draw). The hardware's logarithm is too coarse near 1, where races are won.
fn race_time(draw: f32) -> f32 {
    let series = draw * (1.0 + draw * (0.5 + draw * (1.0 / 3.0 + draw * (0.25 + draw * 0.2))));
    return select(-log(1.0 - draw), series, draw < 0.05);
}

fn sample_token(request: u32, best: Runner, own_best: f32, thread: u32) -> u32 {
    let temperature = bitcast<f32>(requests[request + 3u]);
    let top_k = requests[request + 4u];
    let top_p = bitcast<f32>(requests[request + 5u]);
    let min_p = bitcast<f32>(requests[request + 6u]);
    let key = vec2(requests[request + 7u], requests[request + 8u]);
    var floor = max(best.logit - HOPELESS_NATS * temperature, 0.5 * LOWEST);
    if top_k > 0u && top_k < args.vocabulary {
        floor = top_k_cut(top_k, own_best, floor, best.logit, thread);
    }

    // A winner outside the nucleus rules out everything as unlikely, and the rest race again.
    var winner = best.token;
    var winner_weight = -1.0;
    var nucleus = 0.0;
    loop {
        var mass = 0.0;
        var lead = 0.0;
        var leader = NONE;
        var leader_weight = 0.0;
{% call each_runner() %}
            let weight = exp(max(runner.logit - best.logit, -80.0 * temperature) / temperature);
            if runner.logit >= floor && weight > winner_weight {
                mass += weight;
                let draw = race_draw(key, runner.token);
                if weight >= min_p && weight > lead * draw && weight / race_time(draw) > lead {
                    lead = weight / race_time(draw);
                    leader = runner.token;
                    leader_weight = weight;
                }
            }
{% endcall %}
        mass = workgroup_sum(mass, thread);
        if winner_weight < 0.0 {
            nucleus = top_p * mass;
        } else if mass < nucleus {
            break;
        }
        let next = workgroup_min(select(NONE, leader, lead == workgroup_max(lead, thread)), thread);
        if next == NONE {
            break;
        }
        winner = next;
        winner_weight = workgroup_max(select(0.0, leader_weight, leader == next), thread);
        if top_p >= 1.0 {
            break;
        }
    }
    return winner;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let request = group.x * REQUEST_WORDS;
    row_start = group.x * args.vocabulary;
    mask = requests[request];
    let edits = vec2(requests[request + 1u], requests[request + 2u]);
    for (var edit = edits.x + 3u * thread; edit < edits.y; edit += 3u * THREADS) {
        let logit = raw_logit(requests[edit]);
        let penalty = bitcast<f32>(requests[edit + 1u]);
        let edited = select(logit * penalty, logit / penalty, logit > 0.0) + bitcast<f32>(requests[edit + 2u]);
        logits[row_start + requests[edit]] = clamp(edited, LOWEST, -LOWEST);
        requests[edit + 1u] = bitcast<u32>(logit);
    }
    storageBarrier();

    var own = Runner(0u, LOWEST);
{% call each_runner() %}
            if runner.logit > own.logit {
                own = runner;
            }
{% endcall %}
    let highest = workgroup_max(own.logit, thread);
    // Counted from 1, so that a thread with a logit that is not finite can win with 0.
    let own_place = select(NONE, own.token + 1u, own.logit == highest);
    var token = workgroup_min(select(own_place, 0u, largest_bits >> 24u == 255u), thread) - 1u;
    if token != NONE && requests[request + 3u] != 0u {
        token = sample_token(request, Runner(token, highest), own.logit, thread);
    }
    if thread == 0u {
        picked[group.x] = select(min(token, args.vocabulary - 1u), NONE, token == NONE);
    }

    storageBarrier();
    for (var edit = edits.x + 3u * thread; edit < edits.y; edit += 3u * THREADS) {
        logits[row_start + requests[edit]] = bitcast<f32>(requests[edit + 1u]);
    }
}
