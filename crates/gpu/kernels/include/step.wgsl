{# Reads the records that `tables.rs` writes for each row and each sequence of a step. #}
const ROW_WORDS = 8u;
const PICKED = 0x80000000u;

fn row_position(row: u32, axis: u32) -> u32 { return tables[row * ROW_WORDS + axis]; }
// A token id, or with the bit `PICKED` an index into the latest picks.
fn row_token(row: u32) -> u32 { return tables[row * ROW_WORDS + 3u]; }
fn row_sequence(row: u32) -> Sequence { return sequence_at(tables[row * ROW_WORDS + 4u]); }
fn row_two_way_end(row: u32) -> u32 { return tables[row * ROW_WORDS + 5u]; }
fn row_media(row: u32) -> u32 { return tables[row * ROW_WORDS + 6u]; }

struct Sequence {
    record: u32,
    first_row: u32,
    rows: u32,
    context: u32,
    // The rows of the sequences before it in its class, short or long.
    rows_before: u32,
    source: u32,
    destination: u32,
    replay: u32,
    tentative: u32,
}

fn sequence_at(record: u32) -> Sequence {
    return Sequence(record{% for word in range(8) %}, tables[record + {{ word }}u]{% endfor %});
}

// One of the sequences of this dispatch.
fn nth_sequence(index: u32) -> Sequence {
    return sequence_at(args.table + index * args.sequence_words);
}

// Where its page table in a pool starts.
fn page_table(sequence: Sequence, pool: u32) -> u32 {
    return tables[sequence.record + 8u + pool];
}
