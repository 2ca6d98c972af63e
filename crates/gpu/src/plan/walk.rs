//! Which attention kernel takes a step's sequences, and how it splits their contexts.

use super::cache::CacheLayout;
use super::{Launch, Planner, Resource};
use crate::registry::{AttentionKernel, RowAttentionKernel, SHORT_ROWS, Span, tuning};
use crate::tables::{Class, Forced, StepShape};
use kiln_program::op::Attention;
use kiln_program::{PAGE_TOKENS, Pool, Result};

/// No workgroup walks more tokens than this, so that no dispatch grows with the context.
const LONGEST_SPLIT: usize = 1 << 16;

/// Short sequences are split as if their context were a multiple of this, so that a launch stays
/// the same for many steps and can be encoded ahead.
const CONTEXT_STEP: usize = 64;

#[derive(Clone, Copy)]
pub enum Kernel {
    Tiles(AttentionKernel),
    Rows(RowAttentionKernel),
}

/// Which of the two kernels takes a step's short sequences.
#[derive(Clone, Copy)]
struct Choice {
    tuning: tuning::RowAttention,
    cache_heads: usize,
    /// How often the kernel for rows reads a cache head for one row.
    query_blocks: usize,
}

impl Choice {
    /// It may read a context more than once only while that is short and the device has room.
    fn by_row(&self, class: Class, longest: usize) -> bool {
        let readings = class.rows * self.query_blocks;
        let small = (readings - class.sequences) * longest <= self.tuning.reread_tokens
            && readings * self.cache_heads <= self.tuning.busy_workgroups;
        readings == class.sequences || small
    }
}

/// How the sequences of one class are spread over workgroups.
#[derive(Clone, Copy)]
pub struct Walk {
    pub span: Span,
    pub kernel: Kernel,
    pub layout: CacheLayout,
    pub heads: usize,
    /// The most tokens of a row, if rows select theirs.
    selected_tokens: Option<usize>,
    /// Of one workgroup.
    pub queries: usize,
    /// A split is whole blocks of tokens, and no fewer than `least_blocks`.
    pub block: usize,
    least_blocks: usize,
    unsplit: usize,
    busy_workgroups: usize,
    /// If both kernels serve the class.
    choice: Option<Choice>,
    /// The most splits of a query, and the most partial results of all queries.
    most_splits: usize,
    most_partials: usize,
}

impl Walk {
    pub fn group(&self) -> usize {
        self.heads / self.layout.cache.heads
    }

    /// The kernel on tiles leaves a compressed cache's rotation to the merge.
    pub fn always_merges(&self) -> bool {
        self.layout.codec.is_some() && matches!(self.kernel, Kernel::Tiles(_))
    }

    /// Rows that select their tokens are each walked as a short sequence.
    pub fn class(&self, shape: &StepShape) -> Class {
        let Some(selected) = self.selected_tokens else { return shape.class(self.span) };
        let Class { rows, most_tokens, .. } = shape.all_sequences();
        let most_tokens = most_tokens.min(selected);
        Class {
            table: 0,
            sequences: rows,
            rows,
            most_rows: 1,
            tokens: rows * most_tokens,
            most_tokens,
        }
    }

