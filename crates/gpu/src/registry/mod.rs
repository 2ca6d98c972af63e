//! The one place that picks an op's kernels, from the device, the weights and the row count.

mod linear;
mod optional;
pub mod tuning;

pub use linear::{LinearKernel, LinearShape, MatvecKernel, Multiplier};
pub use optional::Optional;
pub use tuning::Tuning;

use kiln_program::{Error, Result};
use std::collections::BTreeSet;

/// A packed input is padded to a multiple of this, which every matmul's depth divides.
pub const PACKED_COLUMNS: usize = 256;

/// Large enough that a split costs nothing, and small enough for a fragmented heap.
pub const PART_BYTES: u64 = 2 << 30;

/// Sequences with at most this many rows in a step, a token and its draft, count as short.
pub const SHORT_ROWS: usize = kiln_program::MAX_TENTATIVE + 1;

/// What kernels are built for. It needs no device, so that Metal's can be checked anywhere.
#[derive(Clone, Debug)]
pub struct Registry {
    /// The threads of a team: a subgroup, or an aligned part of one.
    pub lanes: usize,
    pub whole_subgroups: bool,
    /// The side of a cooperative matrix, if the device has them.
    pub cooperative_tile: Option<usize>,
    pub workgroup_bytes: usize,
    pub binding_bytes: u64,
    /// Larger matrices are split, as are those past a binding.
    pub part_bytes: u64,
    pub tuning: Tuning,
    pub disabled: BTreeSet<Optional>,
}

/// How a kernel multiplies its tiles.
#[derive(Clone, Copy, Debug)]
pub struct Tiles {
    pub side: usize,
    /// The optional kernel that it is, if the tiles are cooperative matrices.
    pub cooperative: Option<Optional>,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionKernel {
    pub tuning: tuning::Attention,
    pub tiles: Tiles,
    pub chunk: usize,
}

/// Its sizes are explained in `row_attention.wgsl`.
#[derive(Clone, Copy, Debug)]
pub struct RowAttentionKernel {
    pub threads: usize,
    pub queries: usize,
    pub block: usize,
    pub parts: usize,
    pub spread: usize,
    pub merged: usize,
}

/// The two classes of sequences that get kernels of their own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Span {
    Short,
    Long,
}

impl Registry {
    /// Apple's chips, as wgpu describes them.
    pub fn metal() -> Self {
        Self {
            lanes: 32,
            whole_subgroups: true,
            cooperative_tile: Some(8),
            workgroup_bytes: 32 << 10,
            binding_bytes: 4 << 30,
            part_bytes: PART_BYTES,
            tuning: Tuning::apple(),
            disabled: BTreeSet::new(),
        }
    }

    /// An H200, as wgpu describes it.
    #[cfg(test)]
    pub fn nvidia() -> Self {
        let (tuning, cooperative_tile) = (Tuning::nvidia(), Some(16));
        let (workgroup_bytes, binding_bytes) = (48 << 10, (2 << 30) - 256);
        Self { tuning, cooperative_tile, workgroup_bytes, binding_bytes, ..Self::metal() }
    }

    pub fn allows(&self, optional: Optional) -> bool {
        !self.disabled.contains(&optional)
    }

    /// The threads of a workgroup that has so many items to share out.
    pub fn threads_for(&self, items: usize) -> usize {
        items.next_power_of_two().clamp(self.lanes, self.tuning.wide_threads.min(512))
    }

    pub fn tiles(&self, optional: Optional) -> Tiles {
        match self.cooperative_tile.filter(|_| self.allows(optional)) {
            Some(side) => Tiles { side, cooperative: Some(optional) },
            None => Tiles { side: 8, cooperative: None },
        }
    }

    /// A table made for tiles of 16 would overflow the registers with plain ones.
    fn tuning_for(&self, tiles: Tiles) -> Tuning {
        let shrunk = self.cooperative_tile.is_some_and(|side| side > tiles.side);
        if shrunk { Tuning::apple() } else { self.tuning.clone() }
    }

    /// The table that the matmuls take their tiles from.
    pub fn matmul_tuning(&self) -> Tuning {
        self.tuning_for(self.tiles(Optional::CooperativeMatmul))
    }

    /// For a `group` of heads of that padded width, unless they are too much for a team's registers.
    pub fn row_attention(&self, group: usize, width: usize) -> Option<RowAttentionKernel> {
        const SMALL_ARRAYS_BYTES: usize = 2048;
        if !self.allows(Optional::RowAttention) || width > self.tuning.row_attention.widest {
            return None;
        }
        let evenly = |count: usize, most: usize| count.div_ceil(count.div_ceil(most));
        // A wider head takes more registers, of which fewer threads each get more.
        let (most_threads, most_queries) = match width {
            // A large group reads its context more than once anyway.
            129..=256 if group > 4 => (1024, 2),
            ..=256 => (1024, 4),
            _ => (256, 1),
        };
        let threads = self.tuning.row_attention.threads.min(most_threads);
        let queries = evenly(group, most_queries);
        let parts = (width / 32).next_power_of_two().min(self.lanes / 8);
        let spread = (width / 8).next_power_of_two().min(self.lanes);
        // Two keys for each thread halve its reading of the queries.
        let block = self.lanes / parts * if 32 * parts >= width { 2 } else { 1 };
        let query_bytes = 4 * queries * (width + width / 8);
        let room = self.workgroup_bytes.checked_sub(query_bytes + SMALL_ARRAYS_BYTES)?;
        let most_merged = Some(room / (4 * width * threads / self.lanes)).filter(|&n| n > 0)?;
        let merged = evenly(queries, most_merged);
        Some(RowAttentionKernel { threads, queries, block, parts, spread, merged })
    }

