{# An indexer's cache: [pages, octets of a key, groups of the page], in f16. #}
const PAGE_GROUPS = 16u / GROUP;

// Where the first octet of a group's key is. The next are `PAGE_GROUPS` apart.
fn key_start(sequence: Sequence, group: u32) -> u32 {
    return tables[page_table(sequence, args.pool) + group / PAGE_GROUPS] * PAGE_OCTETS + group % PAGE_GROUPS;
}