    pub fn launch(&self, shape: &StepShape) -> Option<Launch> {
        let class = self.class(shape);
        if class.sequences == 0 {
            return None;
        }
        let longest = match self.layout.pool {
            Pool::Source { tokens } => tokens,
            // Splits start at a page, which may be before the window.
            Pool::Window(window) => class.most_tokens.min(window + class.most_rows + PAGE_TOKENS),
            Pool::Full | Pool::Scratch { .. } => class.most_tokens,
        };
        let by_row = self.choice.is_some_and(|choice| match shape.forced {
            Some(forced) => forced.by_row,
            None => choice.by_row(class, longest),
        });
        if by_row != matches!(self.kernel, Kernel::Rows(_)) {
            return None;
        }
        let tokens = match self.layout.pool {
            Pool::Source { .. } => class.sequences * longest,
            _ => class.tokens.min(class.sequences * longest),
        };
        let query_blocks = match self.kernel {
            Kernel::Tiles(_) => (class.most_rows * self.group()).div_ceil(self.queries),
            Kernel::Rows(_) => class.most_rows * self.group().div_ceil(self.queries),
        };
        let walks = query_blocks * self.layout.cache.heads;
        let covered =
            if self.span == Span::Short { longest.next_multiple_of(CONTEXT_STEP) } else { longest };
        let wanted = match shape.forced {
            Some(Forced { split: true, .. }) => longest,
            None if longest > self.unsplit => {
                let busy = longest * self.busy_workgroups / (tokens * walks);
                busy.min(covered.div_ceil(self.least_blocks * self.block))
            }
            _ => 1,
        };
        let wanted = wanted.max(longest.div_ceil(LONGEST_SPLIT));
        let room = self.most_splits.min(self.most_partials / (class.rows * self.heads));
        let span = covered.div_ceil(wanted.min(room).max(1)).next_multiple_of(self.block);
        let splits = covered.div_ceil(span);
        // Under a causal mask a span's rows see half of each other.
        let pairs = class.rows * (tokens / class.sequences).saturating_sub(class.most_rows / 2);
        Some(Launch {
            grid: [query_blocks * splits, self.layout.cache.heads, class.sequences],
            rows: class.rows,
            table: class.table,
            splits,
            span,
            stores: shape.plain_decode,
            first_group: Some(0),
            bytes: tokens * self.layout.token_bytes(),
            flops: 2 * pairs * self.heads * (self.layout.width() + self.layout.value_width()),
        })
    }
}

impl Planner<'_> {
    /// One for each kernel that a step may need.
    pub(super) fn walks(&mut self, op: &Attention) -> Result<Vec<Walk>> {
        let (registry, layout) = (self.job.registry, self.cache_layout(op.cache));
        let (heads, rows) = (op.query.width / layout.cache.key_width, self.most_rows(op.query));
        let group = heads / layout.cache.heads;
        let by_row = registry.row_attention(group, layout.width());
        let choice = by_row.map(|kernel| Choice {
            tuning: registry.tuning.row_attention,
            cache_heads: layout.cache.heads,
            query_blocks: group.div_ceil(kernel.queries),
        });
        let selected_tokens = op.selection.map(|selection| selection.most_tokens());
        let on_tiles = |span| {
            let kernel = registry.attention(span, layout.width())?;
            let tuning::Attention { queries, block, unsplit, busy_workgroups, .. } = kernel.tuning;
            Result::Ok(Walk {
                span,
                kernel: Kernel::Tiles(kernel),
                layout,
                heads,
                selected_tokens,
                queries,
                block,
                least_blocks: 1,
                unsplit,
                busy_workgroups,
                choice: choice.filter(|_| span == Span::Short),
                most_splits: registry.tuning.threads,
                most_partials: 0,
            })
        };
        let short = on_tiles(Span::Short)?;
        let mut walks = vec![short];
        walks.extend(by_row.map(|kernel| Walk {
            kernel: Kernel::Rows(kernel),
            queries: kernel.queries,
            block: kernel.block,
            least_blocks: kernel.threads / registry.lanes,
            unsplit: registry.tuning.row_attention.unsplit,
            busy_workgroups: registry.tuning.row_attention.busy_workgroups,
            ..short
        }));
        let has_long = rows > SHORT_ROWS && op.selection.is_none();
        walks.extend(has_long.then(|| on_tiles(Span::Long)).transpose()?);

        let longest = match layout.pool {
            Pool::Full => self.job.limits.context.min(selected_tokens.unwrap_or(usize::MAX)),
            Pool::Window(window) => self.job.limits.context.min(window + rows + PAGE_TOKENS),
            Pool::Source { tokens } => tokens,
            Pool::Scratch { .. } => rows,
        };
        let partial_words = layout.value_width() + 2;
        for walk in &mut walks {
            let least_splits = longest.div_ceil(LONGEST_SPLIT);
            walk.most_partials = (walk.busy_workgroups * walk.queries)
                .max(if least_splits > 1 { rows * heads * least_splits } else { 0 })
                .max(if self.job.probes { heads * walk.most_splits } else { 0 })
                .min(rows * heads * walk.most_splits)
                .min(registry.binding_bytes as usize / 4 / partial_words)
                .max(if walk.always_merges() { rows * heads } else { 0 });
            self.plan.reserve(Resource::Partials, walk.most_partials * partial_words);
        }
        Ok(walks)
    }
}
