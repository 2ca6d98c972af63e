//! The ops that keep state in slots.

use super::{Call, Launch, Planner, Resource};
use crate::registry::{Optional, SHORT_ROWS, Span};
use crate::shader::{Access, Binding};
use crate::tables::StepShape;
use kiln_program::op::{CausalConvolution, GatedDelta, Norm, SelectiveScan};
use kiln_program::{MAX_TENTATIVE, Result, State, StateId, Value};

/// The floats that a slot has for a state, and for its tentative rows.
pub fn slot_floats(state: &State) -> [usize; 2] {
    let own = match *state {
        State::Convolution { .. } => state.floats(),
        State::Delta { value_heads, key_width, value_width, .. }
        | State::Scan { value_heads, key_width, value_width, .. } => {
            value_heads * value_width * key_width.next_multiple_of(32)
        }
    };
    let row = match *state {
        State::Delta { value_heads, key_width, value_width, .. } => {
            value_heads * (key_width + value_width + 2)
        }
        State::Convolution { .. } | State::Scan { .. } => state.input_floats(),
    };
    [own, MAX_TENTATIVE * row]
}

impl Planner<'_> {
    /// `saved` is how the kernel uses the tentative rows.
    fn with_slots(&self, call: Call, id: StateId, element: &'static str, saved: Access) -> Call {
        let binding = Binding { name: "saved", access: saved, element: "f32" };
        self.with_step(call)
            .number("max_tentative", MAX_TENTATIVE)
            .writes("state", element, Resource::State(id))
            .with(self.job.limits.drafts.then_some(binding), |call, binding| {
                call.binds(binding, Resource::Saved(id)).flag("saves", saved == Access::Write)
            })
    }

    fn with_matrices(&self, call: Call, id: StateId, saved: Access) -> Call {
        let [key_heads, value_heads, key_width, value_width] = self.matrix_sizes(id);
        self.with_slots(call, id, "vec4<f32>", saved)
            .number("key_heads", key_heads)
            .number("value_heads", value_heads)
            .number("key_width", key_width)
            .number("value_width", value_width)
    }

    pub(super) fn convolution(&mut self, op: &CausalConvolution, output: Value) {
        let channels = op.input.width;
        let taps = op.weight.len() / channels;
        // Every block but the first must find its history among the step's rows.
        let block = taps.max(16);
        let call = self
            .with_slots(self.call("convolution"), op.state, "f32", Access::Write)
            .number("taps", taps)
            .number("block", block)
            .activation(op.activation)
            .operand("input", self.view(op.input))
            .vector("weight", self.vector(&op.weight))
            .vector("bias", self.vector(op.bias.as_ref()))
            .argument("width", channels)
            .output(output);
        let groups = channels.div_ceil(self.job.registry.tuning.threads);
        self.push("convolution", call, move |shape| {
            let all = shape.all_sequences();
            Some(Launch {
                grid: [groups, all.most_rows.div_ceil(block), all.sequences],
                table: all.table,
                bytes: 8 * channels * (all.rows + all.sequences * (taps - 1)),
                flops: 2 * channels * taps * all.rows,
                ..Launch::default()
            })
        });
    }

    /// The delta rule and its gated norm, which are one dispatch when every sequence is short.
    pub(super) fn normed_delta(
        &mut self,
        op: &GatedDelta,
        norm: &Norm,
        output: Value,
    ) -> Result<()> {
        let all_short = |shape: &StepShape| shape.class(Span::Long).sequences == 0;
        if self.most_rows(output) > SHORT_ROWS {
            let first = self.dispatches.len();
            self.delta(op, norm.input)?;
            self.norm(norm, output);
            self.skip_when(first, all_short);
        }
        let registry = self.job.registry;
        let [threads, turns] = registry.whole_head_delta(norm.group).expect("it was fused");
        let call = Call::new("delta", threads, registry)
            .relying_on(Some(Optional::FusedDelta))
            .activation(norm.gating)
            .number("turns", turns)
            .number("block", registry.delta_block(self.padded_key_width(op), threads / 8 * turns)?)
            .operand("gate", self.view(norm.gate))
            .vector("weight", self.vector(norm.weight.as_ref()))
            .float_argument("eps", norm.eps);
        let (first, call) = (self.dispatches.len(), self.with_delta(call, op, Access::Write));
        self.push_by_columns("delta and norm", call, op.state, (Span::Short, norm.group), output);
        self.skip_when(first, move |shape| !all_short(shape));
        Ok(())
    }

    fn padded_key_width(&self, op: &GatedDelta) -> usize {
        self.matrix_sizes(op.state)[2].next_multiple_of(32)
    }

    fn matrix_sizes(&self, state: StateId) -> [usize; 4] {
        let (State::Delta { key_heads, value_heads, key_width, value_width }
        | State::Scan { key_heads, value_heads, key_width, value_width }) =
            self.job.network.states[state.index()]
        else {
            unreachable!("the builder checked the state");
        };
        [key_heads, value_heads, key_width, value_width]
    }

    pub(super) fn delta(&mut self, op: &GatedDelta, output: Value) -> Result<()> {
        let (registry, width) = (self.job.registry, self.padded_key_width(op));
        let columns = registry.tuning.threads / 8;
        let by_token = self.call("delta").activation(Default::default()).number("turns", 1);
        let by_token = by_token.number("block", registry.delta_block(width, columns)?);
        let by_token = self.with_delta(by_token, op, Access::Read);
        self.push_by_columns(
            "delta short",
            by_token.clone(),
            op.state,
            (Span::Short, columns),
            output,
        );
        if self.most_rows(output) > SHORT_ROWS {
            let (call, columns) = match registry.chunked_delta(width) {
                Some(threads) => {
                    let call = Call::new("chunked_delta", threads, registry)
                        .activation(Default::default())
                        .relying_on(Some(Optional::DeltaSpan));
                    (self.with_delta(call, op, Access::Read), threads / 8)
                }
                None => (by_token, columns),
            };
            self.push_by_columns("delta long", call, op.state, (Span::Long, columns), output);
        }
        if self.job.limits.drafts {
            self.save_delta(op);
        }
        Ok(())
    }

    /// What `delta_inputs.wgsl` needs.
    fn with_delta(&mut self, call: Call, op: &GatedDelta, saved: Access) -> Call {
        let GatedDelta { query, key, value, decay, beta, .. } = *op;
        let call =
            [("query", query), ("key", key), ("value", value), ("decay", decay), ("beta", beta)]
                .iter()
                .fold(call, |call, &(name, value)| call.operand(name, self.view(value)))
                .flag("tiled", op.tiled)
                .vector("decay_rate", self.vector(&op.decay_rate))
                .vector("decay_bias", self.vector(&op.decay_bias));
        self.with_matrices(call, op.state, saved)
    }

    fn save_delta(&mut self, op: &GatedDelta) {
        let call = self.call("save_delta").activation(Default::default());
        let call = self.with_delta(call, op, Access::Write);
        let heads = self.matrix_sizes(op.state)[1];
        self.push("save_delta", call, move |shape| {
            let all = shape.all_sequences();
            let launch =
                Launch { grid: [1, heads, all.sequences], table: all.table, ..Launch::default() };
            (shape.most_tentative > 0).then_some(launch)
        });
    }

    pub(super) fn selective_scan(&mut self, op: &SelectiveScan, output: Value) -> Result<()> {
        let (registry, key_width) = (self.job.registry, self.matrix_sizes(op.state)[2]);
        let columns = registry.tuning.threads / 8;
        let inputs =
            [("query", op.query), ("key", op.key), ("value", op.value), ("time_step", op.step)];
        let call = inputs
            .iter()
            .fold(self.call("scan"), |call, &(name, value)| call.operand(name, self.view(value)))
            .activation(Default::default())
            .operand("gate", self.view(op.gate))
            .vector("step_bias", self.vector(&op.step_bias))
            .vector("decay_rate", self.vector(&op.decay_rate))
            .vector("skip", self.vector(&op.skip))
            .float_argument("least_step", op.step_range[0])
            .float_argument("most_step", op.step_range[1].min(f32::MAX));
        let call = self.with_matrices(call, op.state, Access::Read);
        let long = (self.most_rows(output) > SHORT_ROWS).then_some(("scan long", Span::Long));
        for (label, span) in [("scan short", Span::Short)].into_iter().chain(long) {
            let block = registry.scan_block(span, key_width.next_multiple_of(32), columns)?;
            let call = call.clone().number("block", block);
            self.push_by_columns(label, call, op.state, (span, columns), output);
        }
        self.save_tentative(op.state, &inputs);
        Ok(())
    }

    /// For the sequences of one class, with so many columns of a head's matrix in a workgroup.
    fn push_by_columns(
        &mut self,
        label: &str,
        call: Call,
        id: StateId,
        (span, columns): (Span, usize),
        output: Value,
    ) {
        let [_, value_heads, _, value_width] = self.matrix_sizes(id);
        let state = self.job.network.states[id.index()];
        let [floats, saved_floats] = slot_floats(&state);
        let flops_for_each = if matches!(state, State::Delta { .. }) { 7 } else { 5 };
        self.push(label, call.output(output), move |shape| {
            let class = Some(shape.class(span)).filter(|class| class.sequences > 0)?;
            let row_floats = saved_floats / MAX_TENTATIVE + output.width;
            Some(Launch {
                grid: [value_width.div_ceil(columns), value_heads, class.sequences],
                table: class.table,
                bytes: 4 * (2 * class.sequences * floats + class.rows * row_floats),
                flops: flops_for_each * class.rows * floats,
                ..Launch::default()
            })
        });
    }

    fn save_tentative(&mut self, state: StateId, inputs: &[(&'static str, Value)]) {
        if !self.job.limits.drafts {
            return;
        }
        let width: usize = inputs.iter().map(|(_, value)| value.width).sum();
        let with_input = |call: Call, &(name, value): &(&'static str, Value)| {
            call.operand(name, self.view(value)).argument(&format!("{name}_width"), value.width)
        };
        let call = inputs
            .iter()
            .fold(self.with_step(self.call("save_tentative")), with_input)
            .number("max_tentative", MAX_TENTATIVE)
            .writes("saved", "f32", Resource::Saved(state))
            .argument("width", width);
        let groups = width.div_ceil(self.job.registry.tuning.threads);
        self.push("save_tentative", call, move |shape| {
            let all = shape.all_sequences();
            let grid = [groups, shape.most_tentative, all.sequences];
            let bytes = 8 * width * shape.most_tentative * all.sequences;
            let launch = Launch { grid, table: all.table, bytes, ..Launch::default() };
            (shape.most_tentative > 0).then_some(launch)
        });
    }
}
