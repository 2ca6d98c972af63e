//! What tuning varies, and the step that shows each choice.

use super::Work;
use crate::registry::tuning::{Attention, Matmul, Matvec};
use crate::registry::{Registry, Tuning};
use kiln_program::Network;
use kiln_program::op::Op;

/// Deep enough that attention is a good part of a step.
const DEPTH: usize = 4096;

/// Gives the tables to try, the likeliest first, from the best one so far.
type Candidates = Box<dyn Fn(&Tuning) -> Vec<Tuning>>;

pub struct Knob {
    pub name: &'static str,
    pub work: Work,
    pub candidates: Candidates,
}

fn knob<T: Clone + 'static>(
    name: &'static str,
    work: Work,
    values: impl IntoIterator<Item = T>,
    set: impl Fn(&mut Tuning, T) + 'static,
) -> Knob {
    let values = Vec::from_iter(values);
    let with = move |best: &Tuning, value| {
        let mut table = best.clone();
        set(&mut table, value);
        table
    };
    let candidates = move |best: &Tuning| values.iter().map(|v| with(best, v.clone())).collect();
    Knob { name, work, candidates: Box::new(candidates) }
}

fn resize(matvecs: &mut [Matvec], [bands, threads, busy_threads]: [usize; 3]) {
    matvecs.iter_mut().for_each(|own| *own = Matvec { bands, threads, busy_threads, ..*own });
}

