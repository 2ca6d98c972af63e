// Turns the input of a matmul into f16, through a fused RMS norm if there is one.
//
// Each slot of each row is scaled to a fixed peak, so that no activation overflows, and the factor
// that undoes this goes to `factors`. Packed rows are octets, padded with zeros.
// Grid: slots, rows.
{% include "include/reduce.wgsl" %}
{% include "include/linear_input.wgsl" %}

const PEAK = 16384.0;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    var squares = 0.0;
    var peaks = vec4(1e-20);
    for (var octet = thread; octet < args.octets; octet += THREADS) {
        let low = input_quad(group.y, group.x, 2u * octet);
        let high = input_quad(group.y, group.x, 2u * octet + 1u);
        squares += dot(low, low) + dot(high, high);
        peaks = max(peaks, max(abs(low * norm_weights(2u * octet)), abs(high * norm_weights(2u * octet + 1u))));
    }
    let peak = workgroup_max(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w)), thread);
    let item = group.y * args.packed_slots + group.x;
    for (var octet = thread; octet < args.octets; octet += THREADS) {
        let low = input_quad(group.y, group.x, 2u * octet) * norm_weights(2u * octet);
        let high = input_quad(group.y, group.x, 2u * octet + 1u) * norm_weights(2u * octet + 1u);
        packed_input[item * args.octets + octet] = zip_octet(low * (PEAK / peak), high * (PEAK / peak));
    }
    let factor = peak / PEAK{% if normed %} * norm_factor(workgroup_sum(squares, thread)){% endif %};
    if thread == 0u {
        factors[item] = factor;
    }
}
