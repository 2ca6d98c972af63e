//! Tile sizes and work splits for each kind of device.

use kiln_program::{Error, Result};
use serde::{Deserialize, Serialize};

/// A workgroup has at most so many `threads`, and `bands` of 8 weight rows. The device runs
/// `busy_threads` at once.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Matvec {
    pub tokens: usize,
    pub bands: usize,
    pub threads: usize,
    pub busy_threads: usize,
}

/// A workgroup's tile, and its grid of teams. Columns are split until the dispatch has
/// `busy_workgroups`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Matmul {
    pub tokens: usize,
    pub rows: usize,
    pub depth: usize,
    pub token_teams: usize,
    pub row_teams: usize,
    pub busy_workgroups: usize,
}

/// A workgroup's queries and tokens, and its grid of teams. Contexts longer than `unsplit` are
/// split until the dispatch has `busy_workgroups`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Attention {
    /// The widest head that these sizes are meant for. They are shrunk for a wider one.
    pub widest: usize,
    pub queries: usize,
    pub block: usize,
    /// The columns of the keys or values that one of the `buffers`, 1 or 2, holds.
    pub chunk: usize,
    pub buffers: usize,
    /// Whether the queries stay in registers.
    pub held: bool,
    pub query_teams: usize,
    pub column_teams: usize,
    pub unsplit: usize,
    pub busy_workgroups: usize,
}

/// As [`Attention`], for the kernel that takes a row at a time.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RowAttention {
    /// The widest head that a team's registers hold.
    pub widest: usize,
    pub threads: usize,
    pub unsplit: usize,
    pub busy_workgroups: usize,
    /// Drafted rows and large groups of queries read their context more than once. Past so many such
    /// tokens, tiles are faster.
    pub reread_tokens: usize,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Tuning {
    pub name: String,
    /// For kernels with no tuning of their own.
    pub threads: usize,
    /// For those in which one workgroup has a long way to go.
    pub wide_threads: usize,
    /// Whether tiles are loaded from arrays of vectors, which Metal cannot do.
    pub vector_tiles: bool,
    /// Whether to keep code short instead of fast.
    pub rolled_loops: bool,
    /// By rising `tokens`, from 1. The last serves up to its own count, and then the matmuls do.
    pub matvec: Vec<Matvec>,
    /// For 4-bit affine weights these replace all but the first, if there are any.
    pub half_matvec: Vec<Matvec>,
    /// By rising `tokens`, up to 8. With cooperative matrices these take over from the f32 ones at
    /// `tile_tokens`, and from the f16 ones at their end.
    pub tile_matvec: Vec<Matvec>,
    pub tile_tokens: usize,
    /// From two tokens on, the experts' matvec is sized for so many.
    pub expert_tokens: usize,
    /// By rising `tokens`.
    pub matmul: Vec<Matmul>,
    pub expert_matmul: Matmul,
    /// Rows are grouped by expert once the average expert has so many.
    pub rows_per_expert: usize,
    pub row_attention: RowAttention,
    pub short_attention: Attention,
    /// By rising `widest`.
    pub long_attention: Vec<Attention>,
    /// Of the delta kernel for long spans.
    pub delta_threads: usize,
    /// A step is cut into command buffers of about this much work.
    pub submit_gigaflops: u64,
}

const fn matvec([tokens, bands, threads, busy_threads]: [usize; 4]) -> Matvec {
    Matvec { tokens, bands, threads, busy_threads }
}

const fn matmul(tile: [usize; 3], teams: [usize; 2], busy_workgroups: usize) -> Matmul {
    let ([tokens, rows, depth], [token_teams, row_teams]) = (tile, teams);
    Matmul { tokens, rows, depth, token_teams, row_teams, busy_workgroups }
}

const fn attention(tile: [usize; 4], teams: [usize; 2], splits: [usize; 2]) -> Attention {
    let ([queries, block, chunk, buffers], [query_teams, column_teams]) = (tile, teams);
    let ([unsplit, busy_workgroups], widest, held) = (splits, 0, false);
    Attention {
        widest,
        queries,
        block,
        chunk,
        buffers,
        held,
        query_teams,
        column_teams,
        unsplit,
        busy_workgroups,
    }
}