/// The steps whose gain is reported.
pub fn summary(prefill_rows: usize) -> [(&'static str, Work); 5] {
    let work = |sequences, rows, depth| Work { sequences, rows, depth };
    [
        ("decoding", work(1, 1, 128)),
        ("checking four drafts", work(1, 5, 128)),
        ("16 streams", work(16, 1, 128)),
        ("prefill", work(1, prefill_rows, 0)),
        ("prefill, deep in a prompt", work(1, prefill_rows, DEPTH)),
    ]
}

/// In the order in which they are tried. `is_metal` rules out what Metal cannot compile.
pub fn knobs(
    network: &Network,
    registry: &Registry,
    prefill_rows: usize,
    is_metal: bool,
) -> Vec<Knob> {
    let [decode, drafts, streams, prefill, deep] = summary(prefill_rows).map(|(_, work)| work);
    let has = |kind: fn(&Op) -> bool| network.programs[0].nodes.iter().any(|node| kind(&node.op));
    let deep_decode = Work { depth: DEPTH, ..decode };
    let short_drafts = Work { rows: 4, ..drafts };
    let busy = [13, 14, 15, 16, 17].map(|power| 1 << power).into_iter().chain([67584, 33792]);
    let mut knobs = Vec::new();
    if !is_metal && registry.cooperative_tile.is_some() {
        knobs.push(knob("tiles of vectors", prefill, [true, false], |t, on| t.vector_tiles = on));
    }
    knobs.extend([
        knob(
            "matvec",
            decode,
            [[4, 512, 67584], [4, 256, 32768], [2, 256, 65536], [4, 128, 16384], [2, 64, 8192]],
            |t, sizes| {
                [t.matvec[0].bands, t.matvec[0].threads, t.matvec[0].busy_threads] = sizes;
            },
        ),
        knob("matvec's share of the cores", decode, busy, |t, busy| {
            t.matvec[0].busy_threads = busy;
        }),
        knob("wide kernels", decode, [1024, 512, 256], |t, threads| t.wide_threads = threads),
        knob(
            "attention in decoding",
            deep_decode,
            [[512, 128], [256, 256], [256, 64], [128, 256], [256, 32]],
            |t, sizes| {
                [t.row_attention.threads, t.row_attention.busy_workgroups] = sizes;
            },
        ),
        knob(
            "matvec for drafts",
            short_drafts,
            [[4, 256, 32768], [4, 128, 32768], [2, 128, 32768], [2, 64, 8192]],
            |t, sizes| resize(&mut t.matvec[1..], sizes),
        ),
        knob(
            "matvec in f16",
            short_drafts,
            [Tuning::nvidia().half_matvec, Vec::new()],
            |t, list| {
                t.half_matvec = list;
            },
        ),
    ]);
    if registry.cooperative_tile.is_some() {
        let sizes = [[8, 256, 33792], [4, 256, 32768], [8, 128, 16384], [2, 128, 16384]];
        knobs.extend([
            knob("matvec on tiles", Work { rows: 8, ..drafts }, sizes, |t, sizes| {
                resize(&mut t.tile_matvec, sizes);
            }),
            knob("tiles for long drafts", drafts, [7], |t, tokens| t.tile_tokens = tokens),
            knob("tiles for short drafts", short_drafts, [3], |t, tokens| t.tile_tokens = tokens),
        ]);
    }
    let tile = |own: &mut Matmul, [tokens, rows, depth, token_teams, row_teams]: [usize; 5]| {
        *own = Matmul { tokens, rows, depth, token_teams, row_teams, ..*own };
    };
    let wide = [
        [128, 256, 32, 2, 4],
        [128, 128, 32, 2, 2],
        [64, 128, 32, 2, 2],
        [64, 128, 64, 1, 4],
        [128, 64, 32, 4, 2],
        [64, 64, 64, 2, 2],
        [64, 32, 32, 2, 2],
    ];
    let narrow =
        [[16, 128, 128, 1, 8], [16, 128, 64, 1, 4], [16, 64, 128, 1, 4], [16, 32, 64, 1, 2]];
    knobs.extend([
        knob("matmul", prefill, wide, move |t, sizes| {
            t.matmul.last_mut().into_iter().for_each(|last| tile(last, sizes));
        }),
        knob("matmul for few rows", streams, narrow, move |t, sizes| tile(&mut t.matmul[0], sizes)),
        knob("matmul's share of the cores", streams, [256, 512, 64, 32], |t, busy| {
            t.matmul.iter_mut().for_each(|matmul| matmul.busy_workgroups = busy);
        }),
    ]);
    if has(|op| matches!(op, Op::ExpertLinear(_))) {
        let tiles = [
            [96, 128, 32, 1, 4],
            [64, 128, 64, 1, 4],
            [32, 128, 64, 1, 4],
            [32, 64, 64, 1, 4],
            [32, 64, 32, 2, 2],
            [16, 64, 64, 1, 4],
        ];
        knobs.push(knob("experts", prefill, tiles, move |t, sizes| {
            tile(&mut t.expert_matmul, sizes)
        }));
    }
    if has(|op| matches!(op, Op::GatedDelta(_))) {
        knobs.push(knob("DeltaNet", prefill, [256, 128, 64], |t, threads| {
            t.delta_threads = threads
        }));
    }
    let attended = network.caches.iter().filter(|cache| cache.value_width() > 0);
    let mut widths: Vec<_> = attended.map(|c| c.key_width.next_multiple_of(32)).collect();
    widths.sort_unstable();
    widths.dedup();
    for widest in widths {
        let tables = [Tuning::nvidia(), Tuning::apple()];
        let known = tables.iter().flat_map(|table| table.long_attention.clone());
        let plain = Tuning::apple().long_attention[0];
        let varied = [
            [64, 32, 64, 2, 4, 1],
            [32, 32, 64, 2, 4, 1],
            [32, 64, 64, 1, 4, 2],
            [16, 32, 128, 1, 2, 2],
        ];
        let varied = varied.map(|[queries, block, chunk, buffers, query_teams, column_teams]| {
            Attention { queries, block, chunk, buffers, query_teams, column_teams, ..plain }
        });
        knobs.push(knob("attention in prefill", deep, known.chain(varied), move |t, sizes| {
            t.long_attention.retain(|own| own.widest != widest);
            t.long_attention.push(Attention { widest, ..sizes });
            t.long_attention.sort_by_key(|own| own.widest);
        }));
    }
    knobs
}
