{# A hot loop: unrolled here, because naga gives compilers no hint to. The body is also told its
   index, unless loops are rolled. #}
{% macro repeat(name, end, stride=1) %}
{% if rolled_loops %}
for (var {{ name }} = 0u; {{ name }} < trips({{ end }}u); {{ name }} += {{ stride }}u) {
{{ caller(none) }}
}
{% else %}
{% for index in range(0, end, stride) %}
{
    const {{ name }} = {{ index }}u;
{{ caller(index) }}
}
{% endfor %}
{% endif %}
{% endmacro %}

{# The levels of several reductions at once, over the bits of a thread's index from `low` up to, but
   without, `high`. Compilers keep shuffles in order, so one reduction after another would wait for
   each of them. #}
{% macro levels(low, high) %}
{% for bit in [1, 2, 4, 8, 16] if low <= bit and bit < high %}
{{ caller(bit ~ "u") }}
{% endfor %}
{% endmacro %}
