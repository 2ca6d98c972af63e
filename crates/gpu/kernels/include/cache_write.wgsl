{# `store_head`: a team writes one token's key and value for one head. `turbo.rs` defines the codes. #}
{% import "include/heads.wgsl" as heads %}
{{ heads.loader("key", key_norm_width, key_weight, key_rope) }}
{% if value %}
{{ heads.loader("value", value_norm_width, value_weight, false) }}
{% endif %}

{% macro encoder(part, bits, levels, first_piece) %}
// Writes the codes of a group, and returns its scale.
fn encode_{{ part }}(head: ptr<function, Head>, start: u32, group: u32, lane: u32) -> f32 {
    const OWN = 32u / LANES;
    var numbers: array<f32, OWN>;
    var size = 0.0;
    for (var index = 0u; index < trips(OWN); index++) {
        // Indexing by `group` would move the head out of the registers.
        for (var other = 0u; other < trips(GROUPS); other++) {
            numbers[index] = select(numbers[index], head[other * OWN + index], other == group);
        }
        size = {{ "max(size, abs(numbers[index]))" if bits == 8 else "size + numbers[index] * numbers[index]" }};
    }
    {% if bits == 8 %}
    let scale = f32(f16(min(team_max(size) / 127.0, LARGEST_SCALE)));
    let per_step = select(1.0 / max(scale, 1e-20), 0.0, scale == 0.0);
    for (var index = 0u; index < trips(OWN); index++) {
        let code = u32(clamp(round(numbers[index] * per_step), -127.0, 127.0) + 128.0);
        let word = strided_or(code << (lane % 2u * 16u + lane / 2u % 2u * 8u), 1u, 4u);
        if lane % 4u == 0u {
            cache[piece_at(start, group, {{ first_piece }}u + (index * LANES + lane) / 4u)] = word;
        }
    }
    {% else %}
    let energy = team_sum(size);
    let rms = max(sqrt(energy / 32.0), 1e-20);
    var codes: array<u32, OWN>;
    var scale = 0.0;
    var best_fit = 0.0;
    for (var trial = 0u; trial < trips({{ sigma_trials | length }}u); trial++) {
        let to_levels = LEVELS_PER_SIGMA / (SIGMA_TRIALS[trial] * rms);
        var tried = array<u32, OWN>();
        var sums = vec2(0.0);
        for (var index = 0u; index < trips(OWN); index++) {
            let x = numbers[index] * to_levels;
            var level = {{ levels[0] }}f;
        {% for code in range(1, levels | length) %}
            if x > {{ (levels[code - 1] + levels[code]) / 2 }} { level = {{ levels[code] }}f; tried[index] = {{ code }}u; }
        {% endfor %}
            sums += level * vec2(numbers[index], level);
        }
        let along = team_sum(sums.x);
        let fit = along * inverseSqrt(team_sum(sums.y));
        if fit > best_fit {
            best_fit = fit;
            scale = min(energy / along, LARGEST_SCALE);
            codes = tried;
        }
    }
    for (var word = 0u; word < trips({{ bits }}u); word++) {
        var own_bits = 0u;
        for (var index = 0u; index < trips(OWN); index++) {
            let bit = (index * LANES + lane) * {{ bits }}u;
            own_bits |= select(0u, codes[index] << (bit % 32u), bit / 32u == word);
            own_bits |= select(0u, (codes[index] >> 1u) >> (31u - bit % 32u), bit / 32u + 1u == word);
        }
        let all_bits = team_or(own_bits);
        if lane == 0u {
            cache[piece_at(start, group, {{ first_piece }}u + word)] = all_bits;
        }
    }
    {% endif %}
    return scale;
}
{% endmacro %}

{% if turbo %}
// Keeps every level times its scale within f16.
const LARGEST_SCALE = 512.0;
const SIGMA_TRIALS = array<f32, {{ sigma_trials | length }}>({{ sigma_trials | join(", ") }});
{{ encoder("key", key_bits, key_levels, 0) }}
{% if value %}
{{ encoder("value", value_bits, value_levels, key_bits) }}
{% endif %}
{% endif %}

// Of a compressed head it writes only those groups.
fn store_head(sequence: Sequence, row: u32, head: u32, groups: vec2<u32>, lane: u32) {
    let start = cache_start(page_table(sequence, args.pool), head, sequence.context + row - sequence.first_row);
{% set halves = ["key", "value"] if value else ["key"] %}
{% for part in halves %}
    var {{ part }}_head = load_{{ part }}(row, head, lane);
{% endfor %}
{% if turbo %}
    for (var group = groups.x; group < groups.y; group++) {
        let key_scale = encode_key(&key_head, start, group, lane);
        let value_scale = {{ "encode_value(&value_head, start, group, lane)" if value else "key_scale" }};
        if lane == 0u {
            cache[piece_at(start, group, PIECES - 1u)] = pack_pair(vec2(key_scale, value_scale));
        }
    }
{% else %}
    for (var index = 0u; index < trips(SHARE); index++) {
        let column = index * LANES + lane;
    {% for part in halves %}
        let {{ part }}_octet = gather_octet(clamp({{ part }}_head[index], -F16_MAX, F16_MAX));
        if lane % 8u == 0u {
            cache[piece_at(start, column / 32u, {{ 4 * loop.index0 }}u + column / 8u % 4u)] = {{ part }}_octet;
        }
    {% endfor %}
    }
{% endif %}
}

// Shares the step's own tokens within `range` between a workgroup's teams, from the last one down.
// Workgroups that need the same token write the same bytes.
fn store_own_tokens(sequence: Sequence, head: u32, range: vec2<u32>, thread: u32) {
    // Encoding takes long, so teams share out the groups too.
    const JOBS = {{ "GROUPS" if turbo else "1u" }};
    let first = max(range.x, sequence.context) * JOBS + THREADS / LANES - 1u - thread / LANES;
    for (var job = first; job < range.y * JOBS; job += THREADS / LANES) {
        let row = sequence.first_row + job / JOBS - sequence.context;
        store_head(sequence, row, head, job % JOBS + vec2(0u, 1u), thread % LANES);
    }
}
