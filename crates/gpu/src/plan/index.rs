//! An indexer's scores, and the selection of the best.

use super::{Call, Launch, Planner, Resource};
use crate::shader::{Access, Binding};
use kiln_program::op::{IndexScores, SelectGroups};
use kiln_program::{Error, Result, Space, Value};

impl Planner<'_> {
    pub(super) fn index_scores(&mut self, op: &IndexScores, output: Value) -> Result<()> {
        /// Beside the staged queries.
        const SMALL_ARRAYS_BYTES: usize = 1024;
        let (registry, width, query_width) = (self.job.registry, op.key.width, op.query.width);
        if 4 * query_width + SMALL_ARRAYS_BYTES > registry.workgroup_bytes {
            let what = format!("an indexer's queries of {query_width} are too wide for this GPU");
            return Err(Error::Unsupported(what));
        }
        let rope = self.rope(Some(&op.rope), width);

        let call = Call::new("store_index", registry.lanes, registry);
        let call = self.with_index(call, op, Access::Write);
        let call = call.operand("key", self.view(op.key)).vector_quads("key_rope", rope);
        let call = self.with_head_norm(call, "key", Some(&op.key_norm));
        self.each_row(call, Space::Step, [1, width], None);

        let call = self
            .with_index(self.call("index_scores"), op, Access::Read)
            .number("query_heads", query_width / width)
            .operand("query", self.view(op.query))
            .vector_quads("query_rope", rope)
            .output(output);
        let call = self.with_head_norm(call, "query", Some(&op.query_norm));
        let (group, groups) = (op.group, op.groups.div_ceil(registry.tuning.threads));
        self.push("index_scores", call, move |shape| {
            let all = shape.all_sequences();
            Some(Launch {
                grid: [groups, all.rows, 1],
                first_group: Some(0),
                bytes: 2 * width * all.tokens / group + 4 * all.rows * output.width,
                flops: 2 * query_width * all.rows * (all.tokens / all.sequences / group),
                ..Launch::default()
            })
        });
        Ok(())
    }

    /// What `index.wgsl` and `heads.wgsl` need.
    fn with_index(&self, call: Call, op: &IndexScores, access: Access) -> Call {
        let layout = self.cache_layout(op.cache);
        self.with_step(call)
            .binds(
                Binding { name: "cache", access, element: "vec4<u32>" },
                Resource::Cache(op.cache),
            )
            .number("width", op.key.width)
            .number("key_width", op.key.width)
            .number("group", op.group)
            .number("page_octets", layout.page_bytes() / 16)
            .argument("pool", layout.cache.pool.index())
    }

    pub(super) fn select_groups(&mut self, op: &SelectGroups, output: Value) {
        let (registry, group) = (self.job.registry, op.group);
        let threads = registry.tuning.wide_threads;
        let call = self
            .with_step(Call::new("select_groups", threads, registry))
            .number("digit_bits", threads.ilog2() as usize)
            .number("group", group)
            .operand("scores", self.view(op.scores))
            .argument("width", op.scores.width)
            .output(output);
        self.push("select_groups", call, move |shape| {
            let all = shape.all_sequences();
            let bytes = 4 * all.rows * (all.tokens / all.sequences / group + output.width);
            Some(Launch { grid: [1, all.rows, 1], bytes, ..Launch::default() })
        });
    }
}