const fn held(widest: usize, sizes: Attention) -> Attention {
    Attention { widest, held: true, ..sizes }
}

const fn row_attention(
    sizes: [usize; 2],
    splits: [usize; 2],
    reread_tokens: usize,
) -> RowAttention {
    let ([widest, threads], [unsplit, busy_workgroups]) = (sizes, splits);
    RowAttention { widest, threads, unsplit, busy_workgroups, reread_tokens }
}

impl Tuning {
    /// Not measured: the tiles are those that MLX and llama.cpp use on Apple's chips. Its modest
    /// sizes also serve unknown devices, and plain tiles anywhere.
    pub fn apple() -> Self {
        Self {
            name: "apple".into(),
            threads: 256,
            wide_threads: 512,
            vector_tiles: false,
            rolled_loops: false,
            matvec: [
                [1, 2, 128, 32768],
                [2, 2, 128, 32768],
                [4, 2, 128, 16384],
                [6, 2, 128, 16384],
            ]
            .map(matvec)
            .into(),
            // Most of Apple's chips multiply f16 no faster than f32.
            half_matvec: Vec::new(),
            tile_matvec: vec![matvec([8, 4, 128, 16384])],
            tile_tokens: 5,
            expert_tokens: 2,
            matmul: vec![
                matmul([16, 64, 64], [1, 4], 128),
                matmul([32, 64, 32], [2, 2], 128),
                matmul([64, 64, 32], [2, 2], 64),
            ],
            expert_matmul: matmul([16, 64, 64], [1, 4], 1),
            rows_per_expert: 3,
            row_attention: row_attention([256, 256], [256, 128], 1024),
            short_attention: attention([8, 32, 128, 1], [1, 4], [256, 256]),
            long_attention: vec![held(128, attention([32, 32, 128, 1], [4, 1], [512, 64]))],
            delta_threads: 128,
            submit_gigaflops: 400,
        }
    }

    /// The fastest of sweeps on an H200.
    pub fn nvidia() -> Self {
        const PROCESSORS: usize = 132;
        /// The threads that run at once if each has all the registers that it can.
        const BUSY: usize = 256 * PROCESSORS;
        Self {
            name: "nvidia".into(),
            threads: 256,
            wide_threads: 1024,
            vector_tiles: true,
            rolled_loops: false,
            matvec: [
                [1, 4, 512, 2 * BUSY],
                [2, 4, 256, BUSY],
                [3, 4, 256, BUSY],
                [5, 6, 256, BUSY],
            ]
            .map(matvec)
            .into(),
            half_matvec: [[2, 6, 256, BUSY], [4, 6, 256, BUSY]].map(matvec).into(),
            tile_matvec: [[5, 8, 256, BUSY], [8, 8, 256, BUSY]].map(matvec).into(),
            tile_tokens: 4,
            expert_tokens: 2,
            matmul: vec![
                matmul([16, 128, 128], [1, 8], 2 * PROCESSORS),
                matmul([32, 128, 128], [1, 4], 3 * PROCESSORS),
                matmul([64, 128, 64], [1, 4], 256),
                matmul([128, 256, 32], [2, 4], 128),
            ],
            expert_matmul: matmul([96, 128, 32], [1, 4], 1),
            rows_per_expert: 2,
            row_attention: row_attention([576, 512], [512, PROCESSORS], 8192),
            short_attention: attention([16, 64, 128, 1], [1, 4], [256, 256]),
            long_attention: vec![
                held(128, attention([128, 32, 128, 2], [4, 2], [512, PROCESSORS])),
                held(256, attention([128, 16, 256, 2], [8, 1], [512, PROCESSORS])),
                attention([64, 32, 128, 1], [4, 2], [512, 256]),
            ],
            delta_threads: 256,
            submit_gigaflops: 4000,
        }
    }

