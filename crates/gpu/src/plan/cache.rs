//! The layout of a cache, and the kernel that writes it.

use super::{Call, Launch, Planner, Resource};
use crate::shader::{Access, Binding, Constant};
use crate::tables::StepShape;
use kiln_program::op::{HeadNorm, StoreKv};
use kiln_program::turbo::{self, Codec};
use kiln_program::{Cache, CacheId, CachedValue, Limits, Network, PAGE_TOKENS, Pool, Space};

/// A cache's sizes, as `kernels/include/cache.wgsl` lays it out.
#[derive(Clone, Copy)]
pub struct CacheLayout {
    pub cache: Cache,
    pub pool: Pool,
    pub codec: Option<Codec>,
}

impl CacheLayout {
    pub fn new(network: &Network, limits: &Limits, cache: &Cache) -> Self {
        let pool = network.pool(cache.pool);
        Self { cache: *cache, pool, codec: limits.kv_format.codec(cache, pool) }
    }

    pub fn page_bytes(&self) -> usize {
        PAGE_TOKENS * self.token_bytes()
    }

    pub fn token_bytes(&self) -> usize {
        let piece_bytes = if self.codec.is_some() { 4 } else { 16 };
        self.cache.heads * self.width() / turbo::GROUP * self.pieces() * piece_bytes
    }

    pub fn width(&self) -> usize {
        self.cache.key_width.next_multiple_of(turbo::GROUP)
    }

    pub fn value_width(&self) -> usize {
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
    pub fn heads(&self, call: Call, width: usize) -> Call {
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

impl Planner<'_> {
    pub(super) fn cache_layout(&self, id: CacheId) -> CacheLayout {
        CacheLayout::new(self.job.network, self.job.limits, self.job.network.cache(id))
    }

    /// What `cache.wgsl` needs.
    pub(super) fn with_cache(&self, call: Call, id: CacheId, access: Access) -> Call {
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

    pub(super) fn with_head_norm(
        &mut self,
        call: Call,
        part: &str,
        norm: Option<&HeadNorm>,
    ) -> Call {
        call.with(norm, |call, norm| {
            call.number(&format!("{part}_norm_width"), norm.width)
                .float(&format!("{part}_eps"), norm.eps)
                .vector(&format!("{part}_weight"), self.vector(norm.weight.as_ref()))
        })
    }

    /// What `cache_write.wgsl` needs.
    pub(super) fn with_store(&mut self, call: Call, op: &StoreKv) -> Call {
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
}
