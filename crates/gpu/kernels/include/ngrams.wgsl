{# The hash of `EmbedNgrams`, with 64 bits as a low and a high word. `hashing` holds words in halves,
   which floats keep exactly: two for each multiplier, and then each head's size and first entry. #}
fn hashing_word(index: u32) -> u32 {
    return u32(hashing_at(2u * index)) | (u32(hashing_at(2u * index + 1u)) << 16u);
}

fn wide_product(a: u32, b: vec2<u32>) -> vec2<u32> {
    let lower = (a >> 16u) * (b.x & 0xffffu) + (((a & 0xffffu) * (b.x & 0xffffu)) >> 16u);
    let upper = (a & 0xffffu) * (b.x >> 16u) + (lower & 0xffffu);
    return vec2(a * b.x, a * b.y + (a >> 16u) * (b.x >> 16u) + (lower >> 16u) + (upper >> 16u));
}

fn ngram_entry(row: u32, head: u32) -> u32 {
    var hash = vec2(0u);
    var separated = false;
    for (var back = 0u; back < head / args.heads_alike + 2u; back++) {
        let token = i32(tokens_at(row, back));
        separated = separated || (back > 0u && token == 0);
        let id = args.separator + bitcast<u32>(select(token, 0, separated));
        hash ^= wide_product(id, vec2(hashing_word(2u * back), hashing_word(2u * back + 1u)));
    }
    // Long division, since a size may have 31 bits.
    let size = hashing_word(2u * (args.longest + head));
    var rest = hash.y % size;
    for (var bit = 0u; bit < trips(32u); bit++) {
        rest = 2u * rest + ((hash.x >> (31u - bit)) & 1u);
        rest -= select(0u, size, rest >= size);
    }
    return hashing_word(2u * (args.longest + head) + 1u) + rest;
}
