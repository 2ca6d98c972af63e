//! Attention, and the merge of its splits.

use super::walk::{Kernel, Walk};
use super::{Call, Launch, Planner, Resource};
use crate::registry::{AttentionKernel, Optional, Span};
use crate::shader::Access;
use kiln_program::op::{Attention, StoreKv, Visibility};
use kiln_program::{Pool, Result, Value};

impl Planner<'_> {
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
                _ if op.selection.is_some() => "sparse attention",
                (Kernel::Rows(_), _) => "row_attention",
                (_, Span::Short) => "attention short",
                (_, Span::Long) => "attention long",
            };
            self.push(label, call, move |shape| walk.launch(shape));
            self.merge_attention(op, walk, output);
        }
        Ok(())
    }

    /// What `visibility.wgsl` needs.
    fn with_visibility(&mut self, call: Call, op: &Attention, walk: Walk, output: Value) -> Call {
        let pool = walk.layout.pool;
        let behind = if let Pool::Window(window) = pool { window } else { usize::MAX };
        let (reach, window) = match (pool, op.visibility) {
            (Pool::Source { tokens }, _) => ("source", tokens),
            (_, Visibility::Causal) => ("causal", behind),
            (_, Visibility::AfterFirst) => ("after_first", behind),
            (_, Visibility::TwoWaySpans) => ("two_way", behind),
            (_, Visibility::Whole) => ("whole", behind),
            (_, Visibility::Within(radius)) => ("within", radius + 1),
        };
        call.text("reach", reach)
            .activation(Default::default())
            .number("value_width", walk.layout.value_width())
            .number("output_width", walk.layout.cache.value_width())
            .argument("window", window)
            .argument("heads", walk.heads)
            .vector("sinks", self.vector(op.sinks.as_ref()))
            .operand("gate", self.view(op.gate))
            .with(op.selection, |call, selection| {
                call.operand("selection", self.view(selection.groups))
                    .number("selected_group", selection.group)
                    .argument("selected_groups", selection.groups.width)
            })
            .output(output)
    }

    fn attention_call(&mut self, op: &Attention, walk: Walk, cache: Access, output: Value) -> Call {
        let registry = self.job.registry;
        let call = match walk.kernel {
            Kernel::Tiles(AttentionKernel { tuning, tiles, chunk }) => {
                let threads = tuning.query_teams * tuning.column_teams * registry.lanes;
                Call::new("attention", threads, registry)
                    .tiles(tiles, registry)
                    .number("chunk", chunk)
                    .number("query_teams", tuning.query_teams)
                    .number("column_teams", tuning.column_teams)
                    .number("buffers", tuning.buffers)
                    .flag("held_queries", tuning.held)
            }
            Kernel::Rows(kernel) => Call::new("row_attention", kernel.threads, registry)
                .relying_on(Some(Optional::RowAttention))
                .number("parts", kernel.parts)
                .number("spread", kernel.spread)
                .number("merged", kernel.merged),
        };
        let call = call
            .number("queries", walk.queries)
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
            let class = walk.class(shape);
            let grid = [walk.heads, class.most_rows, class.sequences];
            let bytes = 4 * (launch.splits + 1) * launch.rows * output.width;
            let needed = launch.splits > 1 || walk.always_merges();
            needed.then_some(Launch { grid, first_group: None, bytes, flops: 0, ..launch })
        });
    }
}
