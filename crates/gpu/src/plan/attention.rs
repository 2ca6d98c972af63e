//! The cache write, attention, and the merge of its splits.

use super::{Call, Launch, Planner, Resource};
use crate::registry::tuning;
use crate::registry::{AttentionKernel, Optional, RowAttentionKernel, SHORT_ROWS, Span};
use crate::shader::{Access, Binding, Constant};
use crate::tables::{Splitting, StepShape};
use kiln_program::op::{Attention, HeadNorm, StoreKv, Visibility};
use kiln_program::turbo::{self, Codec};
use kiln_program::{
    Cache, CacheId, CachedValue, Limits, Network, PAGE_TOKENS, Pool, Result, Space, Value,
};

/// A cache's sizes, as `kernels/include/cache.wgsl` lays it out.
#[derive(Clone, Copy)]
pub struct CacheLayout {
    cache: Cache,
    pool: Pool,
    codec: Option<Codec>,
}

impl CacheLayout {
    pub fn new(network: &Network, limits: &Limits, cache: &Cache) -> Self {
        let pool = network.pool(cache.pool);
        Self { cache: *cache, pool, codec: limits.kv_format.codec(cache, pool) }
    }

    pub fn page_bytes(&self) -> usize {
        PAGE_TOKENS * self.token_bytes()
    }

    fn token_bytes(&self) -> usize {
        let piece_bytes = if self.codec.is_some() { 4 } else { 16 };
        self.cache.heads * self.width() / turbo::GROUP * self.pieces() * piece_bytes
    }

    fn width(&self) -> usize {
        self.cache.key_width.next_multiple_of(turbo::GROUP)
    }

    fn value_width(&self) -> usize {
        self.cache.value_width().next_multiple_of(turbo::GROUP)
    }

    /// The bits of a key and of a value. In f16 a group has 4 pieces, as if of 4 bits.
    fn bits(&self) -> [usize; 2] {
        self.codec.map_or([4; 2], |codec| [codec.key_bits, codec.value_bits].map(usize::from))
    }

    /// Where a group's value starts.
    fn value_piece(&self) -> usize {
        if self.cache.value == CachedValue::Separate { self.bits()[0] } else { 0 }
    }

    fn pieces(&self) -> usize {
        self.value_piece() + self.bits()[1] + usize::from(self.codec.is_some())
    }

    /// What `heads.wgsl` needs for heads of that padded width.
    fn heads(&self, call: Call, width: usize) -> Call {
        call.number("width", width).with(self.codec, |call, codec| {
            let signs = turbo::SIGNS.iter().enumerate();
            signs
                .fold(call, |call, (word, &bits)| {
                    call.number(&format!("signs{word}"), bits as usize)
                })
                .flag("turbo", true)
                .number("rotation_block", codec.block)
        })
    }
}

#[derive(Clone, Copy)]
enum Kernel {
    Tiles(AttentionKernel),
    Rows(RowAttentionKernel),
}

/// How the sequences of one class are spread over workgroups.
#[derive(Clone, Copy)]
struct Walk {
    span: Span,
    kernel: Kernel,
    layout: CacheLayout,
    heads: usize,
    /// Of one workgroup.
    queries: usize,
    /// A split is whole blocks of tokens, and no fewer than `least_blocks`.
    block: usize,
    least_blocks: usize,
    unsplit: usize,
    busy_workgroups: usize,
    /// If both kernels serve the class: the most tokens that the one for rows may read again.
    reread_tokens: Option<usize>,
    /// The most splits of a query, and the most partial results of all queries.
    most_splits: usize,
    most_partials: usize,
}

impl Walk {
    fn group(&self) -> usize {
        self.heads / self.layout.cache.heads
    }

    /// The kernel on tiles leaves a compressed cache's rotation to the merge.
    fn always_merges(&self) -> bool {
        self.layout.codec.is_some() && matches!(self.kernel, Kernel::Tiles(_))
    }

