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