    /// For a CPU that plays a GPU: few and small kernels, because compiling them is most of the time.
    pub fn software() -> Self {
        Self {
            name: "software".into(),
            threads: 32,
            wide_threads: 64,
            rolled_loops: true,
            matvec: [[1, 2, 32, 64], [4, 2, 32, 64]].map(matvec).into(),
            half_matvec: vec![matvec([5, 2, 32, 64])],
            tile_matvec: vec![matvec([8, 2, 32, 64])],
            tile_tokens: 6,
            matmul: vec![matmul([32, 32, 32], [2, 2], 4)],
            expert_matmul: matmul([16, 32, 32], [1, 4], 1),
            row_attention: row_attention([576, 32], [256, 16], 256),
            short_attention: attention([8, 64, 128, 1], [1, 8], [256, 8]),
            long_attention: vec![attention([16, 64, 64, 2], [1, 8], [512, 8])],
            delta_threads: 32,
            ..Self::apple()
        }
    }

    /// Which of `long_attention` serves heads of that padded width.
    pub fn long_attention_index(&self, width: usize) -> usize {
        let narrower = self.long_attention.partition_point(|sizes| sizes.widest < width);
        narrower.min(self.long_attention.len() - 1)
    }

    /// Replaces fields by those of a JSON object.
    pub fn with_overrides(&self, json: &str, lanes: usize) -> Result<Self> {
        let merge = || -> serde_json::Result<Self> {
            let mut fields: serde_json::Map<_, _> =
                serde_json::from_value(serde_json::to_value(self)?)?;
            fields.extend(serde_json::from_str::<serde_json::Map<_, _>>(json)?);
            serde_json::from_value(fields.into())
        };
        let invalid = |cause: String| Error::Device(format!("invalid GPU tuning: {cause}"));
        let tuning = merge().map_err(|error| invalid(error.to_string()))?;
        tuning.fault(lanes).map_or(Ok(tuning), |fault| Err(invalid(fault.into())))
    }

    /// Kernels run without bounds checks, so sizes that they cannot handle are refused here.
    pub fn fault(&self, lanes: usize) -> Option<&'static str> {
        let powers = |sizes: &[usize]| sizes.iter().all(|size| size.is_power_of_two());
        let threads = |count: usize| powers(&[count]) && (32..=1024).contains(&count);
        let matvec = |m: &Matvec| m.tokens > 0 && m.bands > 0 && threads(m.threads);
        let matmul = |m: &Matmul| {
            m.tokens > 0
                && m.tokens.is_multiple_of(16 * m.token_teams)
                && powers(&[m.rows, m.depth, m.token_teams, m.row_teams])
                && (32..=super::PACKED_COLUMNS).contains(&m.depth)
                && m.token_teams * m.row_teams * lanes >= m.depth / 4
        };
        let attention = |a: &Attention| {
            powers(&[a.queries, a.block, a.chunk, a.query_teams, a.column_teams])
                && (1..=2).contains(&a.buffers)
                && a.block >= 16
                && a.busy_workgroups > 0
        };
        let by_row = self.row_attention;
        [
            (threads(self.threads) && threads(self.wide_threads), "threads"),
            (self.matvec.first().is_some_and(|first| first.tokens == 1), "the first matvec"),
            (self.matvec.iter().all(matvec), "matvec"),
            (self.matvec.is_sorted_by_key(|matvec| matvec.tokens), "the order of matvec"),
            (self.half_matvec.iter().all(matvec), "half_matvec"),
            (self.half_matvec.is_sorted_by_key(|matvec| matvec.tokens), "the order of half_matvec"),
            (self.tile_matvec.iter().all(|m| matvec(m) && m.tokens <= 8), "tile_matvec"),
            (self.tile_tokens > 1, "tile_tokens"),
            (self.tile_matvec.is_sorted_by_key(|matvec| matvec.tokens), "the order of tile_matvec"),
            (!self.matmul.is_empty() && self.matmul.iter().all(matmul), "matmul"),
            (self.matmul.is_sorted_by_key(|matmul| matmul.tokens), "the order of matmul"),
            (matmul(&self.expert_matmul), "expert_matmul"),
            (threads(by_row.threads) && by_row.busy_workgroups > 0, "row_attention"),
            (attention(&self.short_attention), "short_attention"),
            (self.long_attention.iter().all(attention), "long_attention"),
            (!self.long_attention.is_empty(), "long_attention"),
            (threads(self.delta_threads), "delta_threads"),
        ]
        .into_iter()
        .find_map(|(valid, field)| (!valid).then_some(field))
    }
}