    fn launch(&self, shape: &StepShape) -> Option<Launch> {
        let class = shape.class(self.span);
        if class.sequences == 0 {
            return None;
        }
        let longest = match self.layout.pool {
            Pool::Source { tokens } => tokens,
            // Splits start at a page, which may be before the window.
            Pool::Window(window) => class.most_tokens.min(window + class.most_rows + PAGE_TOKENS),
            Pool::Full | Pool::Scratch { .. } => class.most_tokens,
        };
        // The self-test's short contexts must reach both kernels.
        let allowance = |tuned| if shape.splitting == Splitting::Tuned { tuned } else { 0 };
        let reread = (class.rows - class.sequences) * longest;
        let by_row = self.reread_tokens.is_some_and(|most| reread <= allowance(most));
        if by_row != matches!(self.kernel, Kernel::Rows(_)) {
            return None;
        }
        let tokens = match self.layout.pool {
            Pool::Source { .. } => class.sequences * longest,
            _ => class.tokens.min(class.sequences * longest),
        };
        let query_blocks = (class.most_rows * self.group()).div_ceil(self.queries);
        let walks = query_blocks * self.layout.cache.heads;
        let wanted = match shape.splitting {
            Splitting::Always => longest,
            Splitting::Tuned if longest > self.unsplit => {
                let busy = longest * self.busy_workgroups / (tokens * walks);
                busy.min(longest.div_ceil(self.least_blocks * self.block))
            }
            _ => 1,
        };
        let room = self.most_splits.min(self.most_partials / (class.rows * self.heads));
        let span = longest.div_ceil(wanted.min(room).max(1)).next_multiple_of(self.block);
        let splits = longest.div_ceil(span);
        // Under a causal mask a span's rows see half of each other.
        let pairs = class.rows * (tokens / class.sequences).saturating_sub(class.most_rows / 2);
        Some(Launch {
            grid: [query_blocks * splits, self.layout.cache.heads, class.sequences],
            rows: class.rows,
            table: class.table,
            splits,
            span,
            stores: shape.plain_decode,
            bytes: tokens * self.layout.token_bytes(),
            flops: 2 * pairs * self.heads * (self.layout.width() + self.layout.value_width()),
        })
    }
}