    /// The tuned tile, shrunk until heads of that padded width fit in workgroup memory.
    pub fn attention(&self, span: Span, width: usize) -> Result<AttentionKernel> {
        /// Past the tuned widths, more results than this for each thread would leave the registers.
        const MOST_RESULTS: usize = 64;
        /// More would need a longer block, and so more memory.
        const MOST_COLUMN_TEAMS: usize = 4;
        const SMALL_ARRAYS_BYTES: usize = 1024;
        let tiles = self.tiles(Optional::CooperativeAttention);
        let table = self.tuning_for(tiles);
        let mut tuning = match span {
            Span::Short => table.short_attention,
            Span::Long => table.long_attention[table.long_attention_index(width)],
        };
        let tuned = width <= tuning.widest;
        tuning.held &= tuned && tiles.cooperative.is_some();
        loop {
            let sweep = tuning.column_teams * tiles.side;
            tuning.queries = tuning.queries.max(tuning.query_teams * tiles.side);
            tuning.block = tuning.block.max(sweep);
            let tuning::Attention { queries, block, query_teams, column_teams, .. } = tuning;
            let chunk = width.min(tuning.chunk).next_multiple_of(sweep.max(32));
            let staged = if tuning.held { 0 } else { queries * (width + 8) };
            let operands = staged + tuning.buffers * block * (chunk + 8) + queries * (block + 8);
            let bytes = 2 * operands + 4 * queries * (block + 8) + SMALL_ARRAYS_BYTES;
            let fits = bytes <= self.workgroup_bytes;
            let threads = query_teams * column_teams * self.lanes;
            let roomy = (tuned || queries * width <= MOST_RESULTS * threads) && queries <= threads;
            if fits && roomy {
                return Ok(AttentionKernel { tuning, tiles, chunk });
            } else if queries > query_teams * tiles.side {
                tuning.queries /= 2;
            } else if query_teams > 1 {
                tuning.queries /= 2;
                tuning.query_teams /= 2;
                tuning.column_teams = (2 * column_teams).min(MOST_COLUMN_TEAMS);
            } else if fits && queries <= threads {
                return Ok(AttentionKernel { tuning, tiles, chunk });
            } else if tuning.chunk > 32 {
                tuning.chunk /= 2;
            } else {
                let what = format!("heads of {width} do not fit this GPU's workgroup memory");
                return Err(Error::Unsupported(what));
            }
        }
    }

    /// How many tokens the delta kernel stages at a time, for a workgroup of so many columns.
    pub fn delta_block(&self, padded_key_width: usize, columns: usize) -> Result<usize> {
        let token_bytes = 4 * (2 * padded_key_width + 3 * columns + 2);
        let block = SHORT_ROWS.min(self.workgroup_bytes / token_bytes);
        let refusal = || format!("delta keys of {padded_key_width} are too wide for this GPU");
        if block > 0 { Ok(block) } else { Err(Error::Unsupported(refusal())) }
    }

    /// The same for the scan kernel. A long span waits for memory once for each block.
    pub fn scan_block(&self, span: Span, padded_key_width: usize, columns: usize) -> Result<usize> {
        let most = if span == Span::Short { SHORT_ROWS } else { 16 };
        let block = most.min(self.workgroup_bytes / (8 * padded_key_width + 16 * columns));
        let refusal = || format!("a state size of {padded_key_width} is too large for this GPU");
        if block > 0 { Ok(block) } else { Err(Error::Unsupported(refusal())) }
    }

    /// The threads of a delta kernel that takes all of a head's columns, and the columns of each
    /// eight of them, unless those would be too many for their registers.
    pub fn whole_head_delta(&self, value_width: usize) -> Option<[usize; 2]> {
        let threads = self.threads_for(8 * value_width);
        Some([threads, value_width.div_ceil(threads / 8)]).filter(|&[_, turns]| turns <= 2)
    }

    /// The threads of the delta kernel for long spans, if it is allowed and fits.
    pub fn chunked_delta(&self, padded_key_width: usize) -> Option<usize> {
        let halved = |&threads: &usize| (threads > self.lanes).then_some(threads / 2);
        let chunk_bytes = |threads: usize| 16 * (2 * padded_key_width + threads / 8 + 15);
        std::iter::successors(Some(self.tuning.delta_threads), halved)
            .find(|&threads| threads / self.lanes * chunk_bytes(threads) <= self.workgroup_bytes)
            .filter(|_| self.allows(Optional::DeltaSpan))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_table_fits_the_widest_real_heads() {
        let metal = Registry::metal;
        let software = Registry { tuning: Tuning::software(), lanes: 8, ..metal() };
        for registry in [metal(), Registry::nvidia(), software] {
            for span in [Span::Short, Span::Long] {
                for width in (32..=576).step_by(32) {
                    let name = &registry.tuning.name;
                    assert!(registry.attention(span, width).is_ok(), "{name}: {span:?}, {width}");
                }
                assert!(registry.attention(span, 4096).is_err());
            }
        }
    }
}
