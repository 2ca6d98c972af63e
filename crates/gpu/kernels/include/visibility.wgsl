{# What attention and its merge share: the tokens that a row sees, their splits, and the epilogue.
   Scores are in units of log2, and a partial is a row's unnormalised result, its reference score
   and its total weight. #}
const PARTIAL_WIDTH = VALUE_WIDTH + 2u;
const LOG2_E = 1.44269504;

{% if selection %}
// The row, the tokens that it takes from groups, and those that it leaves out.
var<private> selected: vec3<u32>;

// Each row has tokens of its own, so it is walked as a sequence that has only those.
fn walked_sequence(row: u32) -> Sequence {
    var sequence = row_sequence(row);
    let length = sequence.context + row - sequence.first_row + 1u;
    let grouped = length / SELECTED_GROUP * SELECTED_GROUP;
    let taken = min(grouped, args.selected_groups * SELECTED_GROUP);
    selected = vec3(row, taken, grouped - taken);
    sequence.first_row = row;
    sequence.rows = 1u;
    sequence.rows_before = row;
    sequence.context = length - selected.z - 1u;
    return sequence;
}

fn cached_token(walked: u32) -> u32 {
    if walked >= selected.y {
        return walked + selected.z;
    }
    let first = u32(selection_at(selected.x, walked / SELECTED_GROUP)) * SELECTED_GROUP;
    return min(first, selected.y + selected.z - SELECTED_GROUP) + walked % SELECTED_GROUP;
}
{% else %}
fn walked_sequence(index: u32) -> Sequence { return nth_sequence(index); }
fn cached_token(walked: u32) -> u32 { return walked; }
{% endif %}

// The first token and the end, for a row counted from the sequence's first.
fn visible(sequence: Sequence, own_row: u32) -> vec2<u32> {
    let after = sequence.context + own_row + 1u;
{% if reach == "source" %}
    return vec2(0u, args.window);
{% elif reach == "after_first" %}
    return vec2(min(after - 1u, 1u), after);
{% else %}
    let end = {{ {
        "causal": "after",
        "two_way": "row_two_way_end(sequence.first_row + own_row)",
        "whole": "sequence.context + sequence.rows",
        "within": "min(sequence.context + sequence.rows, after + args.window - 1u)",
    }[reach] }};
    return vec2(after - min(after, args.window), end);
{% endif %}
}

// A large grid is run in slices, so that no dispatch takes long.
fn group_of(in_slice: vec3<u32>) -> vec3<u32> {
    return in_slice + vec3(args.first_group, 0u, 0u);
}

// Splits are `args.span` tokens each, from here on.
fn first_split_token(sequence: Sequence) -> u32 {
    return visible(sequence, 0u).x / 16u * 16u;
}

fn partial_at(sequence: Sequence, own_row: u32, head: u32, split: u32) -> u32 {
    return (((sequence.rows_before + own_row) * args.heads + head) * args.splits + split) * PARTIAL_WIDTH;
}

// What turns weighted sums into the softmax's average.
fn normaliser(head: u32, reference: f32, total: f32) -> f32 {
{% if sinks %}
    return 1.0 / (total + exp2(clamp(sinks_at(head) * LOG2_E - reference, -120.0, 120.0)));
{% else %}
    return 1.0 / total;
{% endif %}
}

fn emit(row: u32, head: u32, head_column: u32, result: f32) {
    if head_column < OUTPUT_WIDTH {
        let column = head * OUTPUT_WIDTH + head_column;
        output[row * args.output_stride + column] = result{% if gate %} * sigmoid(gate_at(row, column)){% endif %};
    }
}
