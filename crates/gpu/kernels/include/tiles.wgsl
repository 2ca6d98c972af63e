{# Square tiles that a team multiplies: `Sums += Left * Right`, with f16 operands and f32 sums.

   They are cooperative matrices, or else 8x8 tiles in plain WGSL, of which each thread holds part of
   a column. The plain ones are the fallback, and stand in for Metal's on other hardware.

   Arrays of vectors move more at a time, but Metal loads tiles only from arrays of scalars. #}
{% from "include/loops.wgsl" import repeat %}

{% macro types() %}
{% if cooperative %}
alias Left = coop_mat{{ tile }}x{{ tile }}<f16, A>;
alias Right = coop_mat{{ tile }}x{{ tile }}<f16, B>;
alias Sums = coop_mat{{ tile }}x{{ tile }}<f32, C>;

fn multiply_add(left: Left, right: Right, sums: Sums) -> Sums {
    return coopMultiplyAdd(left, right, sums);
}
{% else %}
const TILE_SHARE = 64u / LANES;
alias Right = mat2x4<f32>;
alias Left = array<Right, TILE_SHARE>;
alias Sums = array<f32, TILE_SHARE>;

fn multiply_add(left: Left, right: Right, sums: Sums) -> Sums {
    return Sums(
    {% for row in range(64 // lanes) %}
        sums[{{ row }}] + dot(left[{{ row }}][0], right[0]) + dot(left[{{ row }}][1], right[1]),
    {% endfor %}
    );
}
{% endif %}
{% endmacro %}

{# A workgroup array of so many f16 numbers. #}
{% macro memory(name, numbers) %}
var<workgroup> {{ name }}: array<{{ "vec4<f16>" if vector_tiles else "f16" }}, {{ numbers // 4 if vector_tiles else numbers }}>;
{% endmacro %}

{% macro operands(name, rows, columns) %}
{{ memory(name, rows * (columns + 8)) }}
{{ view(name, name, columns) }}
{% endmacro %}

{# Treats such an array as rows of operands. The padding spreads them over the memory banks. #}
{% macro view(name, array, columns) %}
{% set stride = columns // 4 + 2 if vector_tiles else columns + 8 %}
{% set at = array ~ "[row * " ~ stride ~ "u + column" ~ (" / 4u]" if vector_tiles else "]") %}
fn {{ name }}_set_quad(row: u32, column: u32, quad: vec4<f16>) {
    {% if vector_tiles %}
    {{ at }} = quad;
    {% else %}
    {% call(_) repeat("index", 4) %}
    {{ array }}[row * {{ stride }}u + column + index] = quad[index];
    {% endcall %}
    {% endif %}
}

fn {{ name }}_set_octet(row: u32, column: u32, octet: vec4<u32>) {
    {% if vector_tiles %}
    let first = (row * {{ stride // 2 }}u + column / 8u) * 2u;
    {{ array }}[first] = bitcast<vec4<f16>>(octet.xy);
    {{ array }}[first + 1u] = bitcast<vec4<f16>>(octet.zw);
    {% else %}
    {% call(_) repeat("index", 8) %}
    {{ array }}[row * {{ stride }}u + column + index] = bitcast<vec2<f16>>(octet[index / 2u])[index % 2u];
    {% endcall %}
    {% endif %}
}

{% if cooperative %}
fn {{ name }}_left(row: u32, column: u32, lane: u32) -> Left {
    return coopLoadT<Left>(&{{ at }}, {{ stride }}u);
}

fn {{ name }}_right(row: u32, column: u32, lane: u32) -> Right {
    return coopLoadT<Right>(&{{ at }}, {{ stride }}u);
}

fn {{ name }}_right_transposed(row: u32, column: u32, lane: u32) -> Right {
    return coopLoad<Right>(&{{ at }}, {{ stride }}u);
}
{% else %}
fn {{ name }}_number(row: u32, column: u32) -> f32 {
    return f32({{ at }}{{ "[column % 4u]" if vector_tiles else "" }});
}

fn {{ name }}_eight(row: u32, column: u32) -> Right {
    {% if vector_tiles %}
    return Right(vec4<f32>({{ at }}), vec4<f32>({{ array }}[row * {{ stride }}u + column / 4u + 1u]));
    {% else %}
    return Right({% for index in range(8) %}{{ name }}_number(row, column + {{ index }}u), {% endfor %});
    {% endif %}
}

fn {{ name }}_left(row: u32, column: u32, lane: u32) -> Left {
    let first = row + lane / 8u * TILE_SHARE;
    return Left({% for index in range(64 // lanes) %}{{ name }}_eight(first + {{ index }}u, column), {% endfor %});
}

fn {{ name }}_right(row: u32, column: u32, lane: u32) -> Right {
    return Right({% for index in range(8) %}{{ name }}_number(row + {{ index }}u, column + lane % 8u), {% endfor %});
}

fn {{ name }}_right_transposed(row: u32, column: u32, lane: u32) -> Right {
    return {{ name }}_eight(row + lane % 8u, column);
}
{% endif %}
{% endmacro %}

{# Moves tiles of sums to and from an array of f32, or of quads if `width` is 4. #}
{% macro sums_access(name, width) %}
fn {{ name }}_store(start: u32, stride: u32, lane: u32, sums: Sums) {
    {% if cooperative %}
    // naga does not evaluate expressions within the arguments of this call.
    let first = &{{ name }}[start / {{ width }}u];
    let pitch = stride / {{ width }}u;
    coopStoreT(sums, first, pitch);
    {% else %}
    {% for row in range(64 // lanes) %}
    {{ name }}[start + (lane / 8u * TILE_SHARE + {{ row }}u) * stride + lane % 8u] = sums[{{ row }}];
    {% endfor %}
    {% endif %}
}

fn {{ name }}_load(start: u32, stride: u32, lane: u32) -> Sums {
    {% if cooperative %}
    return coopLoadT<Sums>(&{{ name }}[start / {{ width }}u], stride / {{ width }}u);
    {% else %}
    let first = start + lane / 8u * TILE_SHARE * stride + lane % 8u;
    return Sums({% for row in range(64 // lanes) %}{{ name }}[first + {{ row }}u * stride], {% endfor %});
    {% endif %}
}
{% endmacro %}

{# A workgroup array of `length` f32 sums, which threads read and write four at a time. #}
{% macro sums(name, length) %}
{% set width = 4 if vector_tiles and cooperative else 1 %}
var<workgroup> {{ name }}: array<{{ "vec4<f32>" if width == 4 else "f32" }}, {{ length // width }}>;
{{ sums_access(name, width) }}

fn {{ name }}_quad(start: u32) -> vec4<f32> {
    {% if width == 4 %}
    return {{ name }}[start / 4u];
    {% else %}
    return vec4({% for index in range(4) %}{{ name }}[start + {{ index }}u], {% endfor %});
    {% endif %}
}

fn {{ name }}_set_quad(start: u32, quad: vec4<f32>) {
    {% if width == 4 %}
    {{ name }}[start / 4u] = quad;
    {% else %}
    {% for index in range(4) %}
    {{ name }}[start + {{ index }}u] = quad[{{ index }}];
    {% endfor %}
    {% endif %}
}
{% endmacro %}
