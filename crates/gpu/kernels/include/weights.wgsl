{# A matrix as `weights/layout.rs` stores it, and the decoder of its format.

   A run is 32 weights of a row. Rows lie in bands of 8, interleaved piece by piece, so that
   neighbouring threads that take neighbouring rows read neighbouring bytes.

   A decoder defines `load_scale`, and the macro `level`: weight = scale * level + offset. #}
struct Run {
    words: array<u32, {{ bits }}>,
    // As stored: decoding it here would make a prefetch wait for memory.
    scale: {{ "vec4" if ggml else "vec2" }}<u32>,
}

fn scale_word(row: u32, word: u32) -> u32 {
    return scales[args.scales_start + (row / 8u * args.scale_words + word) * 8u + row % 8u];
}

{% from "formats/" ~ decoder ~ ".wgsl" import functions, level %}
{{ functions() }}

fn load_run(row: u32, run: u32) -> Run {
    {% set pieces = bits // piece_words %}
    let first = (row / 8u * args.runs + run) * {{ pieces * 8 }}u + row % 8u;
    {% for piece in range(pieces) %}
    let piece{{ piece }} = codes[first + {{ piece * 8 }}u];
    {% endfor %}
    let words = array(
    {% for word in range(bits) %}
        piece{{ word // piece_words }}{{ "." ~ "xyzw"[word % piece_words] if piece_words > 1 else "" }},
    {% endfor %}
    );
    return Run(words, load_scale(row, run));
}

{% for quad in range(8) %}
fn levels{{ quad }}(run: Run) -> vec4<f32> {
    return vec4(
    {% for index in range(4 * quad, 4 * quad + 4) %}
        {{ level(index) | trim }},
    {% endfor %}
    );
}
{% endfor %}

{% for octet in range(4) %}
// Weights in f16, in the order of `zip_octet`.
fn weight_octet{{ octet }}(run: Run) -> vec4<u32> {
    {% if decoder == "affine" and bits == 4 and float != "f32" %}
    return nibble_octet(run.words[{{ octet }}], stored_scale(run));
    {% else %}
    let line = scale_and_offset(run);
    return zip_octet(levels{{ 2 * octet }}(run) * line.x + line.y, levels{{ 2 * octet + 1 }}(run) * line.x + line.y);
    {% endif %}
}
{% endfor %}
