//! The ops that treat each row on its own, and need no matrix product.

use super::{Call, Launch, Planner, Resource};
use crate::weights::Part;
use kiln_program::op::{
    Combine, Elementwise, Embed, EmbedIndex, EmbedNgrams, GatherRows, Join, MergeStreams, Norm,
    NormKind, Operand, Route, RowTable, Scoring, Splice, SpliceMedia, SpreadStreams, StoreMedia,
};
use kiln_program::{Activation, Result, Space, Value};

impl Planner<'_> {
    /// Pushes a kernel whose grid is `groups` wide and has the rows of `space` as its height.
    pub(super) fn each_row(
        &mut self,
        call: Call,
        space: Space,
        [groups, row_floats]: [usize; 2],
        table: Option<RowTable>,
    ) {
        self.push(call.variant.kernel, call, move |shape| {
            let rows = Some(shape.rows(space)).filter(|&rows| rows > 0)?;
            let table = table.map_or(0, |table| shape.row_table(table));
            let (grid, bytes) = ([groups, rows, 1], 4 * rows * row_floats);
            Some(Launch { grid, table, bytes, ..Launch::default() })
        });
    }

    /// Pushes a kernel with one thread for each of `width` numbers of each row.
    pub(super) fn each_number(
        &mut self,
        call: Call,
        space: Space,
        width: usize,
        table: Option<RowTable>,
    ) {
        let groups = width.div_ceil(self.job.registry.tuning.threads);
        let row_floats = (call.variant.operands.len() + 1) * width;
        self.each_row(call.argument("width", width), space, [groups, row_floats], table);
    }

    pub(super) fn embed(&mut self, op: &Embed, output: Value) -> Result<()> {
        self.plan.reserve(Resource::Picked, self.job.limits.output_rows);
        for (index, part) in self.parts(vec![op.table.clone()], 1)? {
            let call = self.embed_call(index, &part, op.scale, output);
            let call = match op.index {
                EmbedIndex::Token => call
                    .flag("by_token", true)
                    .reads("picked", "u32", Resource::Picked)
                    .argument("last_token", op.table.rows() - 1),
                EmbedIndex::Position(axis) => call.argument("axis", axis),
            };
            let groups = part.layout.runs.div_ceil(self.job.registry.tuning.threads);
            self.each_row(call, Space::Step, [groups, output.width], None);
        }
        Ok(())
    }

    pub(super) fn embed_ngrams(&mut self, op: &EmbedNgrams, output: Value) -> Result<()> {
        let hashing = self.plan.place((op.sizes.as_ptr().addr(), op.sizes.len()), || {
            let multipliers = op.multipliers.iter().flat_map(|&it| [it as u32, (it >> 32) as u32]);
            let heads = op.sizes.iter().scan(0, |next, &size| {
                *next += size;
                Some([size, *next - size])
            });
            let words = multipliers.chain(heads.flatten());
            words.flat_map(|word| [word & 0xffff, word >> 16]).map(|half| half as f32).collect()
        });
        // No product reads this table, and it has hundreds of millions of rows.
        for (index, part) in self.parts_of_at_most(usize::MAX, vec![op.table.clone()], 1)? {
            let call = self
                .embed_call(index, &part, 1.0, output)
                .operand("tokens", self.view(op.tokens))
                .vector("hashing", Some(hashing))
                .argument("separator", op.separator as usize)
                .argument("longest", op.tokens.width)
                .argument("heads_alike", op.heads_alike());
            let groups = part.layout.runs.div_ceil(self.job.registry.tuning.threads);
            let (space, heads) = (self.space(output), op.sizes.len());
            self.push("embed n-grams", call, move |shape| {
                let rows = Some(shape.rows(space)).filter(|&rows| rows > 0)?;
                let (grid, bytes) = ([groups, rows, heads], 4 * rows * output.width);
                Some(Launch { grid, bytes, ..Launch::default() })
            });
        }
        Ok(())
    }

    fn embed_call(&self, index: usize, part: &Part, scale: f32, output: Value) -> Call {
        self.with_step(self.call("embed"))
            .weights(index, part)
            .argument("first_output", part.outputs.start)
            .argument("outputs", part.outputs.len())
            .argument("width", part.sources[0].columns())
            .float_argument("scale", scale)
            .output(output)
    }

    pub(super) fn merge_streams(&mut self, op: &MergeStreams, output: Value) {
        let call = self
            .call("merge_streams")
            .number("streams", op.streams)
            .operand("input", self.view(op.input))
            .operand("weights", self.view(op.weights))
            .output(output);
        self.each_number(call, self.space(output), output.width, None);
    }

    pub(super) fn spread_streams(&mut self, op: &SpreadStreams, output: Value) {
        let call = self
            .call("spread_streams")
            .activation(Activation::Identity)
            .operand("input", self.view(op.input))
            .operand("gates", self.view(op.gates))
            .operand("residual", self.view(op.residual))
            .argument("columns", op.input.width)
            .float_argument("scale", op.scale)
            .output(output);
        self.each_number(call, self.space(output), output.width, None);
    }

    pub(super) fn norm(&mut self, op: &Norm, output: Value) {
        let registry = self.job.registry;
        let threads = registry.threads_for(op.group.div_ceil(4));
        let call = Call::new("norm", threads, registry)
            .number("turns", op.group.div_ceil(threads))
            .activation(op.gating)
            .flag("centred", op.kind == NormKind::Layer)
            .operand("input", self.view(op.input))
            .operand("gate", self.view(op.gate))
            .operand("residual", self.view(op.residual))
            .vector("weight", self.vector(op.weight.as_ref()))
            .vector("bias", self.vector(op.bias.as_ref()))
            .argument("group", op.group)
            .flag("whole_weight", op.weight_step() > 0)
            .float_argument("eps", op.eps)
            .float_argument("scale", op.scale)
            .output(output);
        let row_floats = (call.variant.operands.len() + 1) * output.width;
        self.each_row(call, self.space(output), [output.width / op.group, row_floats], None);
    }

    pub(super) fn elementwise(&mut self, op: &Elementwise, output: Value) {
        let call = self
            .call("elementwise")
            .activation(op.activation)
            .operand("input", self.view(op.input))
            .float_argument("scale", op.scale)
            .output(output);
        let call = match op.operand {
            Operand::None => call,
            Operand::Add(other) => call.operand("addend", self.view(other)),
            Operand::Multiply(other) => call.operand("factor", self.view(other)),
        };
        self.each_number(call, self.space(output), output.width, None);
    }

    pub(super) fn route(&mut self, op: &Route, output: Value) {
        let registry = self.job.registry;
        let call = Call::new("route", registry.lanes, registry)
            .activation(Activation::Identity)
            .number("experts", op.logits.width)
            .number("chosen", op.chosen)
            .number("slots", op.slots())
            .operand("shared_gate", self.view(op.shared_gate()))
            .flag("softmax", op.scoring == Scoring::Softmax)
            .flag("normalized", op.normalize)
            .with(op.groups, |call, groups| {
                let call = call.number("groups", groups.count).number("kept", groups.kept);
                call.number("ranked_by", groups.ranked_by)
            })
            .operand("input", self.view(op.logits))
            .vector("selection_bias", self.vector(op.selection_bias.as_ref()))
            .vector("expert_scales", self.vector(op.expert_scales.as_ref()))
            .float_argument("scale", op.scale)
            .output(output);
        self.each_row(call, self.space(output), [1, op.logits.width + output.width], None);
    }

    pub(super) fn combine(&mut self, op: &Combine, output: Value) {
        let call = self
            .call("combine")
            .activation(Activation::Identity)
            .number("chosen", op.routing.width / 2)
            .operand("input", self.view(op.input))
            .operand("routing", self.view(op.routing))
            .operand("shared_expert", self.view(op.shared))
            .operand("shared_gate", self.view(op.shared_gate))
            .operand("residual", self.view(op.residual))
            .output(output);
        self.each_number(call, self.space(output), output.width, None);
    }

    pub(super) fn gather_rows(&mut self, op: &GatherRows, output: Value) {
        let call = self
            .with_step(self.call("gather_rows"))
            .flag("summed", op.join == Join::Sum)
            .operand("input", self.view(op.input))
            .argument("taps", op.taps)
            .output(output);
        self.each_number(call, op.space, output.width, Some(op.table));
    }

    fn media_call(&self, kernel: &'static str, input: Value, column: usize) -> Call {
        self.with_step(self.call(kernel))
            .operand("input", self.view(input))
            .argument("media_width", self.job.network.media_width)
            .argument("column", column)
    }

    pub(super) fn store_media(&mut self, op: &StoreMedia) {
        let call = self.media_call("store_media", op.input, op.column);
        let call = call.writes("media", "f32", Resource::Media);
        self.each_number(call, self.space(op.input), op.input.width, Some(op.table));
    }

    pub(super) fn splice_media(&mut self, op: &SpliceMedia, output: Value) {
        let call = self
            .media_call("splice_media", op.input, op.column)
            .flag("added", op.mode == Splice::Add)
            .reads("media", "f32", Resource::Media)
            .output(output);
        self.each_number(call, Space::Step, output.width, None);
    }
}
