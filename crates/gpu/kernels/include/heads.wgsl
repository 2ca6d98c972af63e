{# A head in the registers of a team: number `index * LANES + lane` is the thread's `head[index]`.
   `WIDTH` is the key's width, padded with zeros to whole groups of 32. #}
{% macro common() %}
const SHARE = WIDTH / LANES;
alias Head = array<f32, SHARE>;

// Sines and cosines are only exact near zero, so whole turns are taken off in three exact steps.
fn within_a_turn(angle: f32) -> f32 {
    let turns = round(angle * 0.15915494);
    return fma(turns, -1.02531317e-11, fma(turns, -1.93530717e-3, fma(turns, -6.28125, angle)));
}

// Lanes whose number starts an octet get that octet.
fn gather_octet(number: f32) -> vec4<u32> {
    let pair = pack_pair(vec2(number, subgroupShuffleXor(number, 1u)));
    return vec4(pair, subgroupShuffleXor(pair, 2u), subgroupShuffleXor(pair, 4u), subgroupShuffleXor(pair, 6u));
}

{% if turbo %}
fn flip_signs(head: ptr<function, Head>, lane: u32) {
    const SIGNS = vec4(SIGNS0, SIGNS1, SIGNS2, SIGNS3);
    for (var index = 0u; index < trips(SHARE); index++) {
        let flipped = ((SIGNS[index * LANES / 32u % 4u] >> ((index * LANES + lane) % 32u)) & 1u) == 1u;
        head[index] = select(head[index], -head[index], flipped);
    }
}

fn hadamard(head: ptr<function, Head>, lane: u32) {
    for (var index = 0u; index < trips(SHARE); index++) {
        var x = head[index] * inverseSqrt(f32(ROTATION_BLOCK));
    {% for bit in [1, 2, 4, 8, 16] if bit < lanes %}
        x = subgroupShuffleXor(x, {{ bit }}u) + select(x, -x, (lane & {{ bit }}u) != 0u);
    {% endfor %}
        head[index] = x;
    }
    {% for distance in [1, 2, 4, 8, 16, 32, 64, 128] if distance * lanes < rotation_block %}
    for (var pair = 0u; pair < trips(SHARE / 2u); pair++) {
        let low = pair / {{ distance }}u * {{ 2 * distance }}u + pair % {{ distance }}u;
        let both = vec2(head[low], head[low + {{ distance }}u]);
        head[low] = both.x + both.y;
        head[low + {{ distance }}u] = both.x - both.y;
    }
    {% endfor %}
}
{% endif %}
{% endmacro %}

{# `load_NAME`: a head of that operand, normed, turned by RoPE and rotated for a compressed cache.
   A RoPE table gives each number its partner, a signed frequency, an axis and a scale. The head is
   turned as if it stood so many places `behind` its row. #}
{% macro loader(name, normed, weighted, turned, behind=0) %}
{% set norm_width = (name | upper) ~ "_NORM_WIDTH" %}
fn weighted_{{ name }}(x: f32, column: u32) -> f32 {
    {% if normed and weighted %}
    return select(x, x * {{ name }}_weight_at(min(column, {{ norm_width }} - 1u)), column < {{ norm_width }});
    {% else %}
    return x;
    {% endif %}
}

fn normed_{{ name }}(x: f32, column: u32, factor: f32) -> f32 {
    return {{ "select(x, x * factor, column < %s)" | format(norm_width) if normed else "x" }};
}

fn load_{{ name }}(row: u32, head_index: u32, lane: u32) -> Head {
    let start = head_index * KEY_WIDTH;
    var head: Head;
    var squares = 0.0;
    {% if turned %}
    let position = vec3<f32>(vec3(row_position(row, 0u), row_position(row, 1u), row_position(row, 2u))){{ " - %d.0" | format(behind) if behind else "" }};
    var turns: array<vec4<f32>, SHARE>;
    var partners: Head;
    {% endif %}
    // Every load comes before the norm's sum, which compilers do not move them across.
    for (var index = 0u; index < trips(SHARE); index++) {
        let column = index * LANES + lane;
        let x = select(0.0, {{ name }}_at(row, start + min(column, KEY_WIDTH - 1u)), column < KEY_WIDTH);
        head[index] = weighted_{{ name }}(x, column);
    {% if normed %}
        squares += select(0.0, x * x, column < {{ norm_width }});
    {% endif %}
    {% if turned %}
        turns[index] = vector_quads[args.{{ name }}_rope / 4u + column];
        let partner = u32(turns[index].x);
        partners[index] = weighted_{{ name }}({{ name }}_at(row, start + partner), partner);
    {% endif %}
    }
    {% if normed %}
    let factor = inverseSqrt(team_sum(squares) / f32({{ norm_width }}) + {{ name | upper }}_EPS);
    {% else %}
    let factor = 1.0;
    {% endif %}
    for (var index = 0u; index < trips(SHARE); index++) {
        head[index] = normed_{{ name }}(head[index], index * LANES + lane, factor);
    {% if turned %}
        let turn = turns[index];
        let partner = normed_{{ name }}(partners[index], u32(turn.x), factor);
        let along = select(select(position.x, position.y, turn.z == 1.0), position.z, turn.z == 2.0);
        let angle = within_a_turn(along * turn.y);
        head[index] = turn.w * (head[index] * cos(angle) + partner * sin(angle));
    {% endif %}
    }
    {% if turbo %}
    flip_signs(&head, lane);
    hadamard(&head, lane);
    {% endif %}
    return head;
}
{% endmacro %}
