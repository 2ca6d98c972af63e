{# How a cache lies in memory: [pages, heads, groups of 32 numbers, pieces, tokens of the page].

   Threads that take neighbouring tokens so read neighbouring bytes. In f16 a piece is an octet, and
   the value's four follow the key's. Compressed, a piece is a word: the key's codes, the value's
   codes, and one word with both scales. Codes are one bit stream, but 8-bit ones are biased by 128
   and lie in the order 0 2 1 3, which unpacks two at a time. #}
const PAGE_TOKENS = 16u;
const GROUPS = WIDTH / 32u;
const F16_MAX = 65504.0;

fn page_of(page_table: u32, token: u32) -> u32 {
    return tables[page_table + token / PAGE_TOKENS];
}

// The first piece of a token's first group.
fn start_in_page(page: u32, head: u32, token: u32) -> u32 {
    return (page * args.cache_heads + head) * (GROUPS * PIECES * PAGE_TOKENS) + token % PAGE_TOKENS;
}

fn cache_start(page_table: u32, head: u32, token: u32) -> u32 {
    return start_in_page(page_of(page_table, token), head, token);
}

fn piece_at(start: u32, group: u32, piece: u32) -> u32 {
    return start + (group * PIECES + piece) * PAGE_TOKENS;
}

{% for part, levels in [("key", key_levels), ("value", value_levels)] if levels %}
const {{ part | upper }}_LEVELS = array<f32, {{ levels | length }}>({{ levels | join(", ") }});
{% endfor %}