impl Planner<'_> {
    fn cache_layout(&self, id: CacheId) -> CacheLayout {
        CacheLayout::new(self.job.network, self.job.limits, self.job.network.cache(id))
    }

    /// What `cache.wgsl` needs.
    fn with_cache(&self, call: Call, id: CacheId, access: Access) -> Call {
        let layout = self.cache_layout(id);
        let element = if layout.codec.is_some() { "u32" } else { "vec4<u32>" };
        let mut call = layout
            .heads(self.with_step(call), layout.width())
            .binds(Binding { name: "cache", access, element }, Resource::Cache(id))
            .number("key_width", layout.cache.key_width)
            .number("pieces", layout.pieces())
            .number("value_piece", layout.value_piece())
            .argument("cache_heads", layout.cache.heads)
            .argument("pool", layout.cache.pool.index());
        for (part, bits) in ["key", "value"].into_iter().zip(layout.bits()) {
            let levels = (layout.codec.is_some() && bits < 8).then(|| turbo::levels(bits as u8));
            call = call.number(&format!("{part}_bits"), bits).with(levels, |call, levels| {
                call.constant(&format!("{part}_levels"), Constant::Levels(levels))
                    .float("levels_per_sigma", turbo::LEVELS_PER_SIGMA)
            });
        }
        call
    }

    fn with_head_norm(&mut self, call: Call, part: &str, norm: Option<&HeadNorm>) -> Call {
        call.with(norm, |call, norm| {
            call.number(&format!("{part}_norm_width"), norm.width)
                .float(&format!("{part}_eps"), norm.eps)
                .vector(&format!("{part}_weight"), self.vector(norm.weight.as_ref()))
        })
    }

    /// What `cache_write.wgsl` needs.
    fn with_store(&mut self, call: Call, op: &StoreKv) -> Call {
        let rope = self.rope(op.rope.as_ref(), self.cache_layout(op.cache).width());
        let call = call
            .operand("key", self.view(op.key))
            .operand("value", self.view(op.value))
            .vector_quads("key_rope", rope);
        let call = self.with_head_norm(call, "key", op.key_norm.as_ref());
        self.with_head_norm(call, "value", op.value_norm.as_ref())
    }

    pub(super) fn store_kv(&mut self, op: &StoreKv, needed: fn(&StepShape) -> bool) {
        let registry = self.job.registry;
        let call = Call::new("store_kv", registry.lanes, registry);
        let call = self.with_store(self.with_cache(call, op.cache, Access::Write), op);
        let layout = self.cache_layout(op.cache);
        let row_bytes = layout.token_bytes() + 4 * (op.key.width + op.value.map_or(0, |v| v.width));
        self.push("store_kv", call, move |shape| {
            let rows = shape.rows(Space::Step);
            let (grid, bytes) = ([layout.cache.heads, rows, 1], rows * row_bytes);
            needed(shape).then_some(Launch { grid, bytes, ..Launch::default() })
        });
    }

    /// `store` is the cache write just before it, which the kernel for decoding can do too.
    pub(super) fn attention(
        &mut self,
        op: &Attention,
        store: Option<&StoreKv>,
        output: Value,
    ) -> Result<()> {
        if let Some(store) = store {
            self.store_kv(store, |shape| !shape.plain_decode);
        }
        for walk in self.walks(op)? {
            let fused = store.filter(|_| walk.span == Span::Short);
            let access = if fused.is_some() { Access::Write } else { Access::Read };
            let call = self.attention_call(op, walk, access, output).with(fused, |call, store| {
                self.with_store(call, store).relying_on(Some(Optional::FusedStore))
            });
            let label = match (walk.kernel, walk.span) {
                (Kernel::Rows(_), _) => "row_attention",
                (_, Span::Short) => "attention short",
                (_, Span::Long) => "attention long",
            };
            self.push(label, call, move |shape| walk.launch(shape));
            self.merge_attention(op, walk, output);
        }
        Ok(())
    }

    fn walks(&mut self, op: &Attention) -> Result<Vec<Walk>> {
        let (registry, layout) = (self.job.registry, self.cache_layout(op.cache));
        let (heads, rows) = (op.query.width / layout.cache.key_width, self.most_rows(op.query));
        let group = heads / layout.cache.heads;
        let by_row = registry
            .row_attention(group, layout.width())
            .filter(|_| layout.cache.value == CachedValue::Separate);
        let on_tiles = |span| {
            let kernel = registry.attention(span, layout.width())?;
            let tuning::Attention { queries, block, unsplit, busy_workgroups, .. } = kernel.tuning;
            let shared = by_row.is_some() && span == Span::Short;
            Result::Ok(Walk {
                span,
                kernel: Kernel::Tiles(kernel),
                layout,
                heads,
                queries,
                block,
                least_blocks: 1,
                unsplit,
                busy_workgroups,
                reread_tokens: shared.then_some(registry.tuning.row_attention.reread_tokens),
                most_splits: registry.tuning.threads,
                most_partials: 0,
            })
        };
        let short = on_tiles(Span::Short)?;
        let mut walks = vec![short];
        walks.extend(by_row.map(|kernel| Walk {
            kernel: Kernel::Rows(kernel),
            queries: group,
            block: kernel.block,
            least_blocks: kernel.threads / registry.lanes,
            unsplit: registry.tuning.row_attention.unsplit,
            busy_workgroups: registry.tuning.row_attention.busy_workgroups,
            ..short
        }));
        walks.extend((rows > SHORT_ROWS).then(|| on_tiles(Span::Long)).transpose()?);

        let partial_words = layout.value_width() + 2;
        for walk in &mut walks {
            walk.most_partials = (walk.busy_workgroups * walk.queries)
                .min(rows * heads * walk.most_splits)
                .min(registry.binding_bytes as usize / 4 / partial_words)
                .max(if walk.always_merges() { rows * heads } else { 0 });
            self.plan.reserve(Resource::Partials, walk.most_partials * partial_words);
        }
        Ok(walks)
    }

    /// What `visibility.wgsl` needs.
    fn with_visibility(&mut self, call: Call, op: &Attention, walk: Walk, output: Value) -> Call {
        let (reach, window) = match (walk.layout.pool, op.visibility) {
            (Pool::Source { tokens }, _) => ("source", tokens),
            (pool, visibility) => {
                let reach = match visibility {
                    Visibility::Causal => "causal",
                    Visibility::TwoWaySpans => "two_way",
                    Visibility::Whole => "whole",
                };
                (reach, if let Pool::Window(window) = pool { window } else { usize::MAX })
            }
        };
        call.text("reach", reach)
            .activation(Default::default())
            .number("value_width", walk.layout.value_width())
            .number("output_width", walk.layout.cache.value_width())
            .argument("window", window)
            .argument("heads", walk.heads)
            .vector("sinks", self.vector(op.sinks.as_ref()))
            .operand("gate", self.view(op.gate))
            .output(output)
    }

    fn attention_call(&mut self, op: &Attention, walk: Walk, cache: Access, output: Value) -> Call {
        let registry = self.job.registry;
        let call = match walk.kernel {
            Kernel::Tiles(AttentionKernel { tuning, tiles, chunk }) => {
                let threads = tuning.query_teams * tuning.column_teams * registry.lanes;
                let held = tiles.cooperative.is_some()
                    && !registry.tuning.rolled_loops
                    && walk.span == Span::Long
                    && walk.layout.width() <= registry.tuning.held_query_width;
                Call::new("attention", threads, registry)
                    .tiles(tiles, registry)
                    .number("queries", tuning.queries)
                    .number("chunk", chunk)
                    .number("query_teams", tuning.query_teams)
                    .number("column_teams", tuning.column_teams)
                    .flag("held_queries", held)
            }
            Kernel::Rows(kernel) => Call::new("row_attention", kernel.threads, registry)
                .relying_on(Some(Optional::RowAttention))
                .number("parts", kernel.parts)
                .number("spread", kernel.spread)
                .number("merged", kernel.merged),
        };
        let call = call
            .number("block", walk.block)
            .number("group", walk.group())
            .with(op.soft_cap, |call, cap| call.float("score_cap", cap))
            .operand("query", self.view(op.query))
            .vector_quads("query_rope", self.rope(op.rope.as_ref(), walk.layout.width()))
            .writes("partials", "f32", Resource::Partials)
            .float_argument("scale", op.scale);
        let call = self.with_cache(call, op.cache, cache);
        let call = self.with_head_norm(call, "query", op.query_norm.as_ref());
        self.with_visibility(call, op, walk, output)
    }

    fn merge_attention(&mut self, op: &Attention, walk: Walk, output: Value) {
        let call = self.with_step(self.call("merge_attention"));
        let call = walk.layout.heads(call, walk.layout.value_width());
        let call = call.reads("partials", "f32", Resource::Partials);
        let call = self.with_visibility(call, op, walk, output);
        self.push("merge_attention", call, move |shape| {
            let launch = walk.launch(shape)?;
            let class = shape.class(walk.span);
            let grid = [walk.heads, class.most_rows, class.sequences];
            let bytes = 4 * (launch.splits + 1) * launch.rows * output.width;
            let needed = launch.splits > 1 || walk.always_merges();
            needed.then_some(Launch { grid, bytes, flops: 0, ..launch })
        });
    }
}
